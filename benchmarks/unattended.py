"""Run the simulated city unattended for 60 days, with a shift in tastes halfway.

One process calls the daily steps, the weekly tuning and the request path. Airflow, HTTP and the training subprocess are
omitted, because their start-up would take most of the time. The simulation is saved after each day, and resumes.
"""

import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner
from dujour.core.answers import Event, RecommendationQuery, RequestSubject
from dujour.core.process import import_tensorflow
from dujour.core.response_models import IngestResponse, RecommendationResponse
from dujour.core.settings import ImprovementSettings, LogSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.factory import open_journal
from dujour.deployment.promotion_policy import create_arm
from dujour.deployment.rollout import Steady
from dujour.deployment.state_store import read_ended_experiments, read_state
from dujour.local.simulator import CitySimulator
from dujour.pipeline.challenger_tuning import propose_challenger
from dujour.pipeline.daily_run import ingest_and_open_log
from dujour.pipeline.graph import build_steps
from dujour.pipeline.launchers import local
from dujour.pipeline.run import plan_run
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.recommender import Recommender
from dujour.recommend.release_loading import load_release
from dujour.recommend.serving_context import ServingContext
from dujour.registry.releases import ReleaseRegistry, find_newest_releases
from dujour.storage.atomic_files import write_atomically, write_text

DAY_COUNT = 60
HISTORY_DAYS = 42
START_DAY = date(2026, 3, 1)  # Day 0, the last day of the history.
USER_COUNT = 2000
PLACE_COUNT = 360
VISITS_PER_USER = 0.2
ACTIVE_FRACTION = 0.15
TUNING_INTERVAL_DAYS = 7
PERIOD_DAYS = 10  # The lists of the last day of each period are scored for every user.

SETTINGS = Settings(
    logs=LogSettings(events="logs", places="places.csv"),
    training=TrainingSettings(recipes=["als", "als_narrow"], similar="als"),
    improvement=ImprovementSettings(tuning_budget=12),
)
NARROW_RECIPE = 'model = "als"\nwidth = 32\n'  # Like the defaults, the run has more than one recipe besides `popular`.


@dataclass
class Simulation:
    """The progress of the benchmark, apart from the workspace."""

    city: CitySimulator
    served_day_number: int = -1
    first_champion: str = ""
    days: list[dict[str, Any]] = field(default_factory=list)  # one record for each completed run, from day 0


class InProcessClient:
    """Has the two methods of `Client` that the simulator calls, and writes to the journal as the API does."""

    def __init__(self, workspace: Workspace, loader: ContextLoader) -> None:
        self._workspace = workspace
        self._loader = loader
        self._impressions: list[dict[str, Any]] = []

    def recommendations(self, user_id: str) -> RecommendationResponse:
        subject = RequestSubject.from_user_id(user_id)
        result = service.recommend_places(self._loader.context, subject, RecommendationQuery())
        timestamp = self._workspace.clock.now().isoformat()
        self._impressions += [row | {"timestamp": timestamp} for row in result.impressions]
        return result.response

    def send(self, events: Sequence[Event]) -> IngestResponse:
        with PostedEventValidator(self._workspace) as validator, closing(open_journal(self._workspace)) as journal:
            journal.append(self._impressions)
            journal.append(*validator.validate_events(events, self._loader.deleted_users))
        return IngestResponse(accepted=len(events))


def _set_clock(workspace: Workspace, day: date, hours_after_day_end: float) -> None:
    clock = workspace.clock
    write_text(clock.override_path, (clock.get_day_end(day) + timedelta(hours=hours_after_day_end)).isoformat())


def _write_visits(workspace: Workspace, city: CitySimulator, day: date) -> None:
    write_text(workspace.root / "logs" / f"{day}.csv", city.generate_visits(day, VISITS_PER_USER).to_csv(index=False))


def _serve_only(workspace: Workspace, context: ServingContext, recipe_name: str | None) -> ServingContext:
    """Return a context in which every user gets the newest release of `recipe_name`, or else the champion's."""
    context = replace(context, state=context.state.replace(experiment=None, rollout=Steady()))
    if recipe_name is None:
        return context
    manifest = find_newest_releases(ReleaseRegistry(workspace).list_manifests())[recipe_name]
    model = load_release(workspace, manifest.number, with_user_index=False).model
    deployed_model = DeployedModel(create_arm(manifest), Recommender(context.catalog, model), None)
    return replace(context, roles=context.roles | {"champion": deployed_model})


def _compute_click_rates(city: CitySimulator, context: ServingContext) -> np.ndarray:
    """Return the mean true click probability of each user's list. The lists are not logged."""
    click_rates = []
    for user_index, user_id in enumerate(city.user_ids.tolist()):
        subject = RequestSubject.from_user_id(user_id)
        places = service.recommend_places(context, subject, RecommendationQuery()).response.places
        click_rates.append(city.compute_click_probabilities(user_index, [place.place_id for place in places]).mean())
    return np.array(click_rates)


def _compare_with_first_champion(workspace: Workspace, simulation: Simulation, context: ServingContext) -> dict:
    """Score the champion, the served mix of arms and the first champion's newest release on the same users."""
    champion_rates = _compute_click_rates(simulation.city, _serve_only(workspace, context, None))
    first_rates = _compute_click_rates(simulation.city, _serve_only(workspace, context, simulation.first_champion))
    differences = champion_rates - first_rates
    return {
        "champion_rate": float(champion_rates.mean()),
        "served_rate": float(_compute_click_rates(simulation.city, context).mean()),
        "first_champion_rate": float(first_rates.mean()),
        "standard_error": float(differences.std(ddof=1) / np.sqrt(len(differences))),
    }


@contextmanager
def _measure_seconds(seconds: dict[str, float], name: str) -> Iterator[None]:
    start_seconds = time.process_time()
    yield
    seconds[name] += time.process_time() - start_seconds


def _run_day(workspace: Workspace, loader: ContextLoader, simulation: Simulation, day_number: int) -> dict[str, Any]:
    """Run the steps of the day, after the tuning if it is due, and return the day's record."""
    day = START_DAY + timedelta(days=day_number)
    seconds: dict[str, float] = defaultdict(float)
    _set_clock(workspace, day, 2)
    change_count = len(read_state(workspace).changes)
    if day_number % TUNING_INTERVAL_DAYS == 0 and day_number:
        with _measure_seconds(seconds, "tuning"):
            propose_challenger(workspace)
    with _measure_seconds(seconds, "ingest"):
        run = plan_run(workspace, ingest_and_open_log(workspace), day)
    for step in build_steps(workspace):
        with _measure_seconds(seconds, step.name):
            step(workspace, run)
    with _measure_seconds(seconds, "load"):
        loader.refresh_context()
    state = read_state(workspace)
    simulation.first_champion = simulation.first_champion or state.champion.name
    record = {
        "day": day_number,
        "champion": state.champion.name,
        "challenger": state.experiment.challenger_names if state.experiment else None,
        "recipe_count": len(run.recipes),
        "changes": [change.text for change in state.changes[change_count:]],
    }
    if day_number % PERIOD_DAYS == 0 and day_number:
        with _measure_seconds(seconds, "comparison"):
            record |= _compare_with_first_champion(workspace, simulation, loader.context)
    return record | {"seconds": {name: round(value, 1) for name, value in seconds.items()}}


def _open_simulation(directory: Path) -> tuple[Workspace, Simulation]:
    """Return the saved simulation in `directory`, or a new one with HISTORY_DAYS days of visits."""
    if (directory / "simulation.pickle").exists():
        return Workspace.open(directory), pickle.loads((directory / "simulation.pickle").read_bytes())
    workspace = Workspace.create(directory, SETTINGS)
    write_text(workspace.paths.recipes / "als_narrow.toml", NARROW_RECIPE)
    city = CitySimulator(USER_COUNT, PLACE_COUNT)
    write_text(directory / "places.csv", city.build_places_table().to_csv(index=False))
    for days_ago in reversed(range(HISTORY_DAYS)):
        _write_visits(workspace, city, START_DAY - timedelta(days=days_ago))
    return workspace, Simulation(city, served_day_number=0)


def _save_simulation(workspace: Workspace, simulation: Simulation) -> None:
    with write_atomically(workspace.root / "simulation.pickle") as staging_path:
        staging_path.write_bytes(pickle.dumps(simulation))


def run_simulation(directory: Path, day_count: int = DAY_COUNT) -> tuple[Workspace, Simulation]:
    """Simulate the days up to `day_count` that are not saved in `directory`, and print each day's record."""
    import_tensorflow()
    from dujour_trainers.job import run_job

    workspace, simulation = _open_simulation(directory)
    loader = ContextLoader(workspace)
    loader.refresh_context()
    with mock.patch.object(local, "_run_subprocess", lambda job, _: run_job(job)):
        for day_number in range(len(simulation.days), day_count + 1):
            start_seconds = time.process_time()
            if day_number > simulation.served_day_number:
                day = START_DAY + timedelta(days=day_number)
                if day_number == DAY_COUNT // 2 + 1:
                    simulation.city.shift_preferences()
                _set_clock(workspace, day, -12)
                simulation.city.simulate_traffic(InProcessClient(workspace, loader), ACTIVE_FRACTION)
                _write_visits(workspace, simulation.city, day)
                simulation.served_day_number = day_number
            _save_simulation(workspace, simulation)
            record = _run_day(workspace, loader, simulation, day_number)
            simulation.days.append(record | {"cpu_seconds": round(time.process_time() - start_seconds, 1)})
            _save_simulation(workspace, simulation)
            print(simulation.days[-1], file=sys.stderr, flush=True)
    return workspace, simulation


def build_unattended_table(runner: BenchmarkRunner) -> Rows:
    workspace, simulation = run_simulation(runner.results_directory / "unattended")
    experiments = read_ended_experiments(workspace, read_state(workspace)).values()
    header = ["Days", "Days with a challenger", "Tests ended", "Champion at the end", "Its click rate", "All arms"]
    rows = [[*header, "First champion", "Champion minus first"]]
    for last_number in range(PERIOD_DAYS, DAY_COUNT + 1, PERIOD_DAYS):
        first_number = last_number - PERIOD_DAYS + 1
        period_days = {START_DAY + timedelta(days=number) for number in range(first_number, last_number + 1)}
        preceding_runs = simulation.days[first_number - 1 : last_number]  # A run decides what serves on the next day.
        record = simulation.days[last_number]
        difference = record["champion_rate"] - record["first_champion_rate"]
        rows.append(
            [
                f"{first_number} to {last_number}",
                str(sum(run["challenger"] is not None for run in preceding_runs)),
                str(sum(experiment.last_analysis_day in period_days for experiment in experiments)),
                f"`{record['champion']}`",
                *(f"{record[name]:.2%}" for name in ("champion_rate", "served_rate", "first_champion_rate")),
                f"{difference * 100:+.2f} ± {1.96 * record['standard_error'] * 100:.2f} points",
            ]
        )
    return rows
