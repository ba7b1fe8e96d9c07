"""Tests the daily run through the command line."""

import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from dujour.core.answers import Event
from dujour.core.errors import DujourError
from dujour.data.deleted_users import DeletedUsers
from dujour.data.event_log import EventLog
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import get_subject_keys
from dujour.deployment.state_store import read_state
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.operations import manual_actions
from dujour.pipeline.graph import run_steps
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.registry.releases import ReleaseRegistry
from tests.support.helpers import (
    RUN_DAY,
    build_trained_sample,
    get_day,
    get_group_index,
    run_cli,
    run_cli_json,
    run_webhook_receiver,
)
from tests.support.shared_samples import lock_shared_sample

pytestmark = pytest.mark.slow


@pytest.fixture
def baseline_sample(sample_workspace):
    """Return a workspace that trains only `popular` and the champion, for tests that do not cover model quality."""
    run_cli(sample_workspace.root, "promote", "popular")
    sample_workspace.update_settings("training", recipes=[], similar="popular")
    return sample_workspace


def read_state_and_manifests(workspace):
    return read_state(workspace), ReleaseRegistry(workspace).list_manifests()


def test_first_run_serves_significant_offline_winner(trained_sample):
    status = run_cli_json(trained_sample.root, "status")
    assert status["day"] == str(RUN_DAY)
    assert "offline winner" in status["basis"]
    assert status["champion"]["recipe"] == "ranker"
    assert status["challengers"] == []  # The other recipes are parts of the ranker.
    response = run_cli_json(trained_sample.root, "recommend", "u1-1", "-k", 3)
    assert [get_group_index(place["place_id"]) for place in response["places"]] == [1, 1, 1]


def test_model_config_parses_as_tf_serving_proto(sample_workspace):
    run_cli(sample_workspace.root, "promote", "popular")
    state = read_state(sample_workspace.workspace)
    config_text = (sample_workspace.workspace.paths.data / "models.config").read_text()
    [model] = text_format.Parse(config_text, ModelServerConfig()).model_config_list.config
    labels = {
        "champion": state.champion.release,
        "similar": state.similar.release,
        "previous": state.rollback_history[-1].champion.release,
    }
    assert dict(model.version_labels) == labels
    assert set(model.model_version_policy.specific.versions) == set(labels.values())
    assert all((Path(model.base_path) / str(number) / "variables").is_dir() for number in labels.values())


def test_documented_feast_example_runs_without_dujour(trained_sample):
    docs = (Path(__file__).parents[2] / "docs" / "features.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", docs.partition("## Your own Feast objects")[0], re.S))
    code = code.replace("my-workspace", str(trained_sample.root)).replace('"u1"', '"u1-1"').replace('"p1"', '"p1-1"')
    checks = """
assert user["liked"][0][0].startswith("p1-") and user["favourite_categories"] == [["food", "kind 1"]]
assert place["open"] == [True] and len(place["vector"][0]) == len(user["vector"][0]) == 64
assert len(training) == 1 and training.like_count[0] == user["like_count"][0]
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['dujour'] = None\n{code}{checks}"], check=True)


def test_repeated_run_is_idempotent(tmp_path_factory):
    """It needs the original workspace, because the input files of a copy count as changed."""
    with lock_shared_sample(build_trained_sample, tmp_path_factory) as sample:
        state_before = read_state_and_manifests(sample.workspace)
        run_cli(sample.root, "run", "--budget", 8)
        assert read_state_and_manifests(sample.workspace) == state_before


def test_failed_validation_stops_run_before_training_until_accepted(baseline_sample):
    state_before = read_state_and_manifests(baseline_sample.workspace)
    baseline_sample.write_log(get_day(1), 10)
    with run_webhook_receiver() as receiver:
        baseline_sample.update_settings("watch", webhook=receiver.url)
        assert f"dujour accept {get_day(1)}" in run_cli(baseline_sample.root, "run", exit_code=3).stderr
        assert "no events" in run_cli(baseline_sample.root, "run", "--day", get_day(2), exit_code=3).stderr
    assert [(message["kind"], message["text"][:10]) for message in receiver.messages] == [
        ("refused", str(get_day(day))) for day in (1, 2)
    ]
    assert read_state_and_manifests(baseline_sample.workspace) == state_before
    run_cli(baseline_sample.root, "accept", get_day(1))
    status = run_cli_json(baseline_sample.root, "run")
    assert (status["day"], list(status["refused_days"])) == (str(get_day(1)), [str(get_day(2))])


def test_next_run_includes_late_rows_and_excludes_failed_days(baseline_sample):
    rows = f"user_id,place_id,timestamp\nlate,p1-1,{get_day(-5)}\nlate,p1-2,{get_day(1)}\n"
    (baseline_sample.root / "logs" / "late.csv").write_text(rows)
    baseline_sample.write_log(get_day(2))
    with (
        PostedEventValidator(baseline_sample.workspace) as validator,
        closing(open_journal(baseline_sample.workspace)) as journal,
    ):
        journal.append(
            *validator.validate_events(
                [Event(user_id="p", place_id=f"p1-{day}", timestamp=str(get_day(day))) for day in (2, 3)],
                DeletedUsers(),
            )
        )
        assert run_cli_json(baseline_sample.root, "run", "--day", get_day(2))["champion"]["day"] == str(get_day(2))
        recent_interactions = journal.read_recent(get_subject_keys("p", None))
        # The event for p1-2 is in the features by now.
        assert [interaction.place_id for interaction in recent_interactions] == ["p1-3"]
    assert OnlineFeatureReader(baseline_sample.workspace).read_features("users", ["p"], ["seen"]) == [
        {"seen": ["p1-2"]}
    ]
    assert OnlineFeatureReader(baseline_sample.workspace).read_features("users", ["late"], ["seen"]) == [
        {"seen": ["p1-1"]}
    ]


def test_run_of_older_day_keeps_serving_state(baseline_sample):
    def read_serving_state():
        state = read_state(baseline_sample.workspace)
        features = OnlineFeatureReader(baseline_sample.workspace).read_features(
            "users", ["u1-1"], ["seen", "event_count"]
        )
        return state, features

    state_before = read_serving_state()
    run_cli(baseline_sample.root, "run", "--day", get_day(-10))
    assert run_cli_json(baseline_sample.root, "backfill", get_day(-9), get_day(-8)) == {
        "days": [str(get_day(-9)), str(get_day(-8))]
    }
    assert read_serving_state() == state_before
    assert len(list((baseline_sample.workspace.paths.feature_repo / "offline" / "users").iterdir())) == 4


def test_run_planned_before_rollback_does_not_undo_it(baseline_sample):
    baseline_sample.write_log(get_day(1))
    ingest_sources(baseline_sample.workspace)
    run = plan_run(baseline_sample.workspace, EventLog.open(baseline_sample.workspace), get_day(1))
    manual_actions.roll_back(baseline_sample.workspace)
    restored_state = read_state(baseline_sample.workspace)
    run_steps(baseline_sample.workspace, run)
    assert read_state(baseline_sample.workspace) == restored_state


def test_invalid_recipe_fails_run_and_keeps_champion(baseline_sample):
    (baseline_sample.root / "recipes").mkdir()
    (baseline_sample.root / "recipes" / "popular.toml").write_text("window = 3")
    state_before = read_state(baseline_sample.workspace)
    assert "recipe popular: window: unknown key" in run_cli(baseline_sample.root, "run", exit_code=2).stderr
    assert read_state(baseline_sample.workspace) == state_before


def test_corrupt_release_is_not_promoted_and_release_numbers_are_not_reused(sample_workspace):
    registry = ReleaseRegistry(sample_workspace.workspace)
    popular_manifest, *_, last_manifest = registry.list_manifests()
    (registry.get_path(popular_manifest.number) / "place_vectors.npy").write_bytes(b"")
    assert "damaged" in run_cli(sample_workspace.root, "promote", "popular", exit_code=1).stderr

    def fail_validation(staging_path):
        raise DujourError("It fails its check.")

    with pytest.raises(DujourError):
        registry.publish_release(registry.get_path(last_manifest.number), last_manifest, fail_validation)
    assert sorted(path.name for path in registry.directory.iterdir()) == ["1", "2", "3", "4"]
    published = registry.publish_release(
        registry.get_path(last_manifest.number), last_manifest, lambda staging_path: None
    )
    assert published.number == 6


def test_run_succeeds_on_three_events(tmp_path):
    (tmp_path / "e.csv").write_text(f"user_id,place_id,timestamp\na,p,{RUN_DAY}\nb,p,{RUN_DAY}\nc,q,{RUN_DAY}\n")
    run_cli(tmp_path, "init", ".", "--events", tmp_path / "e.csv")
    assert run_cli_json(tmp_path, "run")["champion"]["recipe"] == "popular"
    assert [place["place_id"] for place in run_cli_json(tmp_path, "recommend", "c")["places"]] == ["p"]
