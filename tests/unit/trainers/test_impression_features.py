"""Tests the point-in-time named features of logged impressions."""

import math
from dataclasses import replace

import numpy as np
import pytest

from dujour.core.settings.attributes import AttributeSettings
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.evaluation.snapshot_writer import SnapshotWriter
from dujour.features.compute import FeatureSource
from dujour.registry.recipes import load_recipe
from dujour.snapshot.layout import get_window_directory, read_snapshot_info
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.clicks.config import ClickSettings
from dujour_trainers.models.clicks.dataset import ImpressionDataset
from dujour_trainers.models.clicks.impression_features import ImpressionFeatureTable, sample_requests
from dujour_trainers.models.ranker.replay import WindowReplay
from tests.support.helpers import create_workspace, get_day

NO_ATTRIBUTES = AttributeSettings()


def write_snapshot(root, rows, attributes=NO_ATTRIBUTES):
    """Write the snapshot of the CSV `rows` in Seoul's time zone, whose window 0 is the day `get_day(0)`."""
    workspace = create_workspace(root, timezone="Asia/Seoul")
    workspace = replace(workspace, settings=workspace.settings.replace(attributes=attributes))
    header = ",".join(["user_id", "place_id", "timestamp", "event", *attributes.events])
    (root / "logs" / "events.csv").write_text("\n".join([header, *rows]))
    ingest_batch(workspace)
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings)
        features = source.compute_features(workspace.clock.get_day_end(get_day(0)))
        writer = SnapshotWriter(source, workspace, [load_recipe("clicks")], root / "cache")
        writer.write_snapshot(root / "snapshot", features, get_day(0), window_days=1)
    return root / "snapshot"


def test_impression_sees_only_events_before_its_hour(tmp_path):
    today = get_day(0)
    rows = [f"u,{place_id},{get_day(-2)} 12:00,visit" for place_id in "abcdef"]
    rows += [f"w,a,{get_day(-1)} 12:00,visit", f"w,new,{today} 20:00,visit"]
    rows += [f"u,a,{get_day(-1)} 09:00,impression"]  # before the window
    rows += [f"u,a,{today} 10:10,impression", f"u,a,{today} 10:20,click"]  # sees the stored visit, and not its click
    rows += [f"u,a,{today} 11:10,impression"]  # also sees the click
    rows += [f"u,new,{today} 12:10,impression"]  # a place that the window lacks
    rows += [f"v,a,{today} 13:10,impression"]  # a user with no events
    snapshot = write_snapshot(tmp_path, rows)
    catalog = TrainingCatalog.from_snapshot(snapshot)
    dataset = ImpressionDataset.from_snapshot(snapshot, catalog)
    window = get_window_directory(snapshot, 0)
    start_time = read_snapshot_info(window).as_of
    requests = sample_requests(dataset.feature_keys, start_time, math.inf, 10, np.random.default_rng(0))
    feature_table = ImpressionFeatureTable(["revisit:visits_ever"], [], catalog)
    feature_table.add_window(WindowReplay(window, catalog, {}), requests, TimeBudget(math.inf))
    dataset = dataset.join_features(feature_table)
    visit_counts = dataset.features[dataset.rows.feature_row, 0].astype(np.float32)
    np.testing.assert_array_equal(visit_counts[np.argsort(dataset.rows.hour)], [np.nan, 1, 2, np.nan, 0])


@pytest.mark.parametrize(
    ("setting_name", "feature_name"),
    [
        ("popularity", "place:popularity"),
        ("history", "revisit:visits_ever"),
        ("categories", "affinity:liked_categories"),
        ("regions", "place:region_popularity"),
        ("hour", "time:place_hour_lift"),
    ],
)
def test_disabled_input_also_disables_derived_features(setting_name, feature_name):
    assert ClickSettings().is_feature_enabled(feature_name)
    assert not ClickSettings(**{setting_name: False}).is_feature_enabled(feature_name)


@pytest.mark.parametrize(
    ("context", "expected_names"), [([], {"screen", "trace"}), (["is_click"], {"screen", "trace", "is_click"})]
)
def test_attribute_that_reveals_the_click_is_context_only_if_listed(tmp_path, context, expected_names):
    rng = np.random.default_rng(0)
    rows = [f"u0,p{index},{get_day(-2)} 12:00,visit,,," for index in range(10)]
    for index in range(600):
        screen = rng.choice(["home", "search"])
        is_click = rng.random() < (0.4 if screen == "search" else 0.1)
        prefix = f"u{index // 10},p{index % 10},{get_day(0)}"
        rows.append(f"{prefix} 10:10,impression,{screen},{is_click},t{index}")  # Every `trace` is distinct.
        rows += [f"{prefix} 10:11,click,,,"] * is_click
    event_types = {"screen": "category", "is_click": "boolean", "trace": "category"}
    snapshot = write_snapshot(tmp_path, rows, AttributeSettings(events=event_types, context=context))

    dataset = ImpressionDataset.from_snapshot(snapshot, TrainingCatalog.from_snapshot(snapshot))

    assert set().union(*dataset.contexts) == expected_names
    is_search = np.array([context["screen"] == "search" for context in dataset.contexts])[dataset.context_indices]
    assert dataset.rows.click_count[is_search].mean() > 2 * dataset.rows.click_count[~is_search].mean()
