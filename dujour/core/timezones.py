"""SQL functions that convert between instants and local times with `zoneinfo`, the table that `Clock` uses.

DuckDB has its own ICU table, which can be of another release. SQL therefore calls `local_day` and `local_hour`, and
never casts a TIMESTAMPTZ to a date or a local time.
"""

import re
from bisect import bisect_left
from datetime import datetime
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import duckdb
import numpy as np
import pyarrow as pa
from duckdb.func import FunctionNullHandling, PythonUDFType
from duckdb.sqltypes import BIGINT, VARCHAR

_MICROSECONDS = 1_000_000
# From 1970 to 2100. No zone changes its offset twice within one step.
_SAMPLE_SECONDS = range(0, 130 * 366 * 86_400, 4 * 86_400)
# Most other abbreviations have several meanings: BST is UTC+1 in London and UTC+6 in Dhaka.
_ABBREVIATION_HOURS = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "jst": 9, "kst": 9}
_NUMERIC_OFFSET = re.compile(r"(?:utc|gmt)?([+-])([01]?\d)(?::?([0-5]\d))?")


class OffsetTable(NamedTuple):
    """`offsets[i + 1]` applies from the instant `transitions[i]`. Both are in microseconds."""

    transitions: np.ndarray
    offsets: np.ndarray


def _create_fixed_table(offset_seconds: int) -> OffsetTable:
    return OffsetTable(np.empty(0, np.int64), np.array([offset_seconds * _MICROSECONDS]))


@cache
def load_offset_table(zone_name: str) -> OffsetTable:
    """Find the transitions of an IANA zone by bisection, since `zoneinfo` does not expose them."""
    zone = ZoneInfo(zone_name)

    def get_offset(epoch_seconds: int) -> int:
        offset = datetime.fromtimestamp(epoch_seconds, zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    transitions = []
    offsets = [get_offset(0)]
    for sample in _SAMPLE_SECONDS:
        if get_offset(sample) != offsets[-1]:
            interval = range(sample - _SAMPLE_SECONDS.step, sample + 1)
            index = bisect_left(interval, True, key=lambda seconds: get_offset(seconds) != offsets[-1])
            transitions.append(interval[index])
            offsets.append(get_offset(sample))
    return OffsetTable(np.array(transitions, np.int64) * _MICROSECONDS, np.array(offsets) * _MICROSECONDS)


@cache
def _index_zone_names() -> dict[str, str]:
    """Map lower-case IANA names to their spelling, except for those that are also abbreviations, such as CET."""
    return {name.lower(): name for name in available_timezones() if not re.fullmatch("[A-Z]+|localtime", name)}


def _parse_zone(text: str) -> OffsetTable | None:
    """Return the table of a zone that is written after a time, or None if it is unknown or ambiguous."""
    text = text.lower()
    if text in _ABBREVIATION_HOURS:
        return _create_fixed_table(3600 * _ABBREVIATION_HOURS[text])
    if offset_match := _NUMERIC_OFFSET.fullmatch(text):
        sign, hours, minutes = offset_match.groups("0")
        return _create_fixed_table(int(f"{sign}1") * (3600 * int(hours) + 60 * int(minutes)))
    zone_name = _index_zone_names().get(text)
    return load_offset_table(zone_name) if zone_name else None


def _convert_to_local(table: OffsetTable, instants: np.ndarray) -> np.ndarray:
    return instants + table.offsets[np.searchsorted(table.transitions, instants, "right")]


def _convert_to_instants(table: OffsetTable, local_times: np.ndarray) -> np.ndarray:
    """Read a repeated local time as its second occurrence, and a skipped one with the offset before the gap."""
    local_transitions = table.transitions + table.offsets[1:]
    return local_times - table.offsets[np.searchsorted(local_transitions, local_times, "right")]


def _convert_from_written_zones(local_times: pa.ChunkedArray, zone_texts: pa.ChunkedArray) -> pa.Array:
    """Convert each local time from the zone in its own row. The result is null where that zone is unusable."""
    encoded_zones = zone_texts.combine_chunks().fill_null("").dictionary_encode()
    zone_indices = encoded_zones.indices.to_numpy()
    values = local_times.fill_null(0).to_numpy().copy()
    null_mask = local_times.is_null().to_numpy().copy()
    for index, zone_text in enumerate(encoded_zones.dictionary.to_pylist()):
        row_mask = zone_indices == index
        if table := _parse_zone(zone_text):
            values[row_mask] = _convert_to_instants(table, values[row_mask])
        else:
            null_mask |= row_mask
    return pa.array(values, mask=null_mask)


def install_timezone_macros(db: duckdb.DuckDBPyConnection, zone_name: str) -> None:
    """Define these macros, once for a connection.

    - `local_day(instant)` and `local_hour(instant)` give the date and the hour of a TIMESTAMPTZ in `zone_name`.
    - `from_local_time(local_time)` gives the TIMESTAMPTZ of a TIMESTAMP in `zone_name`.
    - `from_zoned_time(local_time, zone)` does so in the zone that the text `zone` names, or gives NULL.
    """

    def convert_to_local(instants: pa.ChunkedArray) -> pa.Array:
        return pa.array(_convert_to_local(load_offset_table(zone_name), instants.to_numpy()))

    def convert_to_instants(local_times: pa.ChunkedArray) -> pa.Array:
        return pa.array(_convert_to_instants(load_offset_table(zone_name), local_times.to_numpy()))

    db.create_function("_to_local", convert_to_local, [BIGINT], BIGINT, type=PythonUDFType.ARROW)
    db.create_function("_to_instant", convert_to_instants, [BIGINT], BIGINT, type=PythonUDFType.ARROW)
    db.create_function(
        "_zoned_to_instant",
        _convert_from_written_zones,
        [BIGINT, VARCHAR],
        BIGINT,
        type=PythonUDFType.ARROW,
        null_handling=FunctionNullHandling.SPECIAL,
    )
    db.execute("""
        CREATE MACRO local_day(instant) AS make_timestamp(_to_local(epoch_us(instant)))::DATE;
        CREATE MACRO local_hour(instant) AS hour(make_timestamp(_to_local(epoch_us(instant))));
        CREATE MACRO from_local_time(local_time) AS make_timestamptz(_to_instant(epoch_us(local_time)));
        CREATE MACRO from_zoned_time(local_time, zone) AS
            make_timestamptz(_zoned_to_instant(epoch_us(local_time), zone))""")
