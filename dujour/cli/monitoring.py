"""Commands that show the daily metrics and dismiss alerts."""

from typing import Annotated

import typer

from dujour.cli.options import JsonOption, app, get_workspace
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError

_HEADER = ("day", "scenario", "lists", "click rate", "empty", "short", "fallback", "coverage", "age", "score drift")
_DRIFTED_FEATURE_COUNT = 5


def _format_number(value: float | None, number_format: str) -> str:
    return "" if value is None else format(value, number_format)


@app.command("metrics")
def show_metrics(
    context: typer.Context,
    days: Annotated[int, typer.Option(min=1, help="The number of days, ending with the newest.")] = 7,
    as_json: JsonOption = False,
) -> None:
    """Show click rate, empty and short lists, fallbacks, coverage, release age and drift, by day and scenario."""
    from dujour.monitoring.metrics import read_daily_metrics

    metrics_by_day = dict(list(read_daily_metrics(get_workspace(context)).items())[-days:])
    rows = []
    for day, daily_metrics in metrics_by_day.items():
        for scenario, metrics in daily_metrics.scenarios.items():
            rates = (
                metrics.click_rate,
                metrics.empty_rate,
                metrics.short_rate,
                metrics.fallback_rate,
                metrics.coverage,
            )
            cells = [_format_number(rate, ".1%") for rate in rates]
            cells += [_format_number(metrics.release_age_days, ".1f"), _format_number(metrics.score_drift, ".2f")]
            rows.append((day, scenario, f"{metrics.list_count:,}", *cells))
    lines = format_table(rows, *_HEADER) if rows else ["No run has found a served list yet."]
    last_day = max(metrics_by_day, default=None)
    if last_day and metrics_by_day[last_day].feature_drift:
        drifts = sorted(metrics_by_day[last_day].feature_drift.items(), key=lambda item: -item[1])
        drift_rows = [(name, f"{drift:.2f}") for name, drift in drifts[:_DRIFTED_FEATURE_COUNT]]
        lines += ["", *format_table(drift_rows, "feature", f"drift on {last_day}")]
    result = [{"day": day, **metrics.model_dump(exclude={"input_digest"})} for day, metrics in metrics_by_day.items()]
    print_result(result, as_json, lines)


@app.command("dismiss")
def dismiss_alert(
    context: typer.Context,
    alert: Annotated[str, typer.Argument(help="The code of the alerts to dismiss, or the id of one.")],
    as_json: JsonOption = False,
) -> None:
    """Hide current alerts from `status`, the dashboard, the webhook and Prometheus, until they occur again."""
    from dujour.monitoring.alert_text import describe_alert, render_alert
    from dujour.monitoring.attention import dismiss_alerts

    alerts = dismiss_alerts(get_workspace(context), alert)
    if not alerts:
        raise UsageError(f"No current alert has the code or id {alert!r}.", "`dujour status --json` lists them.")
    lines = format_table(("dismissed", render_alert(dismissed).text) for dismissed in alerts)
    print_result(list(map(describe_alert, alerts)), as_json, lines)
