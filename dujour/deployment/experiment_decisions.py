"""Applies the decisions of an experiment's interim analyses, as pure state transitions."""

from collections.abc import Sequence
from datetime import date

from dujour.core.experiment_results import InterimAnalysis, OnlineEvaluation, append_analyses
from dujour.deployment.arm import Arm
from dujour.deployment.denylist import record_result
from dujour.deployment.experiment import (
    AwaitingApproval,
    Experiment,
    Running,
)
from dujour.deployment.experiment_lifecycle import end_experiment, promote_winner, start_experiment, stop_challenger
from dujour.deployment.last_result import NonWinOutcome
from dujour.deployment.state import DeploymentState
from dujour.deployment.transition_context import TransitionContext

# By kind of experiment: the decisions that stop a challenger, each with its outcome and the phrase that reports it.
_STOPPING_DECISIONS: dict[str, dict[str, tuple[NonWinOutcome, str]]] = {
    "ab": {"reject": ("loss", "lost its A/B test"), "hold": ("tie", "did not win its A/B test")},
    "interleaving": {"reject": ("loss", "lost in interleaved lists")},
}


def _finish_interleaving(
    state: DeploymentState, experiment: Experiment, analyses: Sequence[InterimAnalysis], context: TransitionContext
) -> DeploymentState:
    """End an interleaving pre-test, which never promotes, and start an A/B test of its top challengers by z-score."""
    experiment_config = context.settings.experiment
    top_analyses = sorted(analyses, key=lambda analysis: -(analysis.z or 0))[: experiment_config.challengers]
    arms = [experiment.challengers[analysis.arm] for analysis in top_analyses]
    message = f"{arms[0].name} leads the interleaving pre-test. {top_analyses[0].reason}"
    state = end_experiment(state, context.now, message)
    return start_experiment(state, arms, context) if experiment_config.role == experiment.role else state


def _apply_decisions(
    state: DeploymentState, experiment: Experiment, analyses: Sequence[InterimAnalysis], context: TransitionContext
) -> DeploymentState:
    """End an invalid experiment. Otherwise stop the challengers that lost or tied, and select any winner."""
    scenario = experiment.scenario
    invalid_analyses = [analysis for analysis in analyses if analysis.decision == "invalid"]
    if invalid_analyses:
        message = f"The experiment with {experiment.challenger_names} is invalid. {invalid_analyses[0].reason}"
        return end_experiment(state, context.now, message, "stopped", scenario=scenario)

    stopping_decisions = _STOPPING_DECISIONS.get(experiment.kind, {})
    for analysis in analyses:
        if analysis.decision in stopping_decisions:
            outcome, phrase = stopping_decisions[analysis.decision]
            challenger = experiment.challengers[analysis.arm]
            message = f"{challenger.name} {phrase}. {analysis.reason}"
            denylist_reason = f"it {phrase}" if outcome == "loss" else None
            state = stop_challenger(state, analysis.arm, context.now, message, denylist_reason, scenario)
            if isinstance(challenger, Arm):
                day = experiment.last_analysis_day or context.last_day
                state = record_result(state, challenger.recipe, experiment.role, outcome, day)
    remaining_analyses = [analysis for analysis in analyses if analysis.decision not in stopping_decisions]
    remaining_experiment = state.get_experiment(scenario)
    if remaining_experiment is None or not isinstance(remaining_experiment.phase, Running):
        return state
    if all(analysis.decision == "continue" for analysis in remaining_analyses):
        return state
    if experiment.kind == "interleaving":
        return _finish_interleaving(state, experiment, remaining_analyses, context)

    winning_analyses = [analysis for analysis in remaining_analyses if analysis.decision == "promote"]
    winning_arm = max(winning_analyses, key=lambda analysis: analysis.challenger.rate).arm
    phase = AwaitingApproval(pre_period_end=remaining_experiment.phase.pre_period_end, winner=winning_arm)
    experiment = remaining_experiment.replace(phase=phase)
    state = state.replace_experiment(experiment)
    if experiment.config.approval:
        return state.append_change(
            context.now, f"{experiment.winner_summary} It awaits approval.", "approval", scenario
        )
    return promote_winner(state, experiment, winning_arm, context)


def apply_interim_analyses(
    state: DeploymentState,
    online_evaluation: OnlineEvaluation,
    day: date,
    context: TransitionContext,
    scenario: str | None = None,
) -> DeploymentState:
    """Record the interim analyses of `day`, advance the ramp, and apply their decisions.

    They apply once, however often `day` is run. Nothing else advances the ramp.
    """
    experiment = state.get_running_experiment(scenario)
    if experiment is None or experiment.id != online_evaluation.experiment or not experiment.is_analysis_due(day):
        return state
    analyses = [
        analysis for analysis in online_evaluation.interim_analyses if analysis.arm in experiment.active_challengers
    ]
    elapsed_days = analyses[0].day if analyses else (day - (experiment.pre_period_end or day)).days
    experiment = experiment.replace(
        last_analysis_day=day,
        interim_analyses=append_analyses(experiment.interim_analyses, analyses),
        enrolled_fraction=max(experiment.enrolled_fraction, experiment.config.get_enrolled_fraction(elapsed_days + 1)),
        traffic_fractions=online_evaluation.traffic_fractions or experiment.traffic_fractions,
    )
    if online_evaluation.traffic_fractions:
        allocation_text = ", ".join(
            f"{arm.name} {experiment.traffic_fractions[role]:.0%}"
            for role, arm in experiment.active_challengers.items()
        )
        message = f"Thompson sampling gives {allocation_text}, and {experiment.incumbent} the rest."
        state = state.append_change(context.now, message, scenario=scenario)
    return _apply_decisions(state.replace_experiment(experiment), experiment, analyses, context)
