"""`dujour experiment`: plans, starts, shows and ends an A/B test."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dujour.cli.deployment import show_status
from dujour.cli.options import JsonOption, VariantScenarioOption, app, get_workspace
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError

if TYPE_CHECKING:
    from dujour.core.settings import Settings
    from dujour.deployment.experiment import Experiment
    from dujour.deployment.state import DeploymentState

experiment_app = typer.Typer(no_args_is_help=True, help="Manage A/B tests.")
app.add_typer(experiment_app, name="experiment")

DaysOption = Annotated[
    int | None, typer.Option("--days", min=1, help="The planned duration. Default: `experiment.days`, or 14.")
]
TrafficFractionOption = Annotated[
    float | None, typer.Option("--share", help="A challenger's traffic fraction against the champion. Default: 0.5.")
]

DEFAULT_LIFTS = (0.02, 0.05, 0.1, 0.25)
DEFAULT_INTERLEAVING_DAYS = 3


def load_settings(
    context: typer.Context, log_overrides: dict[str, Any] | None = None, **experiment_overrides: Any
) -> "Settings":
    """Return the workspace's settings, or the defaults outside a workspace, with the overrides that are set."""
    from dujour.core.paths import WorkspacePaths
    from dujour.core.settings import Settings, parse_settings

    settings = get_workspace(context).settings if WorkspacePaths(context.obj).settings.exists() else Settings()
    values = settings.model_dump()
    values["experiment"] |= {name: value for name, value in experiment_overrides.items() if value is not None}
    values["logs"] |= {name: value for name, value in (log_overrides or {}).items() if value}
    return parse_settings(values, "the options")


@experiment_app.command("plan")
def plan_experiment(
    context: typer.Context,
    lifts: Annotated[
        list[float] | None, typer.Option("--lift", min=0, help="A relative lift to detect, such as 0.05. Repeatable.")
    ] = None,
    days: DaysOption = None,
    simulated_user_count: Annotated[
        int | None, typer.Option("--users", min=1, help="Simulate this many users instead of reading the log.")
    ] = None,
    click_rate: Annotated[
        float, typer.Option("--rate", min=0.0001, max=0.9, help="With --users: the click rate.")
    ] = 0.05,
    daily_impressions: Annotated[
        float, typer.Option("--impressions", min=0.01, max=10_000, help="With --users: impressions per user and day.")
    ] = 10,
    as_json: JsonOption = False,
) -> None:
    """Estimate the duration of an A/B test at your traffic volume."""
    from dujour.experiments.power_analysis import POWER, TrafficModel

    config = load_settings(context, days=days).experiment
    if simulated_user_count:
        traffic = TrafficModel.from_simulation(simulated_user_count, click_rate, daily_impressions)
    else:
        traffic = TrafficModel.from_event_log(get_workspace(context), config)
    durations = [(lift, traffic.compute_required_days(lift, config)) for lift in lifts or DEFAULT_LIFTS]
    min_detectable_lift = traffic.compute_min_detectable_lift(config.days, config)
    user_count = traffic.cumulative_user_counts[-1]
    observed_days = len(traffic.cumulative_user_counts)
    report = {
        "users": user_count,
        "rate": traffic.rate,
        "power": POWER,
        "simulated": bool(simulated_user_count),
        "days": config.days,
        "smallest_lift": min_detectable_lift,
        "lifts": [{"lift": lift, "days": required_days} for lift, required_days in durations],
    }
    rows = [(f"{lift:+.1%}", required_days or "over a year") for lift, required_days in durations]
    conclusion = f"detects {min_detectable_lift:+.1%} or more." if min_detectable_lift else "has too few users."
    lines = [
        f"From {user_count:,} {'simulated ' if simulated_user_count else ''}users over {observed_days} days, "
        f"at {POWER:.0%} power:",
        *format_table(rows, "lift", "required days"),
        f"An experiment of {config.days} days {conclusion}",
    ]
    print_result(report, as_json, lines)


@experiment_app.command("start")
def start_experiment(
    context: typer.Context,
    recipes: Annotated[
        list[str], typer.Argument(help="The challengers' recipe names, or with --scenario, variant names.")
    ],
    scenario: VariantScenarioOption = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The metric that decides. Default: `experiment.metric`.")
    ] = None,
    days: DaysOption = None,
    traffic_fraction: TrafficFractionOption = None,
    interleave: Annotated[
        bool, typer.Option("--interleave", help="Run an interleaving pre-test first. Default: 3 days.")
    ] = False,
    thompson: Annotated[
        bool, typer.Option("--thompson", help="Allocate users by Thompson sampling, with no significance test.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Test the newest releases of RECIPES against the champion, even if they are denylisted.

    With --scenario, test variants against the one that the scenario serves.
    """
    from dujour.operations import manual_actions

    if scenario and interleave:
        raise UsageError(
            "Variants cannot be interleaved, because a mixed list would follow the rules of neither.",
            "Omit --interleave.",
        )
    workspace = get_workspace(context)
    interleaving_days = None
    if interleave:
        interleaving_days = days or workspace.settings.experiment.screen_days or DEFAULT_INTERLEAVING_DAYS
    settings = load_settings(
        context,
        metric=metric,
        guardrails=[name for name in workspace.settings.experiment.guardrails if name != metric],
        days=days,
        share=traffic_fraction,
        thompson=thompson or None,
        screen_days=interleaving_days,
    )
    if scenario is None:
        manual_actions.start_experiment(workspace, recipes, settings.experiment, interleave=interleave)
    else:
        manual_actions.start_variant_experiment(workspace, scenario, recipes, settings.experiment)
    show_status(context, as_json)


@experiment_app.command("stop")
def stop_experiment(
    context: typer.Context, scenario: VariantScenarioOption = None, as_json: JsonOption = False
) -> None:
    """End the A/B test. The champion is kept, and the tested recipes are denylisted."""
    from dujour.operations import manual_actions

    manual_actions.stop_experiment(get_workspace(context), scenario)
    show_status(context, as_json)


@experiment_app.command("approve")
def approve_winner(context: typer.Context, scenario: VariantScenarioOption = None, as_json: JsonOption = False) -> None:
    """Promote the winner that awaits approval."""
    from dujour.operations import manual_actions

    manual_actions.approve_winner(get_workspace(context), scenario)
    show_status(context, as_json)


def _select_experiment(
    state: "DeploymentState",
    ended_experiments: dict[str, "Experiment"],
    experiment_id: str | None,
    scenario: str | None,
) -> "Experiment | None":
    """Return the experiment `experiment_id`, or else the current or last one of `scenario` or of the recipes."""
    if not experiment_id:
        deployment = state.get_scenario(scenario) if scenario else state
        return deployment.experiment or deployment.ended_experiment
    experiments = {experiment.id: experiment for experiment in state.experiments} | ended_experiments
    if experiment_id not in experiments:
        raise UsageError(
            f"There is no experiment with the id {experiment_id!r}.", "`dujour experiment show` lists them."
        )
    return experiments[experiment_id]


@experiment_app.command("show")
def show_experiment(
    context: typer.Context,
    experiment_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Default: the running test, or the last.")
    ] = None,
    scenario: VariantScenarioOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an A/B test with its daily interim analyses, the ended tests, and every recorded change."""
    from dujour.cli.experiment_details import format_details
    from dujour.core.experiment_results import format_lift
    from dujour.deployment.flat_format import flatten_experiment
    from dujour.deployment.state_store import read_ended_experiments, read_state
    from dujour.deployment.variant_transitions import find_variants
    from dujour.operations.status import describe_holdout

    workspace = get_workspace(context)
    state = read_state(workspace)
    ended_experiments = read_ended_experiments(workspace, state)
    experiment = _select_experiment(state, ended_experiments, experiment_id, scenario)
    if scenario and scenario not in state.scenarios:
        find_variants(workspace.settings, scenario)  # This raises for an unknown scenario.
    changes = [change for change in state.changes if scenario in (None, change.scenario)]
    running_ids = [
        running.id for running in state.experiments if running.pre_period_end and scenario in (None, running.scenario)
    ]
    ended_ids = [ended.id for ended in ended_experiments.values() if scenario in (None, ended.scenario)]
    lines = format_table((f"{change.at:%Y-%m-%d %H:%M}", change.text) for change in changes)
    if experiment and experiment.pre_period_end:
        rows = [
            (analysis.day, experiment.challengers[analysis.arm].name, analysis.decision, format_lift(analysis))
            for analysis in experiment.interim_analyses
        ]
        lines += ["", f"Experiment {experiment.id}, against {experiment.incumbent}"]
        lines += format_table(rows, "day", "arm", "decision", "lift")
        if experiment.outcome:
            lines.append(experiment.outcome)
        else:
            lines += [
                analysis.reason for analysis in experiment.interim_analyses[-len(experiment.active_challengers) :]
            ]
        lines += format_details(experiment)
    lines.append("")
    if running_ids:
        lines.append(f"Running: {', '.join(running_ids)}")
    if ended_ids:
        lines.append(f"Ended: {', '.join(ended_ids)}")
    if experiment and experiment.scenario and experiment.winner and not experiment.outcome:
        lines.append(experiment.approval_text)
    if scenario is None:
        if state.holdout:
            lines.append(state.holdout.summary)
        lines.append(state.promotion_rule_text)
    report = {
        "experiment": flatten_experiment(experiment.model_dump()) if experiment else None,
        "look": experiment.interim_analyses[-1] if experiment and experiment.interim_analyses else None,
        "running": running_ids,
        "ended": ended_ids,
        "holdout": describe_holdout(state),
        "changes": changes,
    }
    print_result(report, as_json, lines)
