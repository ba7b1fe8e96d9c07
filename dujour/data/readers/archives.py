"""Extracts the data file of a zip archive."""

import zipfile
import zlib
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa

from dujour.core.errors import DataValidationError
from dujour.data.readers.input_files import SUFFIXES, get_format_suffix
from dujour.data.readers.limits import CHUNK_BYTES, check_expansion
from dujour.data.readers.temporary_buffer import write_temporary_buffer

# `zipfile` decompresses the other methods without a bound on the output of one read.
_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG = 1


def _select_member(path: object, archive: zipfile.ZipFile, table: str) -> zipfile.ZipInfo:
    """Return the only member of `archive` that is not hidden, or else the data file that is named after `table`."""
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir()
        and not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(member.filename).parts)
    ]
    named_members = [
        member
        for member in members
        if PurePosixPath(member.filename).name.lower().startswith(f"{table}.")
        and get_format_suffix(member.filename) in SUFFIXES
    ]
    candidates = named_members or members
    if len(candidates) != 1:
        names = ", ".join(member.filename for member in candidates[:5])
        raise DataValidationError(
            f"{path} holds {len(candidates):,} files that could be the {table}: {names or 'none'}.",
            f"Extract it, or zip one file, or name the correct one after the table, such as {table}.csv.",
        )
    return candidates[0]


def extract_zip_member(path: object, stream: pa.NativeFile, table: str) -> tuple[str, pa.Buffer]:
    """Return the name and the content of the file for `table` in the archive `stream`. `path` is for error messages.

    Raises:
        DataValidationError: If the archive is corrupt, encrypted or too large, or has no single such file.
    """
    try:
        with zipfile.ZipFile(stream) as archive:
            member = _select_member(path, archive, table)
            if member.flag_bits & _ENCRYPTED_FLAG or member.compress_type not in _SUPPORTED_METHODS:
                raise DataValidationError(
                    f"{path}: {member.filename} is encrypted, or is not compressed with Deflate.", "Extract it."
                )
            check_expansion(path, stream.size(), member.file_size)  # `zipfile` stops at this declared size.
            with archive.open(member) as content:
                return member.filename, write_temporary_buffer(iter(partial(content.read, CHUNK_BYTES), b""))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise DataValidationError(f"{path} cannot be read: {error}.", "Copy or zip it again.") from None
