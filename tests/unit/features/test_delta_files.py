"""Tests that a day which is stored as a delta file reads as the table that was written."""

import random
from contextlib import contextmanager, suppress
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dujour.features import offline_writer
from dujour.features.offline_lookup import OfflineUserLookup
from dujour.features.offline_migration import conform_offline_file
from dujour.features.offline_store import (
    MissingOfflineFileError,
    fetch_offline_files,
    get_offline_path,
    list_offline_days,
    open_offline_day,
    read_offline_table,
)
from dujour.features.offline_writer import erase_offline_rows, remove_days_before, write_offline_table
from dujour.storage.local_store import LocalStore
from tests.support.helpers import create_workspace, get_day

SCHEMA = pa.schema(
    {"user_id": pa.string(), "place_id": pa.string(), "score": pa.float64(), "tags": pa.list_(pa.string())}
)
SCORES = (None, 0.0, -0.0, 1.5, float("nan"))
TAG_LISTS = (None, [], [None], ["a"], ["a", None], ["a", "b"], ["b", "a"])


class SimulatedCrashError(Exception):
    pass


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr("dujour.features.offline_store.ROW_GROUP_SIZE", 3)
    monkeypatch.setattr("dujour.features.delta_files.CHUNK_ROW_COUNT", 5)
    return create_workspace(tmp_path)


def build_users(counts):
    return pa.table({"user_id": [f"u{index}" for index in range(len(counts))], "count": counts})


def write_days(workspace, counts_by_day):
    for offset, counts in enumerate(counts_by_day):
        write_offline_table(workspace, "users", get_day(offset), build_users(counts))


def count_file_rows(workspace, view="users"):
    return [pq.read_metadata(file.path).num_rows for file in list_offline_days(workspace, view).values()]


def mutate_rows(rng, rows):
    """Return `rows`, which map a key to its values, with a few of them added, changed or removed."""
    rows = dict(rows)
    for _ in range(rng.randrange(4) if rows else 20):
        rows[rng.choice("abcdef"), rng.choice("wxyz")] = (rng.choice(SCORES), rng.choice(TAG_LISTS))
    if rng.random() < 0.1:
        del rows[rng.choice(list(rows))]
    return rows


def list_records(rows):
    return [dict(zip(SCHEMA.names, (*key, *rows[key]), strict=True)) for key in sorted(rows)]


def format_stored_days(workspace):
    """Return the text of each day's rows, in which NaN equals NaN, and 0.0 differs from -0.0."""
    days = list_offline_days(workspace, "pairs")
    return {day: repr(read_offline_table(workspace, "pairs", day).to_pylist()) for day in days}


def format_expected_days(rows_by_day):
    return {day: repr(list_records(rows)) for day, rows in rows_by_day.items()}


@contextmanager
def crash_after_writes(write_count):
    """End the block just before it replaces or removes a file, once it has done so `write_count` times."""
    call_numbers = count()

    def add_crash(method):
        def call_method(store, path):
            if next(call_numbers) >= write_count:
                raise SimulatedCrashError
            return method(store, path)

        return call_method

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedCrashError):
        for name in ("write_atomically", "remove_path"):
            patch.setattr(LocalStore, name, add_crash(getattr(LocalStore, name)))
        yield


@pytest.mark.parametrize("seed", range(3))
def test_every_day_reads_as_written_after_backfills_erasures_retention_and_crashes(workspace, seed):
    rng = random.Random(seed)
    rows_by_day = {}
    rows = {}
    longest_chain = 0
    for step in range(24):
        previous_days = format_expected_days(rows_by_day)
        if step % 12 == 11:
            first_day = sorted(rows_by_day)[2]
            operation, arguments = remove_days_before, (first_day,)
            rows_by_day = {day: day_rows for day, day_rows in rows_by_day.items() if day >= first_day}
        elif step % 6 == 5:
            ids_by_day = {day: [rng.choice("wx")] for day in sorted(rows_by_day)[1:-1]}
            operation, arguments = erase_offline_rows, ("place_id", ids_by_day)
            for day, ids in ids_by_day.items():
                rows_by_day[day] = {key: values for key, values in rows_by_day[day].items() if key[1] not in ids}
        else:
            day = get_day(step if step < 4 else rng.randrange(8))
            rows = rows_by_day[day] = mutate_rows(rng, rows)
            operation, arguments = write_offline_table, (day, pa.Table.from_pylist(list_records(rows), SCHEMA))
        expected_days = format_expected_days(rows_by_day)

        with crash_after_writes(rng.randrange(3)):
            operation(workspace, "pairs", *arguments)
        interrupted_days = format_stored_days(workspace)
        operation(workspace, "pairs", *arguments)

        assert interrupted_days.keys() >= previous_days.keys() & expected_days.keys()
        for day, text in interrupted_days.items():
            assert text in (previous_days.get(day), expected_days.get(day))
        assert format_stored_days(workspace) == expected_days
        longest_chain = max(longest_chain, len(open_offline_day(workspace, "pairs", max(rows_by_day)).files))
    assert longest_chain > 2


def test_file_has_only_changed_rows_unless_a_key_leaves_or_most_rows_change(workspace):
    write_days(workspace, [[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0, 5], [0, 1, 0, 0], [2, 2, 2, 0]])

    assert count_file_rows(workspace) == [4, 1, 0, 1, 4, 4]


def test_chain_is_bounded_in_files_and_in_rows(workspace, monkeypatch):
    monkeypatch.setattr(offline_writer, "MAX_CHAIN_FILE_COUNT", 4)
    monkeypatch.setattr(offline_writer, "MAX_STORED_ROWS_PER_KEY", 2)

    write_days(workspace, [[0, 0]] * 5 + [[0, 1], [0, 2], [0, 3]])

    assert count_file_rows(workspace) == [2, 0, 0, 0, 2, 1, 1, 2]


def test_backfilled_day_and_its_successor_are_delta_files(workspace):
    write_offline_table(workspace, "users", get_day(0), build_users([0, 0, 0, 0]))
    write_offline_table(workspace, "users", get_day(2), build_users([1, 0, 0, 0]))

    write_offline_table(workspace, "users", get_day(1), build_users([0, 7, 0, 0]))

    assert count_file_rows(workspace) == [4, 1, 2]


def test_lookup_and_filter_return_the_newest_row_of_a_key(workspace):
    write_days(workspace, [[0, 1, 2, 3, 4], [9, 1, 2, 3, 8], [7, 1, 2, 3, 8, 5]])
    users = open_offline_day(workspace, "users", get_day(2))
    lookup = OfflineUserLookup(users)
    remove_days_before(workspace, "users", get_day(2))

    counts = [lookup.read_user(f"u{index}", ["count", "absent"]).get("count") for index in range(7)]

    assert counts == [7, 1, 2, 3, 8, 5, None]
    assert users.read_matching_rows("user_id", ["u4", "u0", "u9"], ["count"]).to_pydict() == {"count": [7, 8]}
    assert users.row_count == 6


def test_day_reads_with_its_new_columns_throughout_a_migration(workspace):
    write_days(workspace, [[0, 1], [0, 2]])
    schema = pa.schema({"user_id": pa.string(), "count": pa.float64(), "added": pa.string()})
    expected_table = pa.table([["u0", "u1"], [0.0, 2.0], [None, None]], schema=schema)

    for path in fetch_offline_files(workspace, "users"):
        conform_offline_file(workspace, path, list(schema))

        assert read_offline_table(workspace, "users", get_day(1)) == expected_table


def test_read_restarts_if_a_base_is_replaced_while_the_chain_is_opened(workspace, monkeypatch):
    write_days(workspace, [[0, 0], [0, 1]])
    fetch_files = LocalStore.fetch_files

    def rerun_first_day(store, files):
        if files[0].path.stem == str(get_day(0)):
            monkeypatch.setattr(LocalStore, "fetch_files", fetch_files)
            write_offline_table(workspace, "users", get_day(0), build_users([5, 5]))
        return fetch_files(store, files)

    monkeypatch.setattr(LocalStore, "fetch_files", rerun_first_day)

    assert read_offline_table(workspace, "users", get_day(1)) == build_users([0, 1])


def test_missing_base_is_reported_and_does_not_block_the_next_day(workspace):
    write_days(workspace, [[0, 0], [0, 1]])
    get_offline_path(workspace, "users", get_day(0)).unlink()

    write_offline_table(workspace, "users", get_day(2), build_users([0, 1]))

    assert read_offline_table(workspace, "users", get_day(2)) == build_users([0, 1])
    with pytest.raises(MissingOfflineFileError, match=rf"{get_day(0)}\.parquet is missing"):
        read_offline_table(workspace, "users", get_day(1))
