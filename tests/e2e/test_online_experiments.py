"""Tests experiments and the watchdog on real releases, in this process."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.settings import ExperimentSettings
from dujour.deployment.state_store import read_state
from dujour.deployment.state_updates import apply_transition
from dujour.deployment.webhook import send_notifications
from dujour.features.offline_store import read_offline_table
from dujour.inference.backends import SessionBackend
from dujour.operations import manual_actions
from dujour.pipeline.steps.release_indexes import finalize_release
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour.registry.releases import ReleaseRegistry
from dujour_serving.watchdog import Watchdog
from tests.support.helpers import (
    GROUP_COUNT,
    RUN_DAY,
    corrupt_release,
    republish_release,
    run_cli,
    run_cli_json,
    run_webhook_receiver,
)

pytestmark = pytest.mark.slow

USER_IDS = [f"u{user % GROUP_COUNT}-{user}" for user in range(60)]


@pytest.fixture
def workspace(sample_workspace):
    """Return a workspace with `bert` as champion, `youtube` as challenger and `popular` as rollback target."""
    for name in ("popular", "bert"):
        manual_actions.promote_recipe(sample_workspace.workspace, name)
    manual_actions.start_experiment(sample_workspace.workspace, ["youtube"], ExperimentSettings(ramp=[]))
    return sample_workspace.workspace


def load_context(workspace):
    loader = ContextLoader(workspace)
    loader.refresh_context()
    return loader.context


def request_recommendations(context, user, k):
    """Request `k` places for `user`, with a new like in the history so that the network runs."""
    return service.recommend_places(context, RequestSubject(user_id=user, history=["p0-new"]), RecommendationQuery(k=k))


def run_traffic_and_watchdog(workspace, context, users=USER_IDS):
    """Request a list for each of `users`, run the watchdog, and return the recipe names of the remaining arms."""
    for user in users:
        assert len(request_recommendations(context, user, 5).response.places) == 5
    Watchdog(workspace).remove_failing_releases(context)
    return [arm.recipe.name for role, arm in read_state(workspace).arms.items() if role != "similar"]


def get_release_directory(workspace, role):
    return ReleaseRegistry(workspace).get_path(read_state(workspace).arms[role].release)


FAULTS = {
    "raises": lambda directory: corrupt_release(directory, lambda vectors: vectors[:, :2]),
    "is damaged": lambda directory: (directory / "saved_model.pb").write_text(""),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("role", "remaining_recipe"), [("challenger", "bert"), ("champion", "popular")])
def test_failing_release_is_removed_without_failed_requests(workspace, fault, role, remaining_recipe):
    recipe = read_state(workspace).arms[role].recipe
    FAULTS[fault](get_release_directory(workspace, role))
    assert run_traffic_and_watchdog(workspace, load_context(workspace)) == [remaining_recipe]
    assert recipe.key in read_state(workspace).denylist


def add_model_latency(deployed_model, monkeypatch):
    backend = deployed_model.recommender.model.backend
    monkeypatch.setattr(
        deployed_model.recommender.model, "backend", lambda *arguments: time.sleep(0.26) or backend(*arguments)
    )


def test_slow_challenger_is_stopped_unless_champion_is_also_slow(workspace, monkeypatch):
    context = load_context(workspace)
    users = [user for user in USER_IDS if service.assign_arm(user, context.state).arm == "challenger"][:3]
    add_model_latency(context.roles["challenger"], monkeypatch)
    with monkeypatch.context() as patch:
        add_model_latency(context.roles["champion"], patch)
        assert run_traffic_and_watchdog(workspace, context, users) == ["bert", "youtube"]
    assert run_traffic_and_watchdog(workspace, context, users) == ["bert"]
    assert "the limit is 250 ms" in read_state(workspace).ended_experiment.outcome


def test_watchdog_removes_no_release_during_outage(workspace, monkeypatch):
    state_before = read_state(workspace)
    context = load_context(workspace)
    with monkeypatch.context() as patch:
        patch.setattr(SessionBackend, "__call__", None)  # as if the model server were down
        run_traffic_and_watchdog(workspace, context)
        reasons = [request_recommendations(context, user, 5).response.reason for user in USER_IDS]
    assert set(reasons) == {"the model failed"}
    run_traffic_and_watchdog(workspace, context)  # the outage ends before the watchdog runs

    for database_path in workspace.paths.feature_repo.rglob("online*.db"):
        with closing(sqlite3.connect(database_path)) as db:
            for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                db.execute(f'DROP TABLE "{table}"')
    assert request_recommendations(context, USER_IDS[0], 5).response.reason == "the feature store cannot be read"
    run_traffic_and_watchdog(workspace, context)

    shutil.rmtree(get_release_directory(workspace, "challenger"))
    partial_context = load_context(workspace)
    shutil.rmtree(ReleaseRegistry(workspace).directory)
    run_traffic_and_watchdog(workspace, partial_context)
    assert read_state(workspace) == state_before


def test_interleaved_list_logs_team_of_each_place(sample_workspace):
    manual_actions.promote_recipe(sample_workspace.workspace, "bert")
    status = run_cli_json(sample_workspace.root, "experiment", "start", "popular", "youtube", "--interleave")
    assert [(challenger["recipe"], challenger["share"]) for challenger in status["challengers"]] == [
        ("popular", 0.05),
        ("youtube", 0.05),
    ]
    apply_transition(
        sample_workspace.workspace,
        lambda state: state.replace(experiment=state.experiment.replace(enrolled_fraction=1)),
    )
    context = load_context(sample_workspace.workspace)
    results = [request_recommendations(context, user, 10) for user in USER_IDS]
    assert {result.response.arm for result in results} == {"champion", "interleaved"}
    response, rows, *_ = next(
        result for result in results if (result.impressions[0]["experiment"] or "").endswith("/challenger")
    )
    assert [row["place_id"] for row in rows] == [place.place_id for place in response.places]
    teams = {(row["arm"], row["release"]) for row in rows} - {("both", None)}
    assert teams == {(role, context.roles[role].release) for role in ("champion", "challenger")}
    assert "is running" in run_cli(sample_workspace.root, "experiment", "start", "popular", exit_code=2).stderr
    assert len(run_cli_json(sample_workspace.root, "experiment", "stop")["barred"]) == 2
    output = run_cli(sample_workspace.root, "experiment", "show").stdout
    assert "An operator stopped the experiment with popular and youtube" in output


def test_follows_experiment_suggests_users_from_each_arm(sample_workspace):
    workspace = sample_workspace.workspace
    users = read_offline_table(sample_workspace.workspace, "users", RUN_DAY)
    sample_workspace.update_settings("experiment", metric="follows", ramp=[])
    error_text = run_cli(sample_workspace.root, "experiment", "start", "youtube", exit_code=2).stderr
    assert "cannot suggest users" in error_text
    challenger_manifest = republish_release(
        workspace, "youtube", lambda staging_path: finalize_release(staging_path, users, True, None)
    )
    run_cli(sample_workspace.root, "experiment", "start", "youtube")
    context = load_context(workspace)
    results = [service.find_similar_users(context, user, 3) for user in USER_IDS]
    assert {(result.response.arm, result.response.release) for result in results} == {
        ("champion", context.state.similar.release),
        ("challenger", challenger_manifest.number),
    }
    logged_user_ids = [row["target_user_id"] for row in results[0].impressions]
    assert logged_user_ids == [similar_user.user_id for similar_user in results[0].response.users]
    assert logged_user_ids != []
    assert {request_recommendations(context, user, 3).response.arm for user in USER_IDS} == {"champion"}


def test_webhook_outage_does_not_block_and_notifications_are_retried(sample_workspace):
    with run_webhook_receiver() as receiver:
        sample_workspace.update_settings("watch", webhook=receiver.url)
        receiver.status = 503
        stderr = run_cli(sample_workspace.root, "promote", "popular").stderr
        assert "status 503" in stderr
        assert "secret" not in stderr
        receiver.status = 200
        manual_actions.roll_back(sample_workspace.workspace)
        send_notifications(sample_workspace.workspace)
    assert [message["kind"] for message in receiver.messages] == ["promotion", "rollback"]
