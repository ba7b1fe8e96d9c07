"""Holds intermediate data in an unnamed temporary file, so that its size does not count against memory."""

import mmap
import tempfile
from collections.abc import Iterable

import pyarrow as pa


def write_temporary_buffer(chunks: Iterable[bytes | pa.Buffer]) -> pa.Buffer:
    """Return the concatenation of `chunks` as a memory-mapped buffer. Its file is freed with the last reference."""
    with tempfile.TemporaryFile(prefix="dujour-") as file:
        file.writelines(chunks)
        file.flush()
        return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
