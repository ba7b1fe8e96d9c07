"""Tests the alert about a tuning run that fails or is killed."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest

from dujour.core.errors import DataValidationError, DujourError
from dujour.deployment.run_status import TUNING_STEP, StepStatus, read_latest_steps, record_step_status
from dujour.monitoring.attention import dismiss_alerts, find_alerts
from dujour.operations import manual_actions
from dujour.pipeline.challenger_tuning import propose_challenger
from dujour.storage.factory import get_store
from tests.support.faults import read_alerts
from tests.support.helpers import create_workspace, run_webhook_receiver


@pytest.mark.slow
def test_failed_tuning_run_raises_alert_until_next_one_succeeds(sample_workspace):
    manual_actions.promote_recipe(sample_workspace.workspace, "popular")
    initial_steps = read_latest_steps(sample_workspace.workspace)
    sample_workspace.write_recipe("bert", tune={"width": {"low": 2}})
    # With several recipes, the tuned one would depend on their scores, which vary with the host's speed.
    sample_workspace.update_settings("training", recipes=["bert"])

    with run_webhook_receiver() as receiver:
        sample_workspace.update_settings("watch", webhook=receiver.url)
        with pytest.raises(DujourError) as error:
            propose_challenger(sample_workspace.workspace, budget=1)

    assert str(error.value) in read_alerts(sample_workspace)["tuning_failed"]["text"]
    assert "tuning_failed" in [message["code"] for message in receiver.messages]
    assert read_latest_steps(sample_workspace.workspace) == initial_steps
    sample_workspace.update_settings("training", recipes=[], similar="popular")
    assert "nothing to tune" in propose_challenger(sample_workspace.workspace).text
    assert "tuning_failed" not in read_alerts(sample_workspace)


def test_running_status_raises_alert_only_if_its_lock_is_free(tmp_path):
    workspace = create_workspace(tmp_path)
    store = get_store(workspace)
    status = StepStatus(step=TUNING_STEP, state="running", started=datetime.now(UTC))
    store.write_record(workspace.paths.step_statuses / "tuning.json", status)

    with store.acquire_lock(workspace.paths.step_statuses / TUNING_STEP):
        assert find_alerts(workspace) == []

    assert [alert.parameters for alert in dismiss_alerts(workspace, "tuning_failed")] == [{"outcome": "was killed"}]
    assert find_alerts(workspace) == []


def test_too_short_log_raises_no_alert(tmp_path):
    workspace = create_workspace(tmp_path)
    with suppress(DataValidationError), record_step_status(workspace, StepStatus(step=TUNING_STEP)):
        raise DataValidationError("The log is too short.")

    assert find_alerts(workspace) == []
