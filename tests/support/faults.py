"""Causes operational faults in a SampleWorkspace that has run RUN_DAY, through dujour's own commands and functions."""

import os
import signal
import subprocess
from contextlib import closing
from datetime import UTC, datetime

from dujour.core.experiment_results import OnlineEvaluation
from dujour.data.journal.factory import open_journal
from dujour.deployment.promotion_policy import DailyRunContext, apply_daily_run
from dujour.deployment.run_status import read_latest_steps
from dujour.deployment.state_store import read_state
from dujour.deployment.state_updates import apply_transition
from dujour.deployment.transitions import remove_failed_release
from dujour.monitoring.alert_text import describe_alert
from dujour.monitoring.attention import find_alerts
from dujour.pipeline.daily_run import start_run
from dujour.registry.releases import OfflineGateResult, ReleaseRegistry
from tests.support.helpers import SampleWorkspace, build_cli_command, get_day, republish_release, run_cli, wait_until

BLOCKED_REASON = "It is significantly worse than the serving release."


def read_alerts(sample):
    """Return the JSON object of each current alert, by code."""
    return {alert.code.value: describe_alert(alert) for alert in find_alerts(sample.workspace)}


def time_out_scheduled_run(sample, day):
    """Write a tiny log for `day`, and make the last attempt of a scheduled run that has waited for it."""
    sample.write_log(day, 10)
    assert start_run(sample.workspace, day, deadline=datetime.now(UTC)) is None


def kill_run(sample, day, step="validate"):
    """Start `dujour run`, and kill it with SIGKILL while `step` shows as running."""
    start_time = datetime.now(UTC)

    def is_step_running():
        statuses = read_latest_steps(sample.workspace)
        return any(
            (status.step, status.state) == (step, "running") and status.started > start_time for status in statuses
        )

    with subprocess.Popen(build_cli_command(sample.root, "run", "--day", day), start_new_session=True) as process:
        try:
            wait_until(is_step_running)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def fail_trigger(sample):
    """Trigger a run that fails after its rows are ingested, because its day has not ended."""
    run_cli(sample.root, "run", "--day", "2999-01-01", exit_code=2)


def roll_back_automatically(sample):
    """Promote `bert`, and report its release as a server does if it fails."""
    run_cli(sample.root, "promote", "bert")
    workspace = sample.workspace
    release = read_state(workspace).champion.release
    now = workspace.clock.now()
    apply_transition(workspace, lambda state: remove_failed_release(state, "champion", release, now, "does not load."))


def block_refresh(sample, day):
    """Apply a run of `day` whose release the offline gate has blocked. The only recipe must be `popular`."""
    workspace = sample.workspace
    gate_result = OfflineGateResult(worse_than=["serving"], reason=BLOCKED_REASON)
    manifest = republish_release(workspace, "popular", lambda staging_path: {"day": day, "offline": gate_result})
    context = DailyRunContext(
        now=workspace.clock.now(),
        last_day=day,
        settings=workspace.settings,
        configured_keys={manifest.recipe.key},
        day=day,
        releases={manifest.recipe.key: ReleaseRegistry(workspace).read_manifest(manifest.number)},
        online_evaluation=OnlineEvaluation(),
    )
    apply_transition(workspace, lambda state: apply_daily_run(state, context).replace(day=day))


def write_traffic(sample, day, click_rate, list_count=200):
    """Add `list_count` served lists of ten places on `day` to the journal, with `click_rate` of them clicked."""
    release = read_state(sample.workspace).champion.release
    rows = []
    for index in range(10 * list_count):
        position, list_index = divmod(index, list_count)
        fields = {
            "user_id": f"u0-{6 * (list_index % 70)}",
            "place_id": f"p0-{position + 1}",
            "request_id": f"{day}-{list_index}",
            "timestamp": f"{day}T12:00:00Z",
        }
        rows.append(fields | {"event": "impression", "position": position + 1, "arm": "champion", "release": release})
        if index < round(click_rate * 10 * list_count):
            rows.append(fields | {"event": "click"})
    with closing(open_journal(sample.workspace)) as journal:
        journal.append(rows)


def drop_click_rate(sample, day):
    """Write traffic whose click rate is 6.6% on the two days before `day`, and 1.5% on `day`. A run then finds it."""
    offset = (day - get_day(0)).days
    for days_before, click_rate in ((2, 0.066), (1, 0.066), (0, 0.015)):
        write_traffic(sample, get_day(offset - days_before), click_rate)


def corrupt_catalog(sample):
    """Replace every category in the places file."""
    SampleWorkspace.generate_places().assign(category="Unknown").to_csv(sample.root / "places.csv", index=False)


def empty_online_store(sample):
    for path in sample.workspace.paths.feature_repo.glob("online.db*"):
        path.write_bytes(b"")
