"""Tests unattended operation over several simulated days, through the real DAG and the real API."""

import time
from contextlib import nullcontext

import pytest

from dujour.client import Client
from dujour.core.settings import (
    ExperimentSettings,
    LogSettings,
    ScheduleSettings,
    Settings,
    TrainingSettings,
    WatchSettings,
)
from dujour.core.workspace import Workspace
from dujour.deployment.state_store import read_state
from dujour.local.simulator import CitySimulator
from dujour.local.stack import run_local_stack
from dujour.monitoring.attention import find_alerts
from dujour.monitoring.metrics import read_daily_metrics
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import create_file_lock, write_text
from tests.support.helpers import corrupt_release, get_day, run_webhook_receiver, wait_until

pytestmark = pytest.mark.long


class DailyRunDriver:
    """Runs simulated days. A failed API request raises, which fails the test."""

    def __init__(self, workspace, city, stack, client):
        self.workspace = workspace
        self.city = city
        self.stack = stack
        self.client = client

    def run_day(self, day, corrupt_vectors=None):
        """Run the DAG for the offset `day`, simulate traffic, and return the deployment state.

        `corrupt_vectors` transforms the vectors of that day's `als` release, after it has passed the offline gate.
        """
        workspace = self.workspace
        registry = ReleaseRegistry(self.workspace)
        write_text(
            workspace.root / "logs" / f"{get_day(day)}.csv", self.city.generate_visits(get_day(day)).to_csv(index=False)
        )
        write_text(workspace.clock.override_path, workspace.clock.get_day_end(get_day(day)).isoformat())

        def list_new_releases():
            return [
                manifest
                for manifest in registry.list_manifests()
                if (manifest.day, manifest.recipe.name) == (get_day(day), "als")
            ]

        with create_file_lock(workspace.paths.data / "state.json") if corrupt_vectors else nullcontext():
            run_id = self.stack.airflow.trigger_run(get_day(day))
            [release] = self.stack.processes.wait_until(list_new_releases, "the release")
            if corrupt_vectors:
                corrupt_release(registry.get_path(release.number), corrupt_vectors)
        while not (final_state := self.stack.airflow.get_final_state(run_id)):
            if day:
                self.client.recommendations("a visitor during the switch")
            time.sleep(0.3)
        assert final_state == "success"
        state = read_state(workspace)
        expected_releases = {role: arm.release for role, arm in state.arms.items()}
        wait_until(lambda: expected_releases.items() <= self.client.releases().items())
        self.city.simulate_traffic(self.client, 0.8)
        return state


def test_unattended_runs_promote_winner_stop_loser_and_roll_back_corrupt_refreshes(tmp_path):
    city = CitySimulator(user_count=1200, place_count=360)
    write_text(tmp_path / "places.csv", city.build_places_table().to_csv(index=False))
    for day in map(get_day, range(-20, 0)):
        write_text(tmp_path / "logs" / f"{day}.csv", city.generate_visits(day).to_csv(index=False))
    write_text(tmp_path / "recipes" / "plain.toml", 'model = "popular"')
    with run_webhook_receiver() as receiver:
        settings = Settings(
            logs=LogSettings(events="logs", places="places.csv"),
            training=TrainingSettings(recipes=["als", "plain"], similar="popular"),
            experiment=ExperimentSettings(days=3, min_days=1, ramp=[0.5], expect_feedback=True),
            watch=WatchSettings(webhook=receiver.url),
            schedule=ScheduleSettings(cron=""),
        )
        workspace = Workspace.create(tmp_path, settings)
        with run_local_stack(workspace, 0, 0) as stack, Client(stack.api_url) as client:
            driver = DailyRunDriver(workspace, city, stack, client)
            assert driver.run_day(0).experiment.challenger_names == "als"
            healthy_state = driver.run_day(1)
            assert (healthy_state.champion.recipe.name, healthy_state.experiment.challenger_names) == ("als", "plain")

            state = driver.run_day(2, corrupt_vectors=lambda vectors: vectors[:, :2])
            assert "plain lost its A/B test" in state.ended_experiment.outcome
            assert state.champion.day == get_day(2)
            assert read_state(workspace).champion == healthy_state.champion

            state = driver.run_day(3, corrupt_vectors=lambda vectors: -vectors)
            assert state.champion.day == get_day(3)
            assert state.experiment is None
            assert driver.run_day(4).champion == healthy_state.champion
            assert "rolled_back" in [alert.code for alert in find_alerts(workspace)]
    messages = [message for message in receiver.messages if message["kind"] != "alert"]
    assert [message["kind"] for message in messages] == ["promotion", "stopped", "rollback", "rollback"]
    assert "(ValueError)" in messages[2]["text"]
    assert "collapsed online" in messages[3]["text"]
    assert read_daily_metrics(workspace)[get_day(1)].scenarios["default"].click_rate > 0
