"""The limits on one input file, which are checked before it is parsed into memory."""

from typing import BinaryIO

from dujour.core.errors import DataValidationError

MAX_LINE_BYTES = 16 << 20
MAX_MALFORMED_ROWS = 1_000_000
# Real logs compress about 5 to 50 times. The ratio applies only to files that expand past the minimum size.
MAX_COMPRESSION_RATIO = 300
MIN_LIMITED_BYTES = 64 << 20
CHUNK_BYTES = 1 << 20


def check_expansion(path: object, file_size: int, expanded_size: int) -> None:
    """Raise DataValidationError if the ratio of `expanded_size` to `file_size` exceeds the limit."""
    if expanded_size > max(MIN_LIMITED_BYTES, MAX_COMPRESSION_RATIO * file_size):
        raise DataValidationError(
            f"{path} expands to over {MAX_COMPRESSION_RATIO} times its size, "
            f"which is the limit for a file of over {MIN_LIMITED_BYTES >> 20} MB uncompressed.",
            "If it is a real log, save it as uncompressed CSV or JSON Lines, which has no size limit.",
        )


def check_text_stream(path: object, file_size: int, stream: BinaryIO, *, is_json: bool = False) -> bool:
    """Check the expanded size and the line lengths of `stream` in constant memory.

    With `is_json`, the boundary of two joined objects also ends a line.

    Returns:
        Whether it ends with a line break.
    """
    expanded_size = line_size = 0
    last_bytes = b""
    separators = (b"\n", b"\r", b"}{") if is_json else (b"\n", b"\r")
    while chunk := stream.read(CHUNK_BYTES):
        expanded_size += len(chunk)
        check_expansion(path, file_size, expanded_size)
        line_breaks = [index for index in map(chunk.find, separators) if index >= 0]
        line_size += min(line_breaks, default=len(chunk))
        if line_size > MAX_LINE_BYTES:
            raise DataValidationError(
                f"{path} has a line that is longer than the limit of {MAX_LINE_BYTES >> 20} MB.",
                "Save it with one row or one JSON object on each line.",
            )
        if line_breaks:
            line_size = len(chunk) - 1 - max(map(chunk.rfind, separators))
        last_bytes = chunk.rstrip(b"\0")[-1:] or last_bytes  # UTF-16 pads a line break with a zero byte.
    return last_bytes in (b"\n", b"\r")


def check_malformed_count(path: object, malformed_count: int) -> None:
    """Raise DataValidationError if `malformed_count` exceeds MAX_MALFORMED_ROWS."""
    if malformed_count > MAX_MALFORMED_ROWS:
        raise DataValidationError(
            f"{path} has more than the limit of {MAX_MALFORMED_ROWS:,} rows that cannot be split into columns.",
            "Check its format, and export it again.",
        )
