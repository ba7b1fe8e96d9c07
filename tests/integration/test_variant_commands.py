"""Tests the commands for a scenario's variants, and the lists that they lead to."""

import pytest
import tomlkit

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.data.event_log import EventLog
from dujour.deployment.state_store import read_state
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.promote import promote_releases
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from tests.support.helpers import GROUP_COUNT, RUN_DAY, run_cli, run_cli_json, run_webhook_receiver

pytestmark = pytest.mark.slow

USER_IDS = [f"u{user % GROUP_COUNT}-{user}" for user in range(40)]
HOME = {"filter": "region = 'south'", "variants": {"north": {"filter": "region = 'north'"}}}


def write_scenarios(sample_workspace, **tables):
    path = sample_workspace.root / "dujour.toml"
    document = tomlkit.parse(path.read_text()).unwrap()
    path.write_text(tomlkit.dumps(document | {"scenarios": tables}))


def list_served_arms(sample_workspace):
    """Return each distinct region, logged variant and logged role of the lists of `home`. No model is loaded."""
    loader = ContextLoader(sample_workspace.workspace, select_roles=lambda state: [])
    loader.refresh_context()
    served_arms = set()
    for user_id in USER_IDS:
        query = RecommendationQuery(k=3, scenario="home")
        result = service.recommend_places(loader.context, RequestSubject(user_id=user_id), query)
        for place, row in zip(result.response.places, result.impressions, strict=True):
            served_arms.add((place.region, row["variant"], row.get("variant_arm")))
    return served_arms


def test_variant_is_tested_promoted_and_rolled_back_without_editing_the_settings(sample_workspace):
    root = sample_workspace.root
    with run_webhook_receiver() as receiver:
        sample_workspace.update_settings("watch", webhook=receiver.url)
        sample_workspace.update_settings("experiment", ramp=[], guardrails=["conversions"])
        write_scenarios(sample_workspace, home=HOME)
        settings_text = (root / "dujour.toml").read_text()
        initial_status = run_cli_json(root, "status")

        status = run_cli_json(root, "experiment", "start", "--scenario", "home", "north", "--metric", "conversions")
        experiment_id = status["scenarios"]["home"]["experiment"]
        assert status["scenarios"]["home"]["challengers"] == [{"variant": "north", "share": 0.5}]
        assert list_served_arms(sample_workspace) == {("south", "base", "champion"), ("north", "north", "challenger")}
        assert "home tests north, for 50% of users" in run_cli(root, "status").stdout
        report = run_cli_json(root, "experiment", "show", "--scenario", "home")
        assert (report["running"], report["experiment"]["policy"]["metric"]) == ([experiment_id], "conversions")

        assert run_cli_json(root, "promote", "--scenario", "home", "north")["scenarios"]["home"]["variant"] == "north"
        assert list_served_arms(sample_workspace) == {("north", "north", None)}
        status = run_cli_json(root, "rollback", "--scenario", "home")
        assert list_served_arms(sample_workspace) == {("south", "base", None)}

    assert (status["champion"], status["challengers"]) == (initial_status["champion"], initial_status["challengers"])
    assert (root / "dujour.toml").read_text() == settings_text
    assert (
        "An operator promoted north" in run_cli_json(root, "experiment", "show", experiment_id)["experiment"]["outcome"]
    )
    scenario_messages = [message for message in receiver.messages if message.get("scenario") == "home"]
    assert [message["kind"] for message in scenario_messages] == ["promotion", "rollback"]


def test_edited_variant_enrolls_no_user_and_status_says_so(sample_workspace):
    root = sample_workspace.root
    write_scenarios(sample_workspace, home=HOME)
    run_cli(root, "experiment", "start", "--scenario", "home", "north")

    write_scenarios(sample_workspace, home=HOME | {"variants": {"north": {"diversity": 0.5}}})

    assert list_served_arms(sample_workspace) == {("south", "base", None)}
    alerts = run_cli_json(root, "status")["alerts"]
    assert ("experiment_suspended", "home") in [(alert["code"], alert["scenario"]) for alert in alerts]
    write_scenarios(sample_workspace)
    assert run_cli_json(root, "experiment", "stop", "--scenario", "home")["scenarios"] == {}


def test_run_keeps_a_variant_that_was_added_after_it_began_and_stops_an_edited_one(sample_workspace):
    stale_workspace = sample_workspace.workspace
    run = plan_run(stale_workspace, EventLog.open(stale_workspace), RUN_DAY).replace(id=read_state(stale_workspace).run)
    write_scenarios(sample_workspace, home=HOME)
    run_cli(sample_workspace.root, "experiment", "start", "--scenario", "home", "north")

    promote_releases(stale_workspace, run)
    assert read_state(stale_workspace).get_experiment("home").challenger_names == "north"

    write_scenarios(sample_workspace, home=HOME | {"variants": {}})
    promote_releases(stale_workspace, run)
    assert "edited or removed" in read_state(stale_workspace).scenarios["home"].ended_experiment.outcome


def test_invalid_commands_explain_the_error_and_change_nothing(sample_workspace):
    root = sample_workspace.root
    write_scenarios(sample_workspace, home=HOME, broken={"variants": {"typo": {"filter": "regoin = 'north'"}}})
    state_bytes = sample_workspace.workspace.paths.state.read_bytes()
    expected_errors = {
        ("experiment", "start", "--scenario", "home", "north", "--interleave"): "cannot be interleaved",
        ("experiment", "start", "--scenario", "home", "north", "--metric", "follows"): "a scenario lists places",
        ("experiment", "start", "--scenario", "broken", "typo"): "regoin",
        ("promote", "--scenario", "broken", "typo"): "regoin",
        ("experiment", "approve", "--scenario", "home"): "No experiment is running",
        ("experiment", "show", "--scenario", "hmoe"): "no scenario named 'hmoe'",
        ("rollback", "--scenario", ""): "empty string",
    }

    for arguments, expected_text in expected_errors.items():
        assert expected_text in run_cli(root, *arguments, exit_code=2).stderr

    assert sample_workspace.workspace.paths.state.read_bytes() == state_bytes
