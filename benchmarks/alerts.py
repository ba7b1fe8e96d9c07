"""Count the alerts of 30 healthy simulated days, and those of a 31st day on which the click rate falls.

The simulated city's visits and clicks go through the real ingest, features, metrics and attention function. No model is
trained: each day's release scores places by popularity and preference, with new noise and a new scale.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from dujour import __version__
from dujour.core.fallback import FallbackReason
from dujour.core.settings import LogSettings, Settings
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.features.compute import FeatureSource
from dujour.features.offline_writer import write_offline_table
from dujour.local.simulator import CitySimulator
from dujour.monitoring.alerts import Alert
from dujour.monitoring.attention import find_alerts
from dujour.monitoring.daily_update import update_daily_metrics
from dujour.monitoring.empty_lists import EmptyListCounter
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.registry.recipes import Recipe
from dujour.registry.releases import Manifest, OfflineGateResult, ReleaseRegistry
from dujour.storage.atomic_files import write_text

FIRST_DAY = date(2026, 3, 1)
HEALTHY_DAY_COUNT = 30
HISTORY_DAY_COUNT = 14  # The days of visits before the first list.
LIST_LENGTH = 10
FAULT_CLICK_FACTOR = 1.5 / 6.6

# By weekday, from Monday.
VOLUME_FACTORS = (0.8, 0.85, 0.9, 1, 1.2, 1.5, 1.3)
CLICK_FACTORS = (1.05, 1.1, 1.05, 1, 0.95, 0.8, 0.85)
# The standard deviations of each day's log factors.
VOLUME_NOISE = 0.15
CLICK_NOISE = 0.08
SCORE_SCALE_NOISE = 0.05
SCENARIO_SHARES = {"home": 0.8, "search": 0.2}
EMPTY_PROBABILITY = 0.01
SHORT_PROBABILITY = 0.05
COLD_START_PROBABILITY = 0.1


class TrafficSimulator:
    """Writes the visits, releases, lists and clicks of a city of `user_count` users to a new workspace in `root`."""

    def __init__(self, root: Path, user_count: int, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._city = CitySimulator(user_count, place_count=360, seed=seed)
        self._lists_per_user = self._rng.lognormal(-1.1, 0.9, user_count)  # The mean is 0.5, and the tail is heavy.
        write_text(root / "places.csv", self._city.build_places_table().to_csv(index=False))
        self.workspace = Workspace.create(root, Settings(logs=LogSettings(events="logs", places="places.csv")))
        for offset in range(-HISTORY_DAY_COUNT, 0):
            self._write_visits(FIRST_DAY + timedelta(days=offset))

    def _sample_volume_factor(self, day: date) -> float:
        return VOLUME_FACTORS[day.weekday()] * self._rng.lognormal(0, VOLUME_NOISE)

    def _write_visits(self, day: date) -> None:
        visits = self._city.generate_visits(day, 0.6 * self._sample_volume_factor(day))
        write_text(self.workspace.root / "logs" / f"{day}.csv", visits.to_csv(index=False))

    def _publish_release(self, day: date) -> int:
        manifest = Manifest(
            recipe=Recipe(name="simulated", model="popular"),
            day=day,
            run=str(day),
            batch=0,
            seed=0,
            version=__version__,
            created=self.workspace.clock.get_day_end(day),
            train_seconds=0,
            training={},
            offline=OfflineGateResult(reason=""),
        )
        with tempfile.TemporaryDirectory() as directory:
            return ReleaseRegistry(self.workspace).publish_release(Path(directory), manifest, lambda _: None).number

    def _build_list_rows(
        self, user_index: int, place_scores: np.ndarray, list_fields: dict[str, Any], click_factor: float
    ) -> list[dict[str, Any]]:
        """Return the journal rows of one list and of its clicks."""
        city = self._city
        rng = self._rng
        is_fallback = rng.random() < COLD_START_PROBABILITY
        is_preferred = np.isin(city.place_cuisines, city.preferred_cuisines[user_index])
        is_home = city.place_regions == city.home_region[user_index]
        scores = place_scores if is_fallback else place_scores + 0.8 * is_preferred + 0.8 * is_home
        length = rng.integers(1, LIST_LENGTH) if rng.random() < SHORT_PROBABILITY else LIST_LENGTH
        rows = np.argsort(-scores)[:length]
        place_ids = city.place_ids[rows].tolist()
        is_clicked = rng.random(length) < click_factor * city.compute_click_probabilities(user_index, place_ids)
        event_fields = {
            "user_id": str(city.user_ids[user_index]),
            "request_id": rng.bytes(16).hex(),
            "timestamp": list_fields["timestamp"],
        }
        served_fields = list_fields | event_fields | {"event": "impression", "requested_count": LIST_LENGTH}
        if is_fallback:
            served_fields["fallback_reason"] = FallbackReason.NO_KNOWN_LIKES.value
        impressions = [
            served_fields | {"place_id": place_id, "position": position, "served_score": score}
            for position, (place_id, score) in enumerate(zip(place_ids, scores[rows].tolist(), strict=True), 1)
        ]
        clicks = [
            event_fields | {"event": "click", "place_id": place_ids[index]} for index in np.flatnonzero(is_clicked)
        ]
        return impressions + clicks

    def simulate_day(self, day: date, click_factor: float = 1) -> None:
        """Write the visits of `day`, and serve its lists with a release of the day before."""
        rng = self._rng
        self._write_visits(day)
        noon = datetime(day.year, day.month, day.day, 12, tzinfo=UTC).isoformat()
        write_text(self.workspace.clock.override_path, noon)
        release = self._publish_release(day - timedelta(days=1))
        log_popularity = np.log(self._city.place_popularity)
        place_scores = rng.lognormal(0, SCORE_SCALE_NOISE) * rng.normal(log_popularity, 0.1)
        click_factor *= CLICK_FACTORS[day.weekday()] * rng.lognormal(0, CLICK_NOISE)
        list_counts = rng.poisson(self._lists_per_user * self._sample_volume_factor(day))
        user_indices = np.repeat(np.arange(len(list_counts)), list_counts)
        scenarios = rng.choice(list(SCENARIO_SHARES), len(user_indices), p=list(SCENARIO_SHARES.values()))
        empty_list_counter = EmptyListCounter(self.workspace)
        rows = []
        for user_index, scenario in zip(user_indices.tolist(), scenarios.tolist(), strict=True):
            if rng.random() < EMPTY_PROBABILITY:
                empty_list_counter.count_list(scenario)
                continue
            list_fields = {"timestamp": noon, "scenario": scenario, "arm": "champion", "release": release}
            rows += self._build_list_rows(user_index, place_scores, list_fields, click_factor)
        empty_list_counter.flush_counts()
        with closing(open_journal(self.workspace, durable=False)) as journal:
            journal.append(rows)


def _write_features(workspace: Workspace, log: EventLog, day: date) -> None:
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, [log_day for log_day in log.days if log_day <= day], workspace.settings)
        features = source.compute_features(workspace.clock.get_day_end(day))
    write_offline_table(workspace, "users", day, features.users)
    write_offline_table(workspace, "places", day, features.places)


def simulate_alerts(root: Path, user_count: int, seed: int, *, with_features: bool = True) -> list[list[Alert]]:
    """Return the alerts after each of the HEALTHY_DAY_COUNT healthy days, and then those after the faulty day."""
    simulator = TrafficSimulator(root, user_count, seed)
    days = [FIRST_DAY + timedelta(days=offset) for offset in range(HEALTHY_DAY_COUNT + 1)]
    for day in days:
        simulator.simulate_day(day, FAULT_CLICK_FACTOR if day == days[-1] else 1)
    workspace = simulator.workspace
    write_text(workspace.clock.override_path, workspace.clock.get_day_end(days[-1]).isoformat())
    ingest_sources(workspace)
    log = EventLog.open(workspace)
    alerts_by_day = []
    for day in days:
        if with_features:
            _write_features(workspace, log, day)
        update_daily_metrics(workspace, log, day)
        alerts_by_day.append(find_alerts(workspace))
    return alerts_by_day


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.alerts", description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[100, 300, 1500], help="the sizes of the cities")
    parser.add_argument("--seeds", type=int, default=2, help="the number of seeds for each size")
    options = parser.parse_args()
    print("| Users | Seed | False alarms in 30 days | Alerts on the faulty day |\n|---|---|---|---|")
    for user_count in options.users:
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as directory:
                *healthy_days, faulty_day = simulate_alerts(Path(directory), user_count, seed)
            false_alarms = Counter({alert.id: alert.code.value for day in healthy_days for alert in day}.values())
            flagged = ", ".join(f"{alert.code} ({alert.scenario})" for alert in faulty_day)
            print(f"| {user_count:,} | {seed} | {dict(false_alarms) or 0} | {flagged or 'none'} |", flush=True)


if __name__ == "__main__":
    main()
