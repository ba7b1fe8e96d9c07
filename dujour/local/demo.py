"""The demo: several days of a simulated city, run through the real Airflow and the real API."""

import logging
import time
from datetime import date, timedelta
from pathlib import Path

from dujour.client import Client
from dujour.core.errors import DujourError
from dujour.core.response_models import RecommendationResponse
from dujour.core.settings import ExperimentSettings, LogSettings, ScheduleSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.deployment.state_store import read_state
from dujour.local.process_supervisor import is_healthy
from dujour.local.simulator import CitySimulator
from dujour.local.stack import LocalStack
from dujour.registry.recipes import BASELINE
from dujour.storage.atomic_files import write_text

logger = logging.getLogger(__name__)

HISTORY_DAYS = 21
EXPERIMENT_DAYS = 3
USER = "u1"
_DAG_TIMEOUT_SECONDS = 900
_LIST_LENGTH = 3

DEMO_SETTINGS = Settings(
    logs=LogSettings(events="logs", places="places.csv"),
    training=TrainingSettings(recipes=["ranker"], budget=10),  # Its sources are trained too.
    experiment=ExperimentSettings(days=EXPERIMENT_DAYS, min_days=2, expect_feedback=True),
    schedule=ScheduleSettings(cron="", maintenance="", tuning="", retry_seconds=5),
)
SIMULATION_NOTICE = "Everything here is simulated by `dujour demo`. No user, place or event is real.\n"


class Demo:
    """Creates a workspace in `directory`, with simulated places and HISTORY_DAYS days of logs."""

    def __init__(self, directory: Path) -> None:
        self._started_at = time.monotonic()
        self.workspace = Workspace.create(directory, DEMO_SETTINGS)
        self._city = CitySimulator()
        self._first_day = self.workspace.clock.get_yesterday() - timedelta(days=EXPERIMENT_DAYS)
        write_text(self.workspace.root / "SIMULATED.txt", SIMULATION_NOTICE)
        places = self._city.build_places_table().assign(**self._city.generate_positions())
        write_text(self.workspace.root / "places.csv", places.to_csv(index=False))
        for days_ago in reversed(range(HISTORY_DAYS)):
            self._write_event_log(self._first_day - timedelta(days=days_ago))
        self._log_message(
            f"A simulated city: {len(self._city.user_ids):,} users with latent preferences, "
            f"{len(self._city.place_ids):,} places and {HISTORY_DAYS} days of logs, in {self.workspace.root}. "
            "Starting Airflow and the API."
        )

    def _log_message(self, message: str) -> None:
        logger.info("[%3.0f s] %s", time.monotonic() - self._started_at, message)

    def _write_event_log(self, day: date) -> None:
        write_text(self.workspace.root / "logs" / f"{day}.csv", self._city.generate_visits(day).to_csv(index=False))

    def _set_clock(self, day: date, hours_after_day_end: float) -> None:
        clock = self.workspace.clock
        write_text(clock.override_path, (clock.get_day_end(day) + timedelta(hours=hours_after_day_end)).isoformat())

    def _run_daily_dag(self, stack: LocalStack, client: Client, day: date) -> None:
        """Run the DAG for `day`, log the state changes, and wait until the API serves the new releases."""
        self._set_clock(day, 0)
        self._log_message(
            f"Airflow runs {day}: ingest, validate, features, train, offline gate, release, A/B gate, promote."
        )
        previous_change_count = len(read_state(self.workspace).changes)
        run_id = stack.airflow.trigger_run(day)
        final_state = stack.processes.wait_until(
            lambda: stack.airflow.get_final_state(run_id), "the DAG", _DAG_TIMEOUT_SECONDS
        )
        if final_state != "success":
            raise DujourError(f"The run of {day} failed.", f"Its task logs are in {stack.airflow.home / 'logs'}.")
        state = read_state(self.workspace)
        for change in state.changes[previous_change_count:]:
            self._log_message(change.text)
        expected_releases = {role: arm.release for role, arm in state.arms.items()}

        def is_serving_expected_releases() -> bool:
            is_ready = is_healthy(f"{stack.api_url}/health/ready")
            return is_ready and expected_releases.items() <= client.releases().items()

        stack.processes.wait_until(is_serving_expected_releases, "the API to switch")

    def _log_list(self, title: str, response: RecommendationResponse) -> None:
        place_lines = "".join(f"\n          {place.name}, {place.region}" for place in response.places)
        self._log_message(f"{title} ({response.recipe}, release {response.release}):{place_lines}")

    def _log_champion_lists(self, client: Client) -> None:
        """Log the new places and the visited places of the first user whom the champion serves and who has both."""
        for user_id in self._city.user_ids.tolist():
            new_places = client.recommendations(user_id, _LIST_LENGTH)
            visited_places = client.recommendations(user_id, _LIST_LENGTH, only_visited=True)
            if new_places.arm == "champion" and visited_places.places:
                self._log_list(f"New places for {user_id}", new_places)
                self._log_list(f"Order again for {user_id}, with only_visited=true", visited_places)
                return

    def run(self, stack: LocalStack) -> None:
        """Start with `popular` as the champion, and simulate days until a challenger wins an A/B test on clicks.

        Raises:
            DujourError: If a run fails, or no challenger wins within EXPERIMENT_DAYS.
        """
        try:
            with Client(stack.api_url) as client:
                self._run_daily_dag(stack, client, self._first_day)
                self._log_champion_lists(client)
                for day_offset in range(1, EXPERIMENT_DAYS + 1):
                    day = self._first_day + timedelta(days=day_offset)
                    self._set_clock(day, -12)
                    request_count, click_count = self._city.simulate_traffic(client)
                    self._write_event_log(day)
                    self._log_message(
                        f"{day}: the API served {request_count:,} simulated users, who clicked {click_count:,} times."
                    )
                    self._run_daily_dag(stack, client, day)
                    champion = read_state(self.workspace).champion
                    if champion and champion.recipe.name != BASELINE:
                        self._log_champion_lists(client)
                        return
        finally:
            self.workspace.clock.override_path.unlink(missing_ok=True)
        raise DujourError("No challenger won the A/B test.", f"See `dujour -C {self.workspace.root} experiment show`.")
