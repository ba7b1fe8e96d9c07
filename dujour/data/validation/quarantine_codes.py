"""The codes of quarantined rows. Programs branch on the code, and the reason is its human-readable text."""

from enum import StrEnum


class QuarantineCode(StrEnum):
    MALFORMED_ROW = "malformed_row"
    MISSING_TIMESTAMP = "missing_timestamp"
    INVALID_TIMESTAMP = "invalid_timestamp"
    AMBIGUOUS_TIME_ZONE = "ambiguous_time_zone"
    FUTURE_TIMESTAMP = "future_timestamp"
    UNKNOWN_EVENT = "unknown_event"
    MISSING_ID = "missing_id"
    INVALID_ID = "invalid_id"
    INVALID_VALUE = "invalid_value"
    INVALID_ATTRIBUTE = "invalid_attribute"  # The row is kept without the value.
    TOTAL_ROW = "total_row"


# Batches of format 1 stored only the reason. These are the patterns of the reasons that they can hold.
_FORMAT_1_REASONS = {
    "the row cannot be split%": QuarantineCode.MALFORMED_ROW,
    "timestamp is empty": QuarantineCode.MISSING_TIMESTAMP,
    "timestamp is neither%": QuarantineCode.INVALID_TIMESTAMP,
    "timestamp is in the future": QuarantineCode.FUTURE_TIMESTAMP,
    "event is an unknown word%": QuarantineCode.UNKNOWN_EVENT,
    "%_id is empty%": QuarantineCode.MISSING_ID,
    "a follow has no%": QuarantineCode.MISSING_ID,
    "an id is over%": QuarantineCode.INVALID_ID,
    "a spreadsheet has made%": QuarantineCode.INVALID_ID,
    "the last line is a total": QuarantineCode.TOTAL_ROW,
    "%": QuarantineCode.INVALID_VALUE,
}
FORMAT_1_CODE_SQL = "CASE {} END".format(
    " ".join(f"WHEN reason LIKE '{pattern}' THEN '{code}'" for pattern, code in _FORMAT_1_REASONS.items())
)
