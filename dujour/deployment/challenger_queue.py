"""Decides which recipe challenges next, as pure state transitions: retests, proposals and the order of the queue."""

from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime, timedelta

from dujour.deployment.arm import Arm
from dujour.deployment.denylist import get_denylist_key
from dujour.deployment.proposal import Proposal
from dujour.deployment.state import DeploymentState

REFERENCE_DAYS = 90  # Growth is relative to this many days, so that a long history does not delay a retest.


def has_log_grown(event_counts: Mapping[date, int], since_day: date, min_growth: float) -> bool:
    """Return whether the events after `since_day` number `min_growth` times those of the REFERENCE_DAYS up to it."""
    reference_start = since_day - timedelta(days=REFERENCE_DAYS)
    reference_count = sum(count for day, count in event_counts.items() if reference_start < day <= since_day)
    new_count = sum(count for day, count in event_counts.items() if day > since_day)
    return new_count > 0 and new_count >= min_growth * reference_count


def expire_losses(state: DeploymentState, event_counts: Mapping[date, int], min_growth: float) -> DeploymentState:
    """Remove from the denylist each recipe that lost before the log grew by `min_growth`, and each that only tied.

    Only a state of version 0.1.0 denylists a tie. An entry with no test result, such as a rollback, never expires.
    """
    expired_keys = {
        key
        for key, result in state.last_results.items()
        if result.outcome == "tie" or has_log_grown(event_counts, result.day, min_growth)
    }
    return state.replace(denylist={key: reason for key, reason in state.denylist.items() if key not in expired_keys})


def expire_overturned_losses(state: DeploymentState, beats_champion: Mapping[str, bool]) -> DeploymentState:
    """Remove from the denylist each loser that has come to beat the champion offline, which shows a changed log.

    `beats_champion` is today's result of the offline gate, by recipe key. A recipe that lost online despite leading
    offline must first lose that lead, or else it would be retested for ever.
    """
    denylist = dict(state.denylist)
    last_results = dict(state.last_results)
    for key in denylist.keys() & last_results.keys() & beats_champion.keys():
        if not beats_champion[key]:
            last_results[key] = last_results[key].replace(has_trailed_offline=True)
        elif last_results[key].has_trailed_offline:
            del denylist[key]
    return state.replace(denylist=denylist, last_results=last_results)


def dequeue_recipes(state: DeploymentState, names: Collection[str]) -> DeploymentState:
    """Remove `names` from `state.queued_names`, which is otherwise recomputed only by a daily run."""
    return state.replace(queued_names=[name for name in state.queued_names if name not in names])


def prune_proposals(state: DeploymentState) -> DeploymentState:
    """Keep the proposals that serve, and the newest unless it is denylisted. The daily run stops training the rest."""
    serving_keys = {arm.key for arm in state.arms.values()}
    kept_proposals = []
    removed_keys: set[str] = set()
    for proposal in state.proposals:
        denylist_keys = {get_denylist_key(proposal.recipe, role) for role in ("champion", "similar")}
        is_queued = proposal is state.proposals[-1] and denylist_keys.isdisjoint(state.denylist)
        if is_queued or proposal.recipe.key in serving_keys:
            kept_proposals.append(proposal)
        else:
            removed_keys |= denylist_keys
            state = dequeue_recipes(state, [proposal.recipe.name])
    return state.replace(
        proposals=kept_proposals,
        denylist={key: reason for key, reason in state.denylist.items() if key not in removed_keys},
        last_results={key: result for key, result in state.last_results.items() if key not in removed_keys},
    )


def record_tuning_run(
    state: DeploymentState, proposal: Proposal | None, now: datetime, message: str
) -> DeploymentState:
    """Count a tuning run, and queue its `proposal`, if any, in place of an older one that does not serve."""
    proposals = [*state.proposals, proposal] if proposal else state.proposals
    state = prune_proposals(state.replace(proposals=proposals, tuning_count=state.tuning_count + 1))
    return state.append_change(now, message)


def has_just_tied(state: DeploymentState, role: str, arm: Arm) -> bool:
    """Return whether the recipe of `arm` tied for `role` in the experiment that ended last."""
    result = state.last_results.get(get_denylist_key(arm.recipe, role))
    if result is None or state.ended_experiment is None:
        return False
    return result.outcome == "tie" and result.day == state.ended_experiment.last_analysis_day


def order_challengers(state: DeploymentState, role: str, arms: Sequence[Arm]) -> list[Arm]:
    """Reorder `arms`, the eligible challengers by descending offline score, into the order of their tests.

    An untested proposal is first, or last if the latest experiment has a proposal, so that weekly proposals do not
    starve the other recipes. Those are in the order of their last tests, with the untested ones first.
    """
    latest_experiment = state.running_experiment or state.ended_experiment
    latest_arms = latest_experiment.challengers.values() if latest_experiment else ()
    was_proposal_tested = any(isinstance(arm, Arm) and arm.recipe.is_proposal for arm in latest_arms)

    def get_sort_key(arm: Arm) -> tuple[int, date]:
        result = state.last_results.get(get_denylist_key(arm.recipe, role))
        if result is None and arm.recipe.is_proposal:
            return (1 if was_proposal_tested else -1), date.min
        return 0, result.day if result else date.min

    return sorted(arms, key=get_sort_key)
