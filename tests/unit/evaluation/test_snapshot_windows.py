"""Tests the windows and the held-out events of a training snapshot."""

import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dujour.data.deleted_users import add_deleted_users
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.evaluation import splits, windows
from dujour.evaluation.snapshot_writer import SnapshotWriter
from dujour.features.compute import FeatureSource
from dujour.features.user_deletion import erase_from_training_data
from dujour.registry.recipes import load_recipe
from dujour.snapshot.layout import (
    EVENTS_FILE,
    HELD_OUT_FILE,
    PLACES_FILE,
    PROBE_DIRECTORY,
    USERS_FILE,
    list_window_directories,
    read_snapshot_info,
)
from tests.support.helpers import create_workspace, get_day
from tests.unit.features.test_features import compute_features_at, ingest_rows

SECONDS_PER_DAY = 86_400


def build_daily_rows(day_offsets, user_count=4):
    return [f"u{user},p{offset},{get_day(offset)} 12:00,," for offset in day_offsets for user in range(user_count)]


def write_snapshot(workspace, recipe_name="clicks"):
    """Write the snapshot of day 0 as the daily run does, and return its directory."""
    directory = workspace.root / "snapshot"
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings)
        features = source.compute_features(workspace.clock.get_day_end(get_day(0)))
        split = splits.split_by_time(source, workspace, get_day(0), features)
        writer = SnapshotWriter(source, workspace, [load_recipe(recipe_name)], workspace.paths.examples)
        writer.write_snapshot(directory, features, get_day(0), split and split.held_out_days, split)
    return directory


def choose_window_ages(workspace, window_days):
    """Return the age in days of each window's start and end, at the end of day 0."""
    log = EventLog.open(workspace)
    end_micros = round(workspace.clock.get_day_end(get_day(0)).timestamp() * 1e6)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings)
        events = windows.UserEventTable.from_source(source, workspace.clock, end_micros)
        chosen_windows = events.choose_windows(end_micros, window_days)
    return [tuple((end_micros - micros) / 1e6 / SECONDS_PER_DAY for micros in window) for window in chosen_windows]


def choose_cutoff_ages(workspace, window_days):
    return [start_age for start_age, _ in choose_window_ages(workspace, window_days)]


@pytest.fixture(scope="module")
def daily_workspace(tmp_path_factory):
    return ingest_rows(tmp_path_factory.mktemp("daily"), build_daily_rows(range(-19, 1)))


@pytest.mark.parametrize(
    ("window_days", "limits", "expected_ages"),
    [
        (1, {}, [1, 2, 3, 4, 5, 6, 7, 8]),
        (5, {}, [5, 10]),  # A third window would bring the coverage to 75%.
        (15, {}, [1.5]),  # So would the first, which therefore holds a tenth of the events.
        (None, {}, [1.5, 3.5, 5.5, 7.5, 9.5, 11.5]),
        (1, {"TARGET_PAIR_COUNT": 9}, [1, 2, 3]),
        (1, {"MAX_TOTAL_INPUT_EVENTS": 160}, [4, 8]),
        (1, {"MAX_TOTAL_INPUT_EVENTS": 1}, [8]),
    ],
)
def test_choose_windows_stops_at_each_limit(daily_workspace, monkeypatch, window_days, limits, expected_ages):
    for name, value in limits.items():
        monkeypatch.setattr(windows, name, value)
    assert choose_cutoff_ages(daily_workspace, window_days) == expected_ages


def test_choose_windows_steps_by_event_count_over_a_gap(tmp_path):
    workspace = ingest_rows(tmp_path, build_daily_rows([*range(-28, -19), 0]))
    assert {(1, 0), (20.5, 1)} <= set(choose_window_ages(workspace, 1))


def test_choose_windows_overlaps_older_windows_of_several_weeks(tmp_path, monkeypatch):
    workspace = ingest_rows(tmp_path, build_daily_rows(range(-79, 1), user_count=1))
    assert choose_window_ages(workspace, 21) == [(21, 0), (28, 7), (35, 14), (42, 21)]

    monkeypatch.setattr(windows, "MAX_TOTAL_INPUT_EVENTS", 3 * 80)
    assert choose_window_ages(workspace, 21) == [(21, 0), (35, 14), (42, 21)]


def test_place_listed_after_the_cutoff_is_open_only_with_a_visit_or_an_opening_time(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "TARGET_USER_COUNT", 4)
    workspace = create_workspace(tmp_path, places="places.csv")
    rows = [row.rstrip(",") for row in build_daily_rows(range(-3, 1))]
    (tmp_path / "logs" / "events.csv").write_text("\n".join(["user_id,place_id,timestamp", *rows]))
    (tmp_path / "places.csv").write_text(f"place_id,opened_at\np-3,\np-1,\np0,\ndated,{get_day(-9)}\n")
    ingest_batch(workspace)

    snapshot = write_snapshot(workspace)

    def read_open_ids(directory):
        return set(pq.read_table(directory / PLACES_FILE).filter(pc.field("open"))["place_id"].to_pylist())

    assert read_open_ids(snapshot) == {"dated", "p-3", "p-2", "p-1", "p0"}
    assert read_open_ids(snapshot / PROBE_DIRECTORY) == {"dated", "p-3", "p-2", "p-1"}
    assert read_open_ids(list_window_directories(snapshot)[0]) == {"dated", "p-3", "p-2"}


def test_window_holds_the_features_at_its_cutoff_and_the_events_after_it(daily_workspace, monkeypatch):
    monkeypatch.setattr(splits, "TARGET_USER_COUNT", 4)
    monkeypatch.setattr(windows, "MAX_WINDOW_COUNT", 2)
    snapshot = write_snapshot(daily_workspace)
    directories = [snapshot / PROBE_DIRECTORY, *list_window_directories(snapshot)]
    assert [(directory / "sessions.parquet").exists() for directory in directories] == [True, True, False]
    for age, directory in enumerate(directories):
        expected_features = compute_features_at(daily_workspace, get_day(-age - 1))
        assert read_snapshot_info(directory) == expected_features.info
        assert pq.read_table(directory / USERS_FILE).to_pylist() == expected_features.users.to_pylist()
        assert pq.read_table(directory / EVENTS_FILE).to_pylist() == [
            {
                "user_id": f"u{user}",
                "place_id": f"p{-age}",
                "event": "visit",
                "rating": None,
                "occurred_at": expected_features.info.as_of + SECONDS_PER_DAY / 2,
                "is_organic": True,
            }
            for user in range(4)
        ]


def test_sampled_events_include_every_held_out_user(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MAX_SAMPLED_USER_COUNT", 3)
    workspace = ingest_rows(tmp_path, [*build_daily_rows([-1], 2), *build_daily_rows([0], 30)])
    snapshot = write_snapshot(workspace, "popular")
    user_ids = set(pq.read_table(snapshot / PROBE_DIRECTORY / EVENTS_FILE)["user_id"].to_pylist())
    assert len(user_ids) == 3
    assert user_ids > {"u0", "u1"}
    assert list_window_directories(snapshot) == []


@pytest.mark.parametrize(("seconds", "expected_count"), [((0, 0, 0), 0), ((0, 1, 1, 1), 1)])
def test_one_day_log_has_a_window_if_it_has_two_event_times(tmp_path, seconds, expected_count):
    rows = [f"u,p{index},{get_day(0)} 12:00:0{second},," for index, second in enumerate(seconds)]
    assert len(list_window_directories(write_snapshot(ingest_rows(tmp_path, rows)))) == expected_count


def test_leave_last_out_gives_each_user_every_feature(tmp_path):
    workspace = ingest_rows(tmp_path, [*build_daily_rows([-1], 1), *build_daily_rows([0], 2)])
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        split = splits.split_leave_last_out(FeatureSource(engine, log, list(log.days), workspace.settings), workspace)
    assert split.held_out.column_names == [*split.train_features.users.column_names, "targets", "request_time"]
    assert split.held_out.select(["user_id", "visited", "targets"]).to_pylist() == [
        {"user_id": "u0", "visited": ["p-1"], "targets": ["p0"]},
        {"user_id": "u1", "visited": [], "targets": ["p0"]},
    ]


def test_erase_from_training_data_removes_a_user_from_every_window(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "TARGET_USER_COUNT", 4)
    workspace = ingest_rows(tmp_path, build_daily_rows(range(-3, 1)))
    snapshot = workspace.paths.runs / "run" / "snapshot"
    shutil.copytree(write_snapshot(workspace), snapshot)

    erase_from_training_data(workspace, add_deleted_users(workspace, ["u0"]))

    user_ids_by_path = {
        path: set(pq.read_table(path)["user_id"].to_pylist())
        for file_name in (USERS_FILE, EVENTS_FILE, HELD_OUT_FILE)
        for path in snapshot.rglob(file_name)
    }
    assert list_window_directories(snapshot)[0] / EVENTS_FILE in user_ids_by_path
    assert all(user_ids == {"u1", "u2", "u3"} for user_ids in user_ids_by_path.values())


def test_split_by_time_holds_out_at_most_half_of_the_events_of_a_log_of_revisits(tmp_path):
    first_visits = [f"u,old{index},{get_day(-9)},," for index in range(10)]
    revisits = [f"u,old{index},{get_day(offset)},," for offset in range(-8, 1) for index in range(9)]
    workspace = ingest_rows(
        tmp_path, [*first_visits, *revisits, *(f"u,new{offset},{get_day(offset)},," for offset in range(-8, 1))]
    )
    probe_directory = write_snapshot(workspace, "popular") / PROBE_DIRECTORY
    assert pq.read_metadata(probe_directory / EVENTS_FILE).num_rows == 50
