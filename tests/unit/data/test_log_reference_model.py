"""Compares the stored log with a reference model, under random changes to a directory of log files."""

import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest

from dujour.data.compaction import merge_batches
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.storage.atomic_files import write_text
from tests.support.helpers import create_workspace, query_event_log

START = datetime(2026, 3, 1, tzinfo=UTC)
STEP_COUNT = 14


class Row(NamedTuple):
    time: datetime
    user_id: str  # empty in an invalid row
    place_id: str
    event: str = "visit"


class ReferenceLog:
    """Implements the documented ingestion rules on sets of rows."""

    def __init__(self):
        self.events = set()
        self.claims = {}  # file name -> the rows that the file has contributed and not retracted

    def ingest_files(self, files, read_names, replace=False):
        """Ingest the `files` named in `read_names`, and return the accepted and retracted event counts."""
        valid_rows = {name: {row for row in rows if row.user_id} for name, rows in files.items()}
        withdrawn = set()
        for name in read_names:
            times = [row.time for row in valid_rows[name]]
            previous_rows = self.claims.get(name, set())
            covered = {row for row in previous_rows if replace or (times and min(times) <= row.time <= max(times))}
            withdrawn |= covered - valid_rows[name]
            self.claims[name] = (previous_rows - covered) | valid_rows[name]
        retracted = (withdrawn & self.events) - set().union(*valid_rows.values())
        accepted = set().union(*(valid_rows[name] for name in read_names)) - self.events
        self.events = (self.events - retracted) | accepted
        self.claims = {name: rows - retracted for name, rows in self.claims.items()}
        return len(accepted), len(retracted)


class LogDirectory:
    """Each `apply_NAME` changes `files`, and returns the names of the files that it wrote."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.files = {"a.csv": []}
        self._counter = itertools.count()

    def apply_append(self, name):
        for index in itertools.islice(self._counter, self.rng.randint(1, 4)):
            user_id = self.rng.choice(["u", "v", "w", ""])
            self.files[name].append(Row(START + timedelta(hours=5 * index), user_id, f"p{index}"))
        return [name]

    def apply_truncation(self, name):
        index = self.rng.randint(0, len(self.files[name]))
        self.files[name] = self.rng.choice([self.files[name][:index], self.files[name][index:]])
        return [name]

    def apply_correction(self, name):
        rows = self.files[name]
        if rows:
            index = self.rng.randrange(len(rows))
            changes = [{"event": "dislike"}, {"user_id": "x"}, {"user_id": ""}]
            rows[index : index + 1] = self.rng.choice([[], *([rows[index]._replace(**change)] for change in changes)])
        return [name]

    def apply_copy(self, name):
        copy_name = f"{next(self._counter)}.csv"
        self.files[copy_name] = list(self.files[name])
        return [copy_name]

    def apply_rotation(self, name):
        rotated_names = self.apply_copy(name)
        self.files[name] = []
        return rotated_names + self.apply_append(name)

    def apply_deletion(self, name):
        if len(self.files) > 1:
            del self.files[name]
        return []

    def apply_random_change(self):
        changes = [self.apply_append, self.apply_correction] * 3
        changes += [self.apply_truncation, self.apply_copy, self.apply_rotation, self.apply_deletion]
        return self.rng.choice(changes)(self.rng.choice(sorted(self.files)))

    def write_files(self, directory, names):
        for path in directory.iterdir():
            if path.name not in self.files:
                path.unlink()
        for name in names:
            lines = [",".join([row.time.isoformat(), *row[1:]]) for row in self.files[name]]
            (directory / name).write_text("\n".join(["timestamp,user_id,place_id,event", *lines, ""]))


def assert_log_matches(workspace, model, files):
    events = query_event_log(workspace, "SELECT epoch(timestamp), user_id, place_id, event FROM stored_events")
    assert sorted(events) == sorted((row.time.timestamp(), *row[1:]) for row in model.events)
    bad_rows = [(name, number) for name, rows in files.items() for number, row in enumerate(rows, 2) if not row.user_id]
    assert sorted(query_event_log(workspace, "SELECT parse_filename(file), row FROM stored_quarantine")) == sorted(
        bad_rows
    )
    expected_counts = Counter((row.time.date(), row.event) for row in model.events)
    expected_counts.update(
        (row.time.date(), "quarantined") for _, row in {(number, files[name][number - 2]) for name, number in bad_rows}
    )
    days = EventLog.open(workspace).days
    assert {(day, name): count for day in days for name, count in days[day].items()} == expected_counts


@pytest.mark.parametrize("seed", range(6))
def test_stored_log_equals_the_reference_model(tmp_path, seed):
    workspace = create_workspace(tmp_path)
    model = ReferenceLog()
    directory = LogDirectory(seed)
    rng = directory.rng
    for step in range(STEP_COUNT):
        write_text(workspace.clock.override_path, (START + timedelta(days=300 + 2 * step)).isoformat())
        written_names = directory.apply_append("a.csv") if step == 0 else directory.apply_random_change()
        directory.write_files(tmp_path / "logs", written_names)
        report = ingest_batch(workspace)
        assert (report.accepted, report.retracted) == model.ingest_files(directory.files, written_names)
        if rng.random() < 0.3:
            name = rng.choice(sorted(directory.files))
            replace = rng.random() < 0.4
            report = ingest_batch(workspace, [str(tmp_path / "logs" / name)], replace=replace)
            assert (report.accepted, report.retracted) == model.ingest_files(directory.files, [name], replace)
        if rng.random() < 0.3:
            merge_batches(workspace)
        assert_log_matches(workspace, model, directory.files)
