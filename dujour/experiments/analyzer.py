"""Evaluates the running experiments and the champion's latest refresh from the impressions and feedback in the log."""

from collections.abc import Sequence, Set
from datetime import date

import duckdb
import numpy as np

from dujour.core.experiment_results import ArmStatistics, InterimAnalysis, OnlineEvaluation
from dujour.core.settings import ExperimentSettings, Metric
from dujour.data.event_log import EventLog
from dujour.deployment.assignment import CHAMPION, STANDBY, build_interleaving_id
from dujour.deployment.experiment import Experiment, Running
from dujour.deployment.rollout import Canary, Holdback
from dujour.deployment.state import DeploymentState
from dujour.experiments import thompson_sampling
from dujour.experiments.breakdowns import compute_breakdowns
from dujour.experiments.estimators import (
    MetricTotals,
    compute_arm_statistics,
    compute_cuped_covariate,
    compute_paired_statistics,
    estimate_arms,
    prepare_daily_rows,
    prepare_totals,
)
from dujour.experiments.guardrails import apply_guardrails
from dujour.experiments.metrics import (
    ALL_LISTS,
    ListScope,
    attribute_responses,
    declare_value_column,
    query_observations,
    query_pooled_observations,
)
from dujour.experiments.observations import Observations
from dujour.experiments.segment_queries import query_segmentations
from dujour.experiments.sequential_test import compute_z_score, run_interim_analysis

RECENT_FEEDBACK_DAYS = 28
PRE_PERIOD_DAYS = 14

# A refresh has collapsed if its click rate falls by this fraction and this many standard errors.
COLLAPSE_RELATIVE_LOSS = 0.3
COLLAPSE_Z = 3
COLLAPSE_MIN_USER_COUNT = 30  # in each group

_EXPERIMENT_ROWS_QUERY = "FROM attributed_totals WHERE experiment = ?"


def _get_scope(experiment: Experiment) -> ListScope:
    return ListScope(experiment.id, tests_variants=experiment.scenario is not None)


def _get_analyzed_config(experiment: Experiment) -> ExperimentSettings:
    """Return the settings of `experiment`. With interleaving a user is in both arms, so no metric can be per user."""
    config = experiment.config
    if experiment.kind != "interleaving":
        return config
    return config.replace(metrics={name: metric.replace(per="impression") for name, metric in config.metrics.items()})


class ExperimentAnalyzer:
    """Computes online statistics from an event log. It reads only `days`, the days that passed validation."""

    def __init__(self, db: duckdb.DuckDBPyConnection, log: EventLog, days: Sequence[date]) -> None:
        self._db = db
        self._log = log
        self._days = days

    def _attribute_responses(
        self,
        days: Sequence[date],
        experiment_config: ExperimentSettings,
        metric_name: str | None = None,
        scope: ListScope = ALL_LISTS,
        table_name: str = "attributed_totals",
    ) -> None:
        metric = experiment_config.get_metric(metric_name)
        declare_value_column(self._log, metric).register_in_duckdb(self._db, days)
        attribute_responses(self._db, experiment_config, metric, scope, table_name)

    def _query_experiment(self, arms: Sequence[str], experiment_id: str) -> Observations:
        return query_observations(self._db, arms, _EXPERIMENT_ROWS_QUERY, experiment_id)

    def read_recent_observations(self, experiment_config: ExperimentSettings) -> Observations:
        """Return the observations of every arm in the last RECENT_FEEDBACK_DAYS days of the log."""
        self._attribute_responses(self._days[-RECENT_FEEDBACK_DAYS:], experiment_config)
        arm_rows = self._db.sql("SELECT DISTINCT arm FROM attributed_totals ORDER BY arm").fetchall()
        return query_observations(self._db, [arm for (arm,) in arm_rows] or [CHAMPION])

    def _detect_collapse(self, state: DeploymentState) -> str | None:
        """Return the reason if the click rate of the champion's latest refresh has collapsed, or else None.

        The control is the holdback group, which kept the previous release over the same days, so an outage affects
        both groups equally.
        """
        current_arm = state.champion
        if current_arm is None or not isinstance(state.rollout, Holdback | Canary):
            return None
        previous_arm = state.rollout.previous
        self._attribute_responses([day for day in self._days if day > current_arm.day], ExperimentSettings())
        rows_query = """FROM attributed_totals WHERE release = CASE WHEN arm = ? THEN ? ELSE ? END
            AND NOT contains(coalesce(experiment, ''), '/')"""
        observations = query_observations(
            self._db, [STANDBY, CHAMPION], rows_query, STANDBY, previous_arm.release, current_arm.release
        )
        holdback, refreshed = compute_arm_statistics(observations.sum_by_user())
        if min(holdback.users, refreshed.users) < COLLAPSE_MIN_USER_COUNT:
            return None
        z = compute_z_score(holdback, refreshed)
        if z is None or z > -COLLAPSE_Z or refreshed.rate > (1 - COLLAPSE_RELATIVE_LOSS) * holdback.rate:
            return None
        return (
            f"Its click rate was {refreshed.rate:.2%} over {refreshed.users:,} users, against {holdback.rate:.2%} "
            f"over the {holdback.users:,} who kept release {previous_arm.release} (a significant "
            f"loss of {COLLAPSE_RELATIVE_LOSS:.0%} or more is a collapse)."
        )

    def _query_days_without_responses(self, table_name: str, min_user_count: int) -> set[date]:
        query = (
            f"SELECT day FROM {table_name} GROUP BY day HAVING sum(abs(responses)) = 0 AND count(DISTINCT subject) >= ?"
        )
        return {day for (day,) in self._db.execute(query, [min_user_count]).fetchall()}

    def _find_outage_days(self, days: Sequence[date], experiment_config: ExperimentSettings) -> set[date]:
        """Return the days in `attributed_totals` with at least `min_users` users, and whose feedback was not logged.

        Such a day has no response. A custom metric may be rare, so for one the day must also have no click.
        """
        outage_days = self._query_days_without_responses("attributed_totals", experiment_config.min_users)
        if outage_days and experiment_config.get_metric().definition:
            self._attribute_responses(days, experiment_config, "clicks", table_name="click_totals")
            outage_days &= self._query_days_without_responses("click_totals", experiment_config.min_users)
        return outage_days

    def _delete_days(self, days: Set[date]) -> None:
        self._db.execute("DELETE FROM attributed_totals WHERE list_contains(?::DATE[], day)", [sorted(days)])

    def _read_totals(
        self, experiment: Experiment, metric: Metric, earlier_days: Sequence[date]
    ) -> tuple[MetricTotals, np.ndarray]:
        """Return the totals of the arms in `attributed_totals`, and each user's CUPED covariate for `metric`."""
        totals = self._query_experiment([CHAMPION, *experiment.active_challengers], experiment.id).sum_by_user()
        user_count = totals.impressions.shape[1]
        pre_period_days = earlier_days[-PRE_PERIOD_DAYS:]
        self._attribute_responses(pre_period_days, experiment.config, metric.name, table_name="pre_period")
        pre_period = query_pooled_observations(self._db, "pre_period").sum_by_user(user_count)
        return prepare_totals(totals, metric), compute_cuped_covariate(pre_period, metric)[:user_count]

    def _analyze_interleaving(self, experiment: Experiment, day: int) -> list[InterimAnalysis]:
        """Compare the teams in `attributed_totals`. A pre-test promotes nothing, so it has no guardrails."""
        config = _get_analyzed_config(experiment)
        analyses = []
        for arm in experiment.active_challengers:
            observations = self._query_experiment([CHAMPION, arm], build_interleaving_id(experiment.id, arm))
            champion, challenger = compute_paired_statistics(observations.sum_by_user(), config.get_metric())
            analyses.append(run_interim_analysis(champion, challenger, day, config, arm, len(experiment.challengers)))
        return analyses

    def _analyze_ab_test(
        self, experiment: Experiment, day: int, pre_period_end: date, outage_days: Set[date]
    ) -> list[InterimAnalysis]:
        """Compare the arms in `attributed_totals`, with their breakdowns and their guardrails."""
        config = experiment.config
        scope = _get_scope(experiment)
        earlier_days = [log_day for log_day in self._days if log_day <= pre_period_end]
        experiment_days = [log_day for log_day in self._days if log_day > pre_period_end]
        totals, covariate = self._read_totals(experiment, config.get_metric(), earlier_days)
        statistics = estimate_arms(totals, covariate)

        self._log.register_in_duckdb(self._db, experiment_days)
        segmentations = query_segmentations(self._db, self._log, scope, earlier_days, config.breakdowns, len(covariate))
        breakdowns = compute_breakdowns(totals, covariate, segmentations, experiment.active_challengers, config.alpha)

        guardrail_statistics: dict[str, list[ArmStatistics]] = {}
        for name in config.guardrails:
            self._attribute_responses(experiment_days, config, name, scope)
            self._delete_days(outage_days)
            guardrail_statistics[name] = estimate_arms(
                *self._read_totals(experiment, config.get_metric(name), earlier_days)
            )

        analyses = []
        for row, arm in enumerate(experiment.active_challengers, 1):
            analysis = run_interim_analysis(
                statistics[0], statistics[row], day, config, arm, len(experiment.challengers)
            )
            pairs = {name: (arms[0], arms[row]) for name, arms in guardrail_statistics.items()}
            analyses.append(apply_guardrails(analysis, pairs, config).replace(breakdowns=breakdowns[arm]))
        return analyses

    def _run_interim_analyses(self, experiment: Experiment, pre_period_end: date, today: date) -> list[InterimAnalysis]:
        """Analyze each active challenger. A day that failed validation or has no feedback does not count."""
        experiment_config = _get_analyzed_config(experiment)
        experiment_days = [day for day in self._days if day > pre_period_end]
        self._attribute_responses(experiment_days, experiment_config, scope=_get_scope(experiment))
        outage_days = self._find_outage_days(experiment_days, experiment_config)
        self._delete_days(outage_days)
        elapsed_day_count = (today - pre_period_end).days
        failed_day_count = sum(pre_period_end < day <= today for day in self._log.days.keys() - experiment_days)
        valid_day_count = max(1, elapsed_day_count - failed_day_count - len(outage_days))
        if experiment.kind == "interleaving":
            analyses = self._analyze_interleaving(experiment, valid_day_count)
        else:
            analyses = self._analyze_ab_test(experiment, valid_day_count, pre_period_end, outage_days)

        lost_day_count = elapsed_day_count - valid_day_count
        if lost_day_count < experiment_config.days:
            return analyses
        reason = f"{lost_day_count} of its {elapsed_day_count} days failed validation or had no feedback."
        return [
            analysis.replace(decision="invalid", reason=reason) if analysis.decision == "continue" else analysis
            for analysis in analyses
        ]

    def _compute_traffic_fractions(self, experiment: Experiment, pre_period_end: date) -> dict[str, float] | None:
        """Return each challenger's Thompson allocation, or None if there is too little data.

        It uses only the last `experiment.config.days` days, so that the allocation adapts to a change in the rates.
        """
        window_days = [day for day in self._days if day > pre_period_end][-experiment.config.days :]
        self._attribute_responses(window_days, experiment.config, scope=_get_scope(experiment))
        observations = self._query_experiment([CHAMPION, *experiment.active_challengers], experiment.id)
        daily_rows = prepare_daily_rows(observations, experiment.config.get_metric())
        arm_statistics = compute_arm_statistics(daily_rows.normalize_daily_rates().sum_by_user())
        fractions = thompson_sampling.allocate_traffic(arm_statistics, experiment.config)
        return dict(zip(experiment.active_challengers, fractions[1:], strict=True)) if fractions else None

    def evaluate_experiment(self, experiment: Experiment | None, today: date) -> OnlineEvaluation:
        """Return the results of `experiment` at the end of `today`. They are empty if no analysis is due."""
        if not experiment or not isinstance(experiment.phase, Running) or not experiment.is_analysis_due(today):
            return OnlineEvaluation()
        if experiment.kind == "thompson":
            traffic_fractions = self._compute_traffic_fractions(experiment, experiment.phase.pre_period_end)
            return OnlineEvaluation(experiment=experiment.id, traffic_fractions=traffic_fractions)
        analyses = self._run_interim_analyses(experiment, experiment.phase.pre_period_end, today)
        return OnlineEvaluation(experiment=experiment.id, interim_analyses=analyses)

    def compute_online_evaluation(
        self, state: DeploymentState, experiment_config: ExperimentSettings, today: date
    ) -> OnlineEvaluation:
        """Return the online results at the end of `today`, with those of each experiment whose analysis is due."""
        return self.evaluate_experiment(state.experiment, today).replace(
            has_feedback=state.has_feedback or bool(self.read_recent_observations(experiment_config).responses.any()),
            release=state.champion.release if state.champion else None,
            collapse=self._detect_collapse(state),
            scenarios={
                experiment.scenario: self.evaluate_experiment(experiment, today)
                for experiment in state.experiments
                if experiment.scenario
            },
        )
