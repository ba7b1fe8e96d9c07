"""Tests the replay of held-out visits."""

import pyarrow as pa
import pytest

from dujour.core.settings import LogSettings, Settings
from dujour.evaluation.holdout_catalog import build_holdout_catalog
from dujour.evaluation.next_visit_metrics import NextVisitSample
from dujour.recommend.recommender import Recommender
from tests.support.helpers import get_day, run_cli, run_cli_json
from tests.unit.features.test_features import compute_features_at, ingest_rows

SETTINGS = Settings(logs=LogSettings(timezone="Asia/Seoul"))
EVENTS_SCHEMA = pa.schema(
    {
        "user_id": "string",
        "place_id": "string",
        "event": "string",
        "rating": "double",
        "occurred_at": "double",
        "is_organic": "bool",
    }
)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """`a` is the most popular place, then `b`. `home` is private."""
    rows = [f"{user},{place},{get_day(0)},," for user, place in map(str.split, ["u a", "v a", "v b", "v home"])]
    return compute_features_at(ingest_rows(tmp_path_factory.mktemp("log"), rows, "place_id\na\nb\nc"), get_day(0))


def build_sample(features, events, max_count=10):
    """`events` have a user, a place, an event type, hours after the cutoff, and whether they are organic."""
    rows = [
        dict(
            zip(
                EVENTS_SCHEMA.names,
                (user, place, event, None, features.info.as_of + 3600 * hours, is_organic),
                strict=True,
            )
        )
        for user, place, event, hours, is_organic in events
    ]
    catalog = build_holdout_catalog(features.places, features.info, SETTINGS)
    sample = NextVisitSample.from_events(
        pa.Table.from_pylist(rows, EVENTS_SCHEMA), features.users, catalog, SETTINGS, max_count
    )
    return sample, Recommender(catalog, None)


def test_request_has_the_targets_time_and_only_earlier_events(features):
    events = [
        ("new", "a", "visit", 1, True),
        ("new", "b", "visit", 2, True),
        ("u", "c", "click", 1, False),
        ("u", "b", "dislike", 2, True),
        ("u", "a", "visit", 3, True),
    ]
    sample, _ = build_sample(features, events)
    assert sample.target_ids == ["b", "a"]
    assert [(request.history.visited, request.history.disliked) for request in sample.requests] == [
        (["a"], []),
        (["a", "c"], ["b"]),
    ]
    assert [(request.time - features.info.as_of, request.hour) for request in sample.requests] == [
        (7200, 11),
        (10_800, 12),
    ]
    assert len(build_sample(features, events, max_count=1)[0].requests) == 1


def test_revisit_can_be_a_hit_and_an_ineligible_target_is_a_miss(features):
    sample, recommender = build_sample(
        features, [("v", place, "visit", 1, True) for place in ("a", "b", "home", "unknown")]
    )
    assert sample.compute_metrics(recommender) == {
        "next_visit_acc@1": 0.25,
        "next_visit_acc@10": 0.5,
        "next_visit_events": 4,
    }


def test_empty_sample_reports_only_its_size(features):
    sample, recommender = build_sample(features, [])
    assert sample.compute_metrics(recommender) == {"next_visit_events": 0}


@pytest.mark.slow
@pytest.mark.parametrize(("split", "event_count", "accuracy"), [("time", 6, 0.5), ("last", 3, 1)])
def test_evaluate_scores_next_visits(tmp_path, split, event_count, accuracy):
    visits = [("a", -2, 12), ("a", -1, 12), ("b", 0, 9), ("a", 0, 12)]
    rows = [f"{user},{place},{get_day(day)} {hour:02}:00" for user in "uvw" for place, day, hour in visits]
    path = tmp_path / "events.csv"
    path.write_text("\n".join(["user_id,place_id,timestamp", f"x,a,{get_day(-2)} 12:00", *rows]))

    report = run_cli_json(tmp_path, "evaluate", path, "--model", "popular", "--task", "next-visit", "--split", split)

    assert (report["next_visit_events"], report["next_visit_acc@1"]) == (event_count, accuracy)


def test_evaluate_rejects_lists_for_next_visits(tmp_path):
    arguments = [
        "evaluate",
        "events.csv",
        "--model",
        "popular",
        "--task",
        "next-visit",
        "--lists",
        tmp_path / "out.csv",
    ]
    assert "Omit `--lists`" in run_cli(tmp_path, *arguments, exit_code=2).stderr
