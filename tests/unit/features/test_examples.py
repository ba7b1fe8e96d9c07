"""Tests the training examples that are built from impressions: labels, point-in-time features and cached files."""

import pandas as pd
import pytest
import tensorflow as tf
from feast import FeatureStore

from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.features.compute import FeatureSource
from dujour.features.training_examples import ClickExampleBuilder
from dujour.snapshot.example_schema import EXAMPLE_FIELDS
from tests.integration.test_online_store import publish_features
from tests.support.helpers import create_workspace, get_day

COLUMNS = "user_id,place_id,timestamp,event,request_id,position,dwell_seconds,session_id"


def ingest_impressions(root, rows, served_places=(), **log_settings):
    """Ingest `rows`, and the impressions of request `r`, which served `served_places` in order to `u` at 10:00."""
    workspace = create_workspace(root, **log_settings)
    (root / "logs" / "a.csv").write_text("\n".join([COLUMNS, *(row + "," * (7 - row.count(",")) for row in rows)]))
    impression = {
        "user_id": "u",
        "timestamp": f"{get_day(0)} 10:00",
        "event": "impression",
        "request_id": "r",
        "arm": "champion",
    }
    impressions = pd.DataFrame(
        [impression | {"place_id": place, "position": str(position)} for position, place in enumerate(served_places, 1)]
    )
    journal_entries = [(1, impressions.to_json(orient="records"))] if served_places else []
    assert not ingest_batch(workspace, journal=lambda cursor: journal_entries).quarantined
    return workspace


def build_examples(workspace, last_day, day_count=60):
    """Return the examples of `day_count` days up to `last_day`, keyed by day and then by subject."""
    log = EventLog.open(workspace)
    snapshot_directory = workspace.root / f"snapshot-{last_day}-{day_count}-{EventLog.open(workspace).number}"
    snapshot_directory.mkdir(exist_ok=True)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings)
        builder = ClickExampleBuilder(source, workspace, workspace.root / "cache")
        builder.add_to_snapshot(snapshot_directory, last_day, day_count)

    def parse_record(record):
        features = tf.train.Example.FromString(record.numpy()).features.feature
        lists = {name: getattr(features[name], f"{kind}_list").value for name, kind in EXAMPLE_FIELDS.items()}
        return {
            name: [value.decode() if isinstance(value, bytes) else value for value in values]
            for name, values in lists.items()
        }

    files = snapshot_directory.glob("examples/*.tfrecord")
    return {
        file.stem: {example["asker"][0]: example for example in map(parse_record, tf.data.TFRecordDataset(str(file)))}
        for file in files
    }


def get_outcomes(record):
    return list(zip(*(record[field] for field in ("place_id", "position", "shown", "clicks", "seconds")), strict=True))


TODAY = get_day(0)
TOMORROW = get_day(1)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([f"u,a,{TODAY} 10:01,click,r,,40", f"u,a,{TODAY} 10:02,click,r,,20"], [("a", 1, 1, 1, 40), ("b", 2, 1, 0, 0)]),
        ([f"u,b,{TODAY} 09:59,click,r,,1e6"], [("a", 1, 1, 0, 0), ("b", 2, 1, 1, 1800)]),  # client clock skew
        ([f"u,a,{TOMORROW} 09:00,click", f"u,b,{TOMORROW} 11:00,click"], [("a", 1, 1, 1, 0), ("b", 2, 1, 0, 0)]),
        ([f"u,a,{TODAY} 11:00,visit", f"v,b,{TODAY} 11:00,click,r"], [("a", 1, 1, 0, 0), ("b", 2, 1, 0, 0)]),
        ([f",a,{TODAY} 11:00,click,r,,,s"], [("a", 1, 1, 1, 0), ("b", 2, 1, 0, 0)]),
        ([f"u,b,{TODAY} 10:01,impression,r,5"], [("b", 5, 1, 0, 0)]),  # the app displayed only one
    ],
)
def test_examples_attribute_feedback_to_served_list(tmp_path, rows, expected):
    workspace = ingest_impressions(tmp_path, rows, served_places="ab")
    assert get_outcomes(build_examples(workspace, TOMORROW)[str(TODAY)]["u"]) == expected


def test_examples_without_request_ids_attribute_to_latest_impression_and_keep_sessions(tmp_path):
    rows = [f"u,a,{TODAY} 10:0{index},impression,,{index % 2}" for index in range(4)]
    rows += [f"u,a,{TODAY} 10:02:30,visit", f",a,{TODAY} 20:00,impression,,,,u"]
    examples_by_subject = build_examples(ingest_impressions(tmp_path, rows, timezone="Asia/Seoul"), TODAY)[str(TODAY)]
    assert get_outcomes(examples_by_subject["u"]) == [("a", 0, 2, 1, 0), ("a", 1, 2, 0, 0)]
    assert examples_by_subject["u"]["hour"] == [10, 10]
    assert (get_outcomes(examples_by_subject["\0u"]), examples_by_subject["\0u"]["user_id"]) == (
        [("a", -1, 1, 0, 0)],
        [""],
    )


def test_examples_exclude_clicks_after_cutoff_and_include_late_clicks(tmp_path):
    workspace = ingest_impressions(
        tmp_path, [f"u,a,{TOMORROW} 01:00,click,r", f"u,c,{get_day(-60)},impression"], served_places="ab"
    )
    assert [build_examples(workspace, last_day)[str(TODAY)]["u"]["clicks"] for last_day in (TODAY, TOMORROW)] == [
        [0, 0],
        [1, 0],
    ]
    assert [len(build_examples(workspace, TODAY, day_count)) for day_count in (60, 61)] == [1, 2]
    cache_mtimes = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}
    (tmp_path / "logs" / "late.csv").write_text(f"{COLUMNS}\nu,b,{TODAY} 12:00,click,r,,,")
    ingest_batch(workspace)
    assert build_examples(workspace, TOMORROW, 62)[str(TODAY)]["u"]["clicks"] == [1, 1]
    assert cache_mtimes.items() <= {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}.items()


@pytest.mark.parametrize("publish_first", [True, False])
def test_example_features_match_feast_point_in_time_join(tmp_path, publish_first):
    (tmp_path / "users.csv").write_text("user_id,age,gender\nu,31,F")
    rows = [f"u,x,{get_day(-2)}", f"v,a,{get_day(-1)} 23:59", f"u,y,{TODAY} 09:00", f"u,a,{TODAY} 10:01,click,r"]
    workspace = ingest_impressions(tmp_path, rows, served_places="a", users="users.csv")
    record = None if publish_first else build_examples(workspace, TODAY)[str(TODAY)]["u"]
    for day in (get_day(-1), TODAY):
        publish_features(workspace, day)
    record = record or build_examples(workspace, TODAY)[str(TODAY)]["u"]
    entity_rows = pd.DataFrame({"user_id": ["u"], "place_id": "a", "event_timestamp": pd.Timestamp(f"{TODAY} 10:00Z")})
    feature_names = ["users:liked", "users:age", "places:visitors"]
    [joined] = (
        FeatureStore(str(workspace.paths.feature_repo))
        .get_historical_features(entity_rows, feature_names)
        .to_df()
        .itertuples()
    )
    assert (record["liked"], *record["age"], *record["visitors"]) == (list(joined.liked), joined.age, joined.visitors)
    assert (record["liked"], record["visitors"], record["gender"]) == (["x"], [1], ["f"])
