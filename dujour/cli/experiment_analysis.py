"""`dujour experiment analyze`: replays the A/B gate on the log of a test that was run elsewhere."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dujour.cli.experiment import DaysOption, TrafficFractionOption, experiment_app, load_settings
from dujour.cli.options import JsonOption
from dujour.cli.output import format_table, print_result

if TYPE_CHECKING:
    from dujour.core.settings import ExperimentSettings


def _select_metrics(
    config: "ExperimentSettings", metric: str | None, guardrails: list[str], unit: str
) -> dict[str, Any]:
    """Return the overrides of `config` that the options `--metric`, `--guardrail` and `--per` give.

    A name that `config` does not define is a column of the file, averaged per `unit`.
    """
    from dujour.core.settings.metrics import BUILTIN_METRICS
    from dujour.data.readers.column_mapping import normalize_header

    guardrails = list(map(normalize_header, guardrails)) or config.guardrails
    # Without guardrails, the responses of any built-in metric are in the column `clicks`.
    default_metric = config.metric if guardrails or config.metric in config.metrics else "clicks"
    metric = normalize_header(metric or default_metric)
    guardrails = [name for name in guardrails if name != metric]
    definitions = {
        name: config.metrics.get(name) or {"event": "conversion", "per": unit}
        for name in (metric, *guardrails)
        if name not in BUILTIN_METRICS
    }
    return {"metric": metric, "guardrails": guardrails, "metrics": definitions, "thompson": False}


@experiment_app.command("analyze")
def analyze_external_log(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(help="Columns: day,user_id,arm,impressions, one for each metric, and optionally experiment."),
    ],
    days: DaysOption = None,
    traffic_fraction: TrafficFractionOption = None,
    metric: Annotated[
        str | None, typer.Option(help="The metric, or column, that decides. Default: `experiment.metric`, or clicks.")
    ] = None,
    guardrails: Annotated[
        list[str] | None,
        typer.Option(
            "--guardrail",
            help="A metric, or column, that can veto a win, in place of `experiment.guardrails`. Repeatable.",
        ),
    ] = None,
    unit: Annotated[
        str, typer.Option("--per", metavar="user|impression", help="The unit of a column that is not a defined metric.")
    ] = "user",
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of a text file. Default: `logs.encoding`, or UTF-8.")
    ] = None,
    date_order: Annotated[
        str | None, typer.Option(metavar="day|month|year", help="The first field of a date such as 01/02/26.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Replay the A/B gate, day by day, on the log of a test from any platform."""
    from dujour.core.experiment_results import format_lift
    from dujour.experiments.external_logs import read_experiments
    from dujour.experiments.replay import replay_experiment

    log_overrides = {"encoding": encoding, "date_order": date_order}
    metric_overrides = _select_metrics(load_settings(context).experiment, metric, guardrails or [], unit)
    settings = load_settings(context, log_overrides, days=days, share=traffic_fraction, **metric_overrides)
    results = []
    rows = []
    for name, observations in read_experiments(file, settings.logs, settings.experiment):
        for analysis in replay_experiment(observations, settings.experiment):
            has_ended = analysis.decision != "continue"
            decision = analysis.decision if has_ended else "hold"
            reason = analysis.reason if has_ended else f"{analysis.reason} The log ends before a decision."
            outcome = {"decision": decision, "reason": reason, "ended": has_ended}
            results.append(
                {"experiment": name, "metric": settings.experiment.metric, **analysis.model_dump(), **outcome}
            )
            rows.append((name, analysis.arm, decision, format_lift(analysis), reason))
    print_result(results, as_json, format_table(rows, "experiment", "arm", "decision", "lift", "reason"))
