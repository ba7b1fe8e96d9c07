"""The experiments page: each test's dates, verdicts, guardrails and breakdowns, without the test statistics."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple

from dujour.core.experiment_results import InterimAnalysis
from dujour.core.workspace import Workspace
from dujour.deployment.experiment import AwaitingApproval, Ended, Experiment, Pending, Running
from dujour.deployment.state_store import read_ended_experiments, read_state
from dujour_serving.dashboard.charts import Chart, build_chart
from dujour_serving.dashboard.pagination import compute_pagination

ENDED_EXPERIMENTS_PER_PAGE = 5
MAX_CHART_LIFT = 1.0  # An early interval is so wide that it would flatten the later ones.


class Verdict(NamedTuple):
    status: str  # a class of style.css
    label: str


_AHEAD = Verdict("running", "Ahead so far")
_VERDICTS_BY_DECISION = {
    "continue": Verdict("running", "Too early to tell"),
    "promote": Verdict("good", "Better"),
    "hold": Verdict("neutral", "No clear difference"),
    "reject": Verdict("bad", "Worse"),
    "invalid": Verdict("bad", "Invalid test"),
}


@dataclass(frozen=True)
class ChallengerSummary:
    """One challenger's results. `history` has its analyses with their verdicts, newest first."""

    name: str
    verdict: Verdict
    note: str
    user_fraction: float | None  # None once it has stopped
    analysis: InterimAnalysis | None  # the newest
    history: list[tuple[InterimAnalysis, Verdict]]
    chart: Chart | None


@dataclass(frozen=True)
class ExperimentSummary:
    """An experiment's results. While it runs, `last_day` is the planned one, or None if it has no planned end."""

    experiment: Experiment
    first_day: date | None
    last_day: date | None
    analyzed_day_count: int
    challengers: list[ChallengerSummary]


def _get_analysis_verdict(analysis: InterimAnalysis) -> Verdict:
    if analysis.is_vetoed:
        return Verdict("bad", "Vetoed by a guardrail")
    if analysis.decision == "continue" and analysis.interval and analysis.interval[0] > 0:
        return _AHEAD
    return _VERDICTS_BY_DECISION[analysis.decision]


def _remove_analysis_reasons(message: str, experiment: Experiment) -> str:
    """Return `message` without the analyses' reasons, whose figures the page shows in its own layout."""
    for analysis in experiment.interim_analyses:
        message = message.replace(analysis.reason, "")
    return " ".join(message.split())


def _decide_verdict(experiment: Experiment, role: str, analysis: InterimAnalysis | None) -> tuple[Verdict, str]:
    """Return the verdict on the challenger `role`, whose newest analysis is `analysis`, and a note that explains it."""
    stop_reason = _remove_analysis_reasons(experiment.stop_reasons.get(role) or experiment.outcome or "", experiment)
    if role == experiment.winner:
        if isinstance(experiment.phase, AwaitingApproval):
            return Verdict(
                "warning", "Won, awaits approval"
            ), f"Approve it with {experiment.format_command('approve')}."
        return Verdict("good", "Won"), stop_reason
    if stop_reason and (analysis is None or analysis.decision == "continue"):
        return Verdict("neutral", "Stopped"), stop_reason
    if analysis and _get_analysis_verdict(analysis) == _AHEAD:
        min_days = min(experiment.config.min_days, experiment.config.days)
        is_early = analysis.day < min_days
        return _AHEAD, f"A win needs {min_days} days." if is_early else "A win needs more data on the guardrails."
    if analysis:
        is_explained = analysis.lift is not None and analysis.decision != "invalid"
        return _get_analysis_verdict(analysis), stop_reason if is_explained else analysis.reason
    if isinstance(experiment.phase, Pending):
        return Verdict("neutral", "Waiting for feedback"), "The test starts with the first click that has a request_id."
    if experiment.kind == "thompson":
        note = f"Traffic shifts daily to the better arm, until {experiment.format_command('stop')}."
        return Verdict("running", "Adaptive traffic"), note
    return Verdict("running", "No result yet"), "The first result comes with the run after its first day."


def _build_lift_chart(name: str, analyses: list[InterimAnalysis]) -> Chart | None:
    """Plot the lift by day, unless there is only one. An interval that ends above MAX_CHART_LIFT reaches the top."""
    lift_by_day = {}
    intervals = []
    for analysis in analyses:
        if analysis.lift is not None and analysis.interval:
            lower_bound, upper_bound = analysis.interval
            is_bounded = upper_bound is not None and upper_bound <= MAX_CHART_LIFT
            lift_by_day[analysis.day] = analysis.lift
            intervals.append((analysis.day, lower_bound, upper_bound if is_bounded else None))
    return build_chart("Lift by day", {name: lift_by_day}, "+.0%", intervals, "day") if len(intervals) > 1 else None


def _summarize_challenger(experiment: Experiment, role: str) -> ChallengerSummary:
    name = experiment.challengers[role].name
    analyses = [analysis for analysis in experiment.interim_analyses if analysis.arm == role]
    newest_analysis = analyses[-1] if analyses else None
    verdict, note = _decide_verdict(experiment, role, newest_analysis)
    is_serving = role in experiment.active_challengers and not isinstance(experiment.phase, Ended)
    return ChallengerSummary(
        name=name,
        verdict=verdict,
        note=note,
        user_fraction=experiment.get_user_fraction(role) if is_serving else None,
        analysis=newest_analysis,
        history=[(analysis, _get_analysis_verdict(analysis)) for analysis in reversed(analyses)],
        chart=_build_lift_chart(name, analyses),
    )


def summarize_experiment(experiment: Experiment) -> ExperimentSummary:
    """Return the dates of `experiment` and the results of each challenger."""
    pre_period_end = experiment.pre_period_end
    analyzed_day_count = max((analysis.day for analysis in experiment.interim_analyses), default=0)
    last_day = experiment.last_analysis_day
    if isinstance(experiment.phase, Running):
        remaining_days = timedelta(days=max(0, experiment.config.days - analyzed_day_count))
        planned_day = (last_day or experiment.phase.pre_period_end) + remaining_days
        last_day = None if experiment.kind == "thompson" else planned_day
    return ExperimentSummary(
        experiment=experiment,
        first_day=pre_period_end + timedelta(days=1) if pre_period_end else None,
        last_day=last_day,
        analyzed_day_count=analyzed_day_count,
        challengers=[_summarize_challenger(experiment, role) for role in experiment.challengers],
    )


def build_experiments_page(workspace: Workspace, page: int) -> dict[str, Any]:
    """Return the variables of `experiments.html`: the current experiments, and the ended ones of `page`."""
    state = read_state(workspace)
    ended_experiments = list(reversed(read_ended_experiments(workspace, state).values()))
    pagination = compute_pagination(len(ended_experiments), ENDED_EXPERIMENTS_PER_PAGE, page)
    return {
        "state": state,
        "current_summaries": list(map(summarize_experiment, state.experiments)) if pagination.number == 1 else [],
        "ended_summaries": list(map(summarize_experiment, pagination.select_items(ended_experiments))),
        "pagination": pagination,
    }
