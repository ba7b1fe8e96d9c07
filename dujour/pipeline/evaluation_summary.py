"""Arranges the result of an offline evaluation as `dujour evaluate` and the Python API report it."""

from typing import Any, NamedTuple

from dujour.pipeline.evaluate import EvaluationReport, NextVisitReport


class EvaluationSummary(NamedTuple):
    """`metrics` has one scalar per key. `details` describes similar users, ingest and training."""

    metrics: dict[str, Any]
    details: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.metrics | self.details


def summarize_report(model: str, split: str, report: EvaluationReport | NextVisitReport) -> EvaluationSummary:
    """Return the figures of `report`, which scores the recipe named `model` on the split named `split`."""
    metrics: dict[str, Any] = {"model": model, "split": split}
    details: dict[str, Any] = {}
    if isinstance(report, EvaluationReport):
        metrics |= report.scores.summarize_metrics() | report.metrics_by_history_length
        details["similar_users"] = report.neighbor_lift.summarize_metrics()
    else:
        metrics |= report.metrics
    metrics["train_seconds"] = report.training_result.train_seconds
    details |= {"quarantined": report.quarantined_count, "training": report.training_result.details}
    return EvaluationSummary(metrics, details)
