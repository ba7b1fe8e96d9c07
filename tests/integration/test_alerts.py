"""Tests that each operational fault raises one alert everywhere, and that its remedy clears it."""

import re
import shlex
from datetime import timedelta

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dujour.deployment.run_status import read_latest_steps
from dujour.deployment.webhook import count_undelivered_messages
from dujour.monitoring.empty_lists import read_empty_list_counts
from dujour.monitoring.notifications import send_alerts
from tests.support import faults
from tests.support.faults import read_alerts
from tests.support.helpers import (
    RUN_DAY,
    get_day,
    run_api_server,
    run_cli,
    run_cli_json,
    run_webhook_receiver,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def webhook():
    with run_webhook_receiver() as receiver:
        yield receiver


@pytest.fixture
def sample(sample_workspace, webhook):
    """Return a healthy workspace that trains only `popular`, and notifies `webhook`."""
    run_cli(sample_workspace.root, "promote", "popular")
    sample_workspace.update_settings("training", recipes=[], similar="popular")
    sample_workspace.update_settings("watch", webhook=webhook.url)
    assert read_alerts(sample_workspace) == {}
    return sample_workspace


def read_step_states(sample):
    return {status.step: status.state for status in read_latest_steps(sample.workspace)}


def run_remedy(sample, alert, command_name):
    """Run the command `dujour COMMAND_NAME ...` exactly as the remedy of `alert` shows it."""
    [command] = re.findall(rf"`dujour ({command_name}[^`]*)`", alert["remedy"])
    return run_cli(sample.root, *shlex.split(command))


def test_timeout_kill_and_click_rate_drop_are_flagged_in_turn_and_their_remedies_work(sample, webhook):
    day = get_day(1)
    faults.drop_click_rate(sample, day)
    faults.time_out_scheduled_run(sample, day)
    [alert] = run_cli_json(sample.root, "status")["alerts"]
    assert alert["code"] == "run_timed_out"
    assert alert["remedy"] in run_cli(sample.root, "status").stdout
    assert read_step_states(sample)["ingest"] == "timed_out"

    run_remedy(sample, alert, "accept")
    alerts = read_alerts(sample)
    assert list(alerts) == ["day_not_run"]
    assert "accept" not in str(alerts)

    faults.kill_run(sample, day)
    alerts = read_alerts(sample)
    assert list(alerts) == ["run_killed"]
    assert (read_step_states(sample)["ingest"], read_step_states(sample)["validate"]) == ("done", "killed")

    faults.empty_online_store(sample)
    alerts = read_alerts(sample)
    assert list(alerts) == ["online_store_empty", "run_killed"]

    run_remedy(sample, alerts["run_killed"], "run")
    alerts = read_alerts(sample)
    assert set(read_step_states(sample).values()) == {"done"}
    assert list(alerts) == ["click_rate_drop"]
    assert f"fell to 1.5% on {day}, where 6.6% is usual" in alerts["click_rate_drop"]["text"]
    assert "1.5%" in run_cli(sample.root, "metrics").stdout
    assert "u0-" not in sample.workspace.paths.daily_metrics.read_text()

    run_remedy(sample, alerts["click_rate_drop"], "dismiss")
    assert read_alerts(sample) == {}
    assert [message["code"] for message in webhook.messages if "code" in message] == [
        "run_timed_out",
        "online_store_empty",
        "run_killed",
        "click_rate_drop",
    ]


def test_rejected_day_gets_metrics_and_supersedes_failed_trigger(sample, webhook):
    day = get_day(1)
    faults.corrupt_catalog(sample)
    faults.fail_trigger(sample)
    run_cli(sample.root, "ingest")  # It starts no run, so the failure stays.
    alerts = read_alerts(sample)
    assert list(alerts) == ["step_failed", "table_held"]
    assert "has not ended" in alerts["step_failed"]["text"]
    assert read_step_states(sample)["ingest"] == "failed"

    faults.write_traffic(sample, day, click_rate=0.005)
    run_cli(sample.root, "run", "--day", day, exit_code=3)
    alerts = read_alerts(sample)
    assert list(alerts) == ["day_rejected", "table_held"]
    assert run_cli_json(sample.root, "metrics")[-1]["scenarios"]["default"]["click_rate"] == 0.005

    run_remedy(sample, alerts["day_rejected"], "accept")
    run_remedy(sample, alerts["table_held"], "accept")
    assert list(read_alerts(sample)) == ["day_not_run"]
    assert [(message["kind"], message["code"]) for message in webhook.messages] == [
        ("alert", "step_failed"),
        ("refused", "table_held"),
        ("refused", "day_rejected"),
    ]
    assert "has not ended" not in str(webhook.messages)  # An error message may quote a user id.


def test_automatic_rollback_is_flagged_until_dismissed_and_manual_one_is_not(sample, webhook):
    run_cli(sample.root, "rollback")
    assert read_alerts(sample) == {}

    faults.roll_back_automatically(sample)
    send_alerts(sample.workspace)
    alerts = read_alerts(sample)
    assert list(alerts) == ["rolled_back"]
    assert [message["kind"] for message in webhook.messages] == ["rollback", "promotion", "rollback"]

    run_remedy(sample, alerts["rolled_back"], "dismiss")
    assert read_alerts(sample) == {}
    assert "No current alert" in run_cli(sample.root, "dismiss", "rolled_back", exit_code=2).stderr

    faults.roll_back_automatically(sample)
    assert list(read_alerts(sample)) == ["rolled_back"]
    faults.block_refresh(sample, get_day(1))  # It stands for the next day's run.
    assert read_alerts(sample) == {}


def test_second_blocked_refresh_is_flagged_until_overridden(sample):
    faults.block_refresh(sample, get_day(1))
    assert read_alerts(sample) == {}

    faults.block_refresh(sample, get_day(2))
    alerts = read_alerts(sample)
    assert list(alerts) == ["refresh_blocked"]
    assert faults.BLOCKED_REASON in alerts["refresh_blocked"]["text"]

    run_remedy(sample, alerts["refresh_blocked"], "promote")
    assert read_alerts(sample) == {}


def test_webhook_is_flagged_after_a_failed_attempt_and_not_during_the_first(sample, webhook):
    now = sample.workspace.clock.get_day_end(RUN_DAY) + timedelta(hours=37)
    sample.workspace.clock.override_path.write_text(now.isoformat())
    counts_during_attempts = []
    webhook.on_request = lambda: counts_during_attempts.append(count_undelivered_messages(sample.workspace))

    webhook.status = 500
    send_alerts(sample.workspace)
    assert set(read_alerts(sample)) == {"stale_day", "webhook_failing"}

    webhook.status = 200
    send_alerts(sample.workspace)
    assert set(read_alerts(sample)) == {"stale_day"}
    assert counts_during_attempts == [0, 1]


def test_server_exports_and_sends_alerts_and_counts_empty_lists(sample, webhook):
    now = sample.workspace.clock.get_day_end(RUN_DAY) + timedelta(hours=37)
    sample.workspace.clock.override_path.write_text(now.isoformat())

    with run_api_server(sample.root) as api:
        assert api.recommendations("u1-1", category=["no such category"]).places == []
        assert api.recommendations(history=["p1-1"], category=["no such category"]).places == []  # It is not logged.
        assert api.recommendations("u1-1").places
        families = list(text_string_to_metric_families(httpx.get(f"{api.url}/metrics", timeout=30).text))
        wait_until(lambda: webhook.messages and read_empty_list_counts(sample.workspace))

    [gauge] = [family for family in families if family.name == "dujour_alerts"]
    assert {series.labels["code"]: series.value for series in gauge.samples if series.value} == {"stale_day": 1}
    assert [message["code"] for message in webhook.messages] == ["stale_day"]
    assert read_empty_list_counts(sample.workspace) == {now.date(): {"default": 1}}
