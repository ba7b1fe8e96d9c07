"""Decides which releases serve after a daily run, as a pure state transition."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta

from dujour.core.experiment_results import OnlineEvaluation
from dujour.core.settings import MAX_CHALLENGERS
from dujour.deployment import challenger_queue, experiment_lifecycle
from dujour.deployment.arm import Arm
from dujour.deployment.denylist import get_denylist_key, record_result
from dujour.deployment.experiment import Experiment
from dujour.deployment.experiment_decisions import apply_interim_analyses
from dujour.deployment.holdout import Holdout, HoldoutLift
from dujour.deployment.rollout import CanaryPending, abort_rollout, complete_rollout, is_in_canary_mode, start_rollout
from dujour.deployment.state import ChampionSelection, DeploymentState
from dujour.deployment.transition_context import TransitionContext
from dujour.deployment.transitions import push_rollback_target, withdraw_champion
from dujour.deployment.variant_transitions import apply_scenario_evaluations
from dujour.registry.recipes import BASELINE
from dujour.registry.releases import Manifest

MAX_BLOCKED_DAYS = 2  # A challenger that prevents the incumbent's refresh on this many days is stopped.


@dataclass(frozen=True)
class DailyRunContext(TransitionContext):
    """A transition context with the results of the run of `day`."""

    day: date
    releases: Mapping[str, Manifest]  # by recipe key. It includes the champion's recipe even if its file was edited.
    online_evaluation: OnlineEvaluation
    event_counts: Mapping[date, int] = field(default_factory=dict)  # of user actions, by day that passed validation
    holdout_lift: HoldoutLift | None = None

    @property
    def configured_releases(self) -> dict[str, Manifest]:
        """The releases of `configured_keys`, by recipe name. A proposal that failed to train has none."""
        return {release.recipe.name: release for key, release in self.releases.items() if key in self.configured_keys}


def create_arm(release: Manifest) -> Arm:
    return Arm(recipe=release.recipe, release=release.number, day=release.day)


def _get_rejection_reason(release: Manifest | None, role: str) -> str | None:
    """Return why the offline gate rejects `release` for `role`, or None if it passes.

    For similar users, a release may be worse than `popular`.
    """
    if release is None:
        return "It was not trained."
    gate_result = release.offline
    if role == "champion":
        return None if gate_result.passed else gate_result.reason
    if gate_result.similar and not gate_result.similar.passed:
        return gate_result.similar.reason
    return gate_result.reason if "serving" in gate_result.worse_than else None


def _get_sort_key(release: Manifest, role: str, context: DailyRunContext) -> tuple[float, bool, str]:
    """Order by descending NDCG@10. For the champion's role, a ranker precedes the sources that it supersedes."""
    source_keys = release.offline.supersedes if role == "champion" else []
    tied_releases = [release, *(context.releases[key] for key in source_keys)]
    best_ndcg = max(tied.offline.scores.get("ndcg@10", 0) for tied in tied_releases)
    return -best_ndcg, not source_keys, release.recipe.name


def _rank_candidates(state: DeploymentState, role: str, context: DailyRunContext) -> list[Manifest]:
    """Return the releases of other recipes that are eligible for `role`, in descending order of offline NDCG@10."""
    eligible_releases = [
        release
        for release in context.configured_releases.values()
        if release.recipe.key != state.arms[role].key
        and get_denylist_key(release.recipe, role) not in state.denylist
        and (not release.recipe.is_proposal or release.recipe.name in state.proposed_recipes)
        and _get_rejection_reason(release, role) is None
        and (role == "champion" or release.has_user_embeddings)
    ]
    return sorted(eligible_releases, key=lambda release: _get_sort_key(release, role, context))


def _promote_offline_winner(state: DeploymentState, context: DailyRunContext) -> DeploymentState:
    """Promote the top candidate that is significantly better than the champion offline, if there is one."""
    champion_recipe = state.arms["champion"].recipe
    for release in _rank_candidates(state, "champion", context):
        if champion_recipe.key in release.offline.beats:
            message = f"{release.recipe.name} significantly beats {champion_recipe.name} offline, and is the champion."
            state = experiment_lifecycle.end_experiment(state, context.now, message, "promotion")
            return state.replace(champion=create_arm(release), rollout=abort_rollout(state.rollout))
    return state


def _stop_blocked_challengers(
    state: DeploymentState, experiment: Experiment, context: DailyRunContext
) -> DeploymentState:
    """Count the days on which the offline gate blocks each challenger, and stop those at MAX_BLOCKED_DAYS.

    A rerun of a day replaces that day's result.
    """
    rejection_reasons = {
        arm: _get_rejection_reason(context.releases.get(challenger.recipe.key), experiment.role)
        for arm, challenger in experiment.active_arms.items()
    }
    blocked_days = {}
    for arm, rejection_reason in rejection_reasons.items():
        other_days = [day for day in experiment.blocked_days.get(arm, []) if day != context.day]
        blocked_days[arm] = other_days if rejection_reason is None else [*other_days, context.day]
    state = state.replace(experiment=experiment.replace(blocked_days=blocked_days))
    for arm, days in blocked_days.items():
        if len(days) >= MAX_BLOCKED_DAYS:
            recipe = experiment.active_arms[arm].recipe
            cause = f"the offline gate blocked it on {len(days)} days"
            message = f"{recipe.name} is stopped, because {cause}. {rejection_reasons[arm]}"
            denylist_reason = "the offline gate stopped its experiment"
            state = experiment_lifecycle.stop_challenger(state, arm, context.now, message, denylist_reason)
            state = record_result(state, recipe, experiment.role, "loss", context.day)
    return state


def _refresh_arms(
    state: DeploymentState, role: str, release: Manifest | None, context: DailyRunContext
) -> DeploymentState:
    """Deploy `release` for `role`, and this run's releases for its challengers, if they pass the offline gate.

    While the arms are being compared, either all or none are refreshed, so that none has newer training data.
    """
    experiment = state.running_experiment
    if experiment and experiment.role != role:
        experiment = None
    if experiment and release and release.recipe.key != state.arms[role].recipe.key:
        message = (
            f"The experiment with {experiment.challenger_names} ended, "
            f"because `training.similar` replaces {experiment.incumbent} with {release.recipe.name}."
        )
        state = experiment_lifecycle.end_experiment(state, context.now, message, "stopped")
        experiment = None
    # A day on which the incumbent is blocked too does not count: the cause is probably the data.
    if experiment and experiment.refreshes_together and _get_rejection_reason(release, role) is None:
        state = _stop_blocked_challengers(state, experiment, context)
        experiment = state.running_experiment

    new_releases = {role: release}
    if experiment:
        for arm, challenger in experiment.active_arms.items():
            new_releases[arm] = context.releases.get(challenger.recipe.key)
    refreshed_arms = {}
    for arm, new_release in new_releases.items():
        rejection_reason = _get_rejection_reason(new_release, role)
        if new_release and rejection_reason is None:
            refreshed_arms[arm] = create_arm(new_release)
        else:
            subject = "Similar users were" if arm == "similar" else f"{state.arms[arm].recipe.name} was"
            state = state.append_change(context.now, f"{subject} not refreshed on {context.day}. {rejection_reason}")

    if experiment and experiment.refreshes_together and len(refreshed_arms) < len(new_releases):
        return state
    if role in refreshed_arms:
        state = state.replace(**{role: refreshed_arms.pop(role)})
    if experiment:
        state = state.replace(experiment=experiment.replace(challengers=experiment.challengers | refreshed_arms))
    return state


def _update_rollout(state: DeploymentState, previous_champion: Arm, context: DailyRunContext) -> DeploymentState:
    """Keep a holdback group on `previous_champion` for one day after a refresh. A rerun keeps the same control."""
    rollout = complete_rollout(state.rollout) if context.day > previous_champion.day else state.rollout
    if state.champion != previous_champion:
        holdback_fraction = context.settings.watch.holdback if state.has_feedback else 0
        is_rerun = context.day == previous_champion.day
        control = rollout.previous if is_rerun and rollout.previous else previous_champion
        rollout = start_rollout(rollout, control, holdback_fraction)
    return state.replace(rollout=rollout)


def _update_holdout(state: DeploymentState, context: DailyRunContext) -> DeploymentState:
    """Start, refresh or end the global holdout. A new fraction restarts its measurement, since the groups change."""
    fraction = context.settings.improvement.holdout
    holdout = state.holdout
    if not fraction:
        return state.replace(holdout=None).append_change(context.now, "The holdout has ended.") if holdout else state
    release = context.configured_releases[BASELINE]
    if holdout is None or holdout.fraction != fraction:
        holdout = Holdout(arm=create_arm(release), fraction=fraction, start_day=context.last_day + timedelta(days=1))
        message = f"A holdout of {fraction * 100:g}% of users gets {BASELINE}, and is in no experiment."
        return state.replace(holdout=holdout).append_change(context.now, message)
    arm = create_arm(release) if release.offline.passed else holdout.arm
    return state.replace(holdout=holdout.replace(arm=arm, lift=context.holdout_lift))


def _create_pending_experiment(state: DeploymentState, arms: list[Arm], context: DailyRunContext) -> DeploymentState:
    """Give the first of `arms` its traffic before any feedback, unless it is only a part of the incumbent.

    A ranker already reads its retrievers and popularity. Serving one of them alone would cost quality, and measure
    nothing until feedback arrives.
    """
    sources = state.arms[context.settings.experiment.role].recipe.sources
    contained_names = {BASELINE, *(source.name for source in sources)} if sources else set()
    challenger = next((arm for arm in arms if arm.recipe.name not in contained_names), None)
    if challenger is None:
        return state.replace(experiment=None)
    return experiment_lifecycle.create_pending_experiment(state, challenger, context)


def _list_next_challengers(state: DeploymentState, context: DailyRunContext) -> list[Arm]:
    """Return the eligible recipes in the order of their tests. There are none until the role has an incumbent."""
    role = context.settings.experiment.role
    if role not in state.arms:
        return []
    ranked_arms = [create_arm(release) for release in _rank_candidates(state, role, context)]
    return challenger_queue.order_challengers(state, role, ranked_arms)


def _record_queue(state: DeploymentState, context: DailyRunContext) -> DeploymentState:
    tested_keys = {arm.key for arm in state.experiment.active_arms.values()} if state.experiment else set()
    arms = _list_next_challengers(state, context)
    return state.replace(queued_names=[arm.name for arm in arms if arm.key not in tested_keys])


def _start_next_experiment(state: DeploymentState, context: DailyRunContext) -> DeploymentState:
    """Start an experiment with the next challengers, unless one is running or the champion is in canary mode."""
    experiment_config = context.settings.experiment
    if state.running_experiment or experiment_config.role not in state.arms:
        return state
    arms = _list_next_challengers(state, context)
    arms = [arm for arm in arms if not challenger_queue.has_just_tied(state, experiment_config.role, arm)] or arms
    if not arms or is_in_canary_mode(state.rollout):
        return state.replace(experiment=None)
    if not (state.has_feedback or experiment_config.expect_feedback):
        return _create_pending_experiment(state, arms, context)
    use_interleaving = experiment_config.screen_days > 0
    max_arm_count = MAX_CHALLENGERS if use_interleaving else experiment_config.challengers
    return experiment_lifecycle.start_experiment(state, arms[:max_arm_count], context, interleave=use_interleaving)


def _advance_champion_selection(state: DeploymentState, context: DailyRunContext) -> DeploymentState:
    if context.online_evaluation.has_feedback:
        return state.replace(champion_selection=ChampionSelection.ONLINE)
    return state.disable_offline_selection() if context.settings.experiment.expect_feedback else state


def apply_daily_run(old_state: DeploymentState, context: DailyRunContext) -> DeploymentState:
    """Return the state that results from a run's releases and its online evaluation."""
    online_evaluation = context.online_evaluation
    champion = old_state.champion or create_arm(context.configured_releases[BASELINE])
    state = _advance_champion_selection(old_state.replace(champion=champion), context)
    state = apply_scenario_evaluations(state, online_evaluation.scenarios, context.day, context)
    state = _update_holdout(state, context)
    if online_evaluation.collapse and online_evaluation.release == champion.release:
        state = withdraw_champion(state, context.now, f"collapsed online. {online_evaluation.collapse}")
        return state.replace(rollout=CanaryPending(), frozen_through=context.day)

    state = experiment_lifecycle.stop_edited_arms(state, context)
    state = apply_interim_analyses(state, online_evaluation, context.day, context)
    if state.champion_selection is ChampionSelection.OFFLINE:
        state = _promote_offline_winner(state, context)

    champion = state.arms["champion"]
    state = _refresh_arms(state, "champion", context.releases.get(champion.recipe.key), context)
    state = _update_rollout(state, champion, context)
    similar_name = state.get_similar_recipe_name(context.settings.training)
    similar_release = context.configured_releases.get(similar_name)
    state = _refresh_arms(state, "similar", similar_release, context)
    state = challenger_queue.prune_proposals(state)
    state = challenger_queue.expire_losses(state, context.event_counts, context.settings.improvement.retest_growth)
    beats_champion = {key: champion.key in release.offline.beats for key, release in context.releases.items()}
    state = challenger_queue.expire_overturned_losses(state, beats_champion)
    state = _record_queue(_start_next_experiment(state, context), context)
    return push_rollback_target(old_state, state)
