"""Builds an event log of impressions and feedback, and the deployment state of an experiment on it."""

import itertools
import json

import numpy as np

from dujour.core.settings import AttributeSettings, ExperimentSettings
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.deployment.arm import Arm
from dujour.deployment.experiment import Experiment, Running
from dujour.deployment.state import ChampionSelection, DeploymentState
from dujour.experiments.analyzer import ExperimentAnalyzer
from dujour.experiments.metrics import attribute_responses
from dujour.registry.recipes import Recipe
from tests.support.helpers import create_workspace, get_day


class TrafficLog:
    """Collects impressions and feedback, and ingests them as journal entries."""

    def __init__(self, root, attributes=None, **log_settings):
        settings = create_workspace(root, **log_settings).settings
        self.workspace = Workspace(root, settings.replace(attributes=AttributeSettings(**attributes or {})))
        self.rows = []
        self._entry_numbers = itertools.count(1)

    def add_impressions(self, user, request_id, timestamp, items="ab", column="place_id", **fields):
        impression = {"event": "impression", "user_id": user, "request_id": request_id, "timestamp": timestamp}
        self.rows += [
            impression | {column: item, "arm": "champion", "experiment": "x", "release": 1} | fields for item in items
        ]

    def add_event(self, user, place, request_id, event, timestamp, **extra_fields):
        row = {"user_id": user, "place_id": place, "request_id": request_id, "event": event, "timestamp": timestamp}
        self.rows.append(row | extra_fields)

    def simulate_users(self, day, user_prefix, click_rate, user_count=300, **impression_fields):
        """Serve ten places to each of `user_count` users, who click on each with probability `click_rate`."""
        rng = np.random.default_rng(len(self.rows))
        for user in range(user_count):
            request_id = str(len(self.rows))
            self.add_impressions(
                f"{user_prefix}{user}", request_id, f"{get_day(day)} 12:00", "abcdefghij", **impression_fields
            )
            for place in itertools.compress("abcdefghij", rng.random(10) < click_rate):
                self.add_event(f"{user_prefix}{user}", place, request_id, "click", f"{get_day(day)} 12:01")

    def _ingest_rows(self):
        ingest_batch(self.workspace, journal=lambda cursor: [(next(self._entry_numbers), json.dumps(self.rows))])
        return EventLog.open(self.workspace)

    def get_attributed_rows(self, **experiment_config):
        log = self._ingest_rows()
        with open_duckdb(self.workspace.settings.logs.timezone) as db:
            log.register_in_duckdb(db, log.days)
            config = ExperimentSettings(**experiment_config)
            attribute_responses(db, config, config.get_metric())
            totals = db.table("attributed_totals").project("subject, day(day), arm, impression_count, responses")
            return totals.order("ALL").fetchall()

    def evaluate_day(self, state, day, failed_days=()):
        log = self._ingest_rows()
        with open_duckdb() as db:
            days = [
                log_day for log_day in log.days if log_day <= get_day(day) and log_day not in map(get_day, failed_days)
            ]
            return ExperimentAnalyzer(db, log, days).compute_online_evaluation(
                state, ExperimentSettings(), get_day(day)
            )


def build_arm(release):
    return Arm(recipe=Recipe(name="bert", model="bert"), release=release, day=get_day(0))


def build_experiment_state(kind="ab", **experiment_config):
    challengers = {"challenger": build_arm(2)}
    traffic_fractions = {"challenger": 0.5}
    experiment = Experiment(
        id="x",
        kind=kind,
        config=ExperimentSettings(**experiment_config),
        phase=Running(pre_period_end=get_day(0)),
        challengers=challengers,
        traffic_fractions=traffic_fractions,
    )
    return DeploymentState(champion=build_arm(1), experiment=experiment, champion_selection=ChampionSelection.ONLINE)
