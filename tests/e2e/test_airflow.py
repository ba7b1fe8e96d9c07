"""Tests `dujour up` and the demo with Airflow's real scheduler."""

import shutil
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import sync_playwright

from dujour.client import Client
from dujour.core.experiment_results import ArmStatistics, InterimAnalysis
from dujour.core.process import build_module_command
from dujour.core.workspace import Workspace
from dujour.deployment.experiment import AwaitingApproval, Experiment
from dujour.deployment.run_status import read_latest_steps
from dujour.deployment.state_store import read_state, update_state
from dujour.local.airflow_instance import DAG_ID
from dujour.local.stack import run_local_stack
from dujour.registry.recipes import Recipe
from tests.support.faults import read_alerts
from tests.support.helpers import SampleWorkspace, get_day, query_event_log, run_cli, run_cli_json, run_stack_command
from tests.support.workspace_files import find_undeclared_paths

pytestmark = pytest.mark.long


def test_demo_promotes_ranker_on_clicks(tmp_path):
    with run_stack_command(tmp_path, "demo") as connection_info, Client(connection_info["api"]) as client:
        new_places = client.recommendations("u1")
        visited_places = client.recommendations("u1", only_visited=True)
        assert new_places.source == visited_places.source == "model"
        assert visited_places.places
        assert not {place.place_id for place in new_places.places} & {place.place_id for place in visited_places.places}
        assert httpx.get(f"{connection_info['airflow']}/api/v2/dags").status_code == 401
        root = tmp_path / "dujour-demo"
        assert "already running for this workspace" in run_cli(root, "up", exit_code=1).stderr
        assert find_undeclared_paths(Workspace.open(root)) == []
    [experiment_id] = run_cli_json(root, "experiment", "show")["ended"]
    analysis = run_cli_json(root, "experiment", "show", experiment_id)["look"]
    assert analysis["decision"] == "promote"
    assert analysis["interval"][0] > 0
    experiment_clicks_query = """SELECT count(*) FROM stored_events WHERE event = 'click'
        AND request_id IN (SELECT request_id FROM stored_events WHERE experiment IS NOT NULL)"""
    assert query_event_log(Workspace.open(root), experiment_clicks_query) == [
        (analysis["champion"]["responses"] + analysis["challenger"]["responses"],)
    ]
    assert run_cli_json(root, "status")["champion"]["recipe"] == "ranker"
    assert run_cli_json(root, "rollback")["champion"]["recipe"] == "popular"


@pytest.fixture(scope="module")
def running_stack(tmp_path_factory):
    """Yield a workspace and its local stack, whose scheduled run is due at startup.

    Only the baseline recipe is trained, because these tests cover Airflow.
    """
    sample_workspace = SampleWorkspace(tmp_path_factory.mktemp("airflow") / "sample")
    sample_workspace.initialize_workspace()
    sample_workspace.update_settings("training", recipes=[], similar="popular")
    sample_workspace.update_settings("experiment", approval=True)
    scheduled_at = datetime.now(UTC) - timedelta(minutes=1)
    sample_workspace.update_settings(
        "schedule", cron=f"{scheduled_at.minute} {scheduled_at.hour} * * *", retries=1, retry_seconds=1
    )
    with run_local_stack(sample_workspace.workspace, 0, 0) as stack:
        yield sample_workspace, stack


def get_task_states(stack, run_id):
    task_instances = stack.airflow.call_api("GET", f"/dagRuns/{run_id}/taskInstances")["task_instances"]
    return {task["task_id"]: (task["state"], task["try_number"]) for task in task_instances}


def wait_for_dag_run(stack, run_id):
    return stack.processes.wait_until(lambda: stack.airflow.get_final_state(run_id), "the run")


def test_scheduled_run_waits_for_logs_without_blocking_manual_run(running_stack):
    sample_workspace, stack = running_stack
    [scheduled_run] = stack.processes.wait_until(
        lambda: stack.airflow.call_api("GET", "/dagRuns")["dag_runs"], "the schedule"
    )
    run_id = stack.airflow.trigger_run()
    assert wait_for_dag_run(stack, run_id) == "success"
    assert stack.airflow.call_api("GET", f"/dagRuns/{run_id}")["logical_date"] is None
    assert set(get_task_states(stack, run_id)) == {
        "ingest",
        "validate",
        "features",
        "train_popular",
        "offline_gate",
        "release",
        "ab_gate",
        "promote",
        "monitor",
        "winner",
        "approval",
        "apply_answer",
    }
    assert read_state(sample_workspace.workspace).day == get_day(0)
    assert get_task_states(stack, scheduled_run["dag_run_id"])["ingest"][0] == "up_for_reschedule"


def test_trigger_form_runs_entered_day(running_stack):
    sample_workspace, stack = running_stack
    for day in (get_day(1), get_day(2)):
        sample_workspace.write_log(day)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed.")
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        page.goto(stack.airflow.url)
        page.fill("input[name=username]", stack.connection_info["user"])
        page.fill("input[name=password]", stack.connection_info["password"])
        page.click("button[type=submit]")
        page.wait_for_url(f"{stack.airflow.url}/")
        page.goto(f"{stack.airflow.url}/dags/{DAG_ID}")
        page.get_by_role("button", name="Trigger").first.click()
        page.fill("[name=element_day]", str(get_day(1)))
        with page.expect_response(
            lambda response: response.request.method == "POST" and "dagRuns" in response.url
        ) as response_info:
            page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
        run_id = response_info.value.json()["dag_run_id"]
    assert wait_for_dag_run(stack, run_id) == "success"
    assert read_state(sample_workspace.workspace).day == get_day(1)


def test_backfill_stores_previous_day_without_promotion(running_stack):
    sample_workspace, stack = running_stack
    state_before = read_state(sample_workspace.workspace)
    date_options = ("--from-date", get_day(-3), "--to-date", f"{get_day(-3)}T23:59:59")
    command = build_module_command("airflow", "backfill", "create", "--dag-id", DAG_ID, *date_options)
    stack.processes.run("backfill", command, stack.airflow.environment)
    [run] = stack.airflow.call_api("GET", "/dagRuns?run_type=backfill")["dag_runs"]
    assert wait_for_dag_run(stack, run["dag_run_id"]) == "success"
    assert (sample_workspace.workspace.paths.feature_repo / "offline" / "users" / f"{get_day(-4)}.parquet").exists()
    assert read_state(sample_workspace.workspace) == state_before


def test_failed_step_fails_run_and_only_unexpected_errors_are_retried(running_stack):
    sample_workspace, stack = running_stack
    assert wait_for_dag_run(stack, stack.airflow.trigger_run(get_day(0))) == "success"
    state_before = read_state(sample_workspace.workspace)
    run_id = stack.airflow.trigger_run(get_day(9))
    assert wait_for_dag_run(stack, run_id) == "failed"
    expected_states = {"validate": ("failed", 1), "promote": ("upstream_failed", 0), "monitor": ("success", 1)}
    assert get_task_states(stack, run_id).items() >= expected_states.items()
    checks_path = sample_workspace.workspace.paths.data / "checks.json"
    original_text = checks_path.read_text()
    checks_path.write_text("{")
    run_id = stack.airflow.trigger_run(get_day(0))
    assert wait_for_dag_run(stack, run_id) == "failed"
    assert get_task_states(stack, run_id)["ingest"] == ("failed", 2)
    checks_path.write_text(original_text)
    assert get_task_states(stack, run_id)["monitor"][0] == "skipped"
    assert read_latest_steps(sample_workspace.workspace)[0].state == "failed"
    assert "step_failed" in read_alerts(sample_workspace)
    assert read_state(sample_workspace.workspace) == state_before


def test_winner_awaits_manual_approval_in_airflow(running_stack):
    sample_workspace, stack = running_stack
    state = read_state(sample_workspace.workspace)
    arm_statistics = {"champion": ArmStatistics(), "challenger": ArmStatistics()}
    winning_analysis = InterimAnalysis(
        arm="challenger",
        day=3,
        decision="promote",
        reason="By far.",
        promote_above=2,
        reject_below=-2,
        **arm_statistics,
    )
    experiment = Experiment(
        id="x",
        config=sample_workspace.workspace.settings.experiment,
        challengers={"challenger": state.champion.replace(recipe=Recipe(name="rival", model="popular"))},
        traffic_fractions={"challenger": 0.5},
        interim_analyses=[winning_analysis],
        phase=AwaitingApproval(pre_period_end=get_day(-2), winner="challenger"),
    )
    update_state(
        sample_workspace.workspace, lambda state: state.disable_offline_selection().replace(experiment=experiment)
    )
    run_id = stack.airflow.trigger_run(get_day(0))
    stack.processes.wait_until(
        lambda: get_task_states(stack, run_id)["approval"][0] == "awaiting_input", "the approval request"
    )
    approval_path = f"/dagRuns/{run_id}/taskInstances/approval/-1/hitlDetails"
    assert "By far." in stack.airflow.call_api("GET", approval_path)["body"]
    assert read_state(sample_workspace.workspace).champion.recipe.name == "popular"
    stack.airflow.call_api("PATCH", approval_path, {"chosen_options": ["Approve"]})
    assert wait_for_dag_run(stack, run_id) == "success"
    state = read_state(sample_workspace.workspace)
    assert state.champion.recipe.name == "rival"
    assert "admin approved" in state.ended_experiment.outcome


def test_scheduled_run_that_times_out_is_flagged_and_its_day_can_be_accepted(running_stack):
    sample_workspace, stack = running_stack
    [scheduled_run] = stack.processes.wait_until(
        lambda: stack.airflow.call_api("GET", "/dagRuns?run_type=scheduled")["dag_runs"], "the schedule"
    )
    run_id = scheduled_run["dag_run_id"]
    stack.processes.wait_until(lambda: get_task_states(stack, run_id)["ingest"][0] == "up_for_reschedule", "the wait")
    assert "run_timed_out" not in read_alerts(sample_workspace)

    sample_workspace.update_settings("schedule", wait_hours=0)
    stack.airflow.call_api(
        "POST", "/clearTaskInstances", {"dag_run_id": run_id, "dry_run": False, "only_failed": False}
    )
    assert wait_for_dag_run(stack, run_id) == "failed"

    day = read_alerts(sample_workspace)["run_timed_out"]["parameters"]["day"]
    assert run_cli_json(sample_workspace.root, "accept", day)["waived"] == ["it has no events"]
    assert "run_timed_out" not in read_alerts(sample_workspace)
