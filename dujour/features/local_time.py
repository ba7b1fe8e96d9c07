"""Converts instants to local hours in SQL that gives the same result on DuckDB and Spark.

Each engine has its own time zone table, so the UTC offsets are written into the expression.
"""

from dujour.core.time_units import HOURS_PER_DAY
from dujour.core.timezones import load_offset_table

WEEKEND_START_HOUR = 5 * HOURS_PER_DAY
_HOURS_PER_WEEK = 7 * HOURS_PER_DAY
_MICROS_PER_HOUR = 3_600_000_000
_EPOCH_HOUR_OF_WEEK = 3 * HOURS_PER_DAY  # 1970-01-01 was a Thursday.
_SHIFT_HOURS = _EPOCH_HOUR_OF_WEEK + 200_000 * _HOURS_PER_WEEK  # Whole weeks keep the operand of `%` positive.


def format_hour_of_week(micros_column: str, timezone: str, end_micros: int) -> str:
    """Return an expression for the local hour of the week of `micros_column`, where 0 is midnight on Monday.

    It is valid for instants before `end_micros`.
    """
    table = load_offset_table(timezone)
    branches = [
        f"WHEN {micros_column} >= {transition} THEN {offset}"
        for transition, offset in zip(table.transitions, table.offsets[1:], strict=True)
        if transition < end_micros
    ]
    initial_offset = table.offsets[0]
    utc_offset = f"CASE {' '.join(reversed(branches))} ELSE {initial_offset} END" if branches else initial_offset
    local_hours = f"CAST(floor(({micros_column} + {utc_offset}) / {_MICROS_PER_HOUR}) AS BIGINT)"
    return f"({local_hours} + {_SHIFT_HOURS}) % {_HOURS_PER_WEEK}"
