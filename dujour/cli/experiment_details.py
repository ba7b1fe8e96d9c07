"""Formats the guardrails and the breakdowns of an A/B test, for `dujour experiment show`."""

from dujour.cli.output import format_table
from dujour.core.experiment_results import EXPLORATORY_NOTE, InterimAnalysis, format_lift
from dujour.core.settings import ExperimentSettings, Metric
from dujour.deployment.experiment import Experiment


def _format_guardrails(analysis: InterimAnalysis, config: ExperimentSettings) -> list[str]:
    rows = []
    for result in analysis.guardrails:
        metric = config.get_metric(result.metric)
        rates = (metric.format_rate(arm.rate) for arm in (result.champion, result.challenger))
        rows.append((result.metric, result.status, *rates, format_lift(result)))
    return format_table(rows, "guardrail", "status", "champion", "challenger", "lift")


def _format_breakdowns(analysis: InterimAnalysis, metric: Metric) -> list[str]:
    rows = [
        (
            breakdown.dimension,
            segment.value,
            f"{segment.champion_users + segment.challenger_users:,}",
            metric.format_rate(segment.champion_rate),
            metric.format_rate(segment.challenger_rate),
            format_lift(segment) or "too few users",
        )
        for breakdown in analysis.breakdowns
        for segment in breakdown.segments
    ]
    return format_table(rows, "dimension", "segment", "users", "champion", "challenger", "lift")


def format_details(experiment: Experiment) -> list[str]:
    """Return the tables of guardrails and of breakdowns, from each challenger's newest interim analysis."""
    metric = experiment.config.get_metric()
    lines = []
    for arm, analysis in {analysis.arm: analysis for analysis in experiment.interim_analyses}.items():
        name = experiment.challengers[arm].name
        if analysis.guardrails:
            lines += ["", f"Guardrails of {name}, on day {analysis.day}"]
            lines += _format_guardrails(analysis, experiment.config)
        if analysis.breakdowns:
            lines += ["", f"The {metric.label} of {name} by segment, on day {analysis.day}", EXPLORATORY_NOTE]
            lines += _format_breakdowns(analysis, metric)
    return lines
