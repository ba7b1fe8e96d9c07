"""Removes a release from serving if it does not load, raises errors or is too slow.

Recorded calls alone never remove a release. They are replayed on the suspect and on a control, the release that would
replace it, and only a failure that the control does not share counts. So an outage, an overloaded host or an unusual
request is not attributed to a release.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from dujour.core.errors import UnavailableError
from dujour.core.workspace import Workspace
from dujour.deployment.state_updates import apply_transition
from dujour.deployment.transitions import remove_failed_release
from dujour.recommend.deployed_model import DeployedModel, ModelCall
from dujour.recommend.release_loading import is_similar_users_model, load_release
from dujour.recommend.serving_context import ServingContext
from dujour.registry.releases import ReleaseRegistry

MIN_AFFECTED_SUBJECTS = 3
MAX_REPLAYED_CALLS = 10
MAX_LATENCY_RATIO = 3  # of the suspect to the control
_OUTAGE_ERROR_TYPE = UnavailableError.__name__


class _CallOutcome(NamedTuple):
    duration_seconds: float
    error_type: str | None  # only the class name, because the message may contain a user's history


def _measure_call(function: Callable[[], object]) -> _CallOutcome:
    start_time = time.perf_counter()
    error_type = None
    try:
        function()
    except Exception as error:
        error_type = type(error).__name__
    return _CallOutcome(time.perf_counter() - start_time, error_type)


def _replay_calls(
    calls: Sequence[ModelCall], suspect: DeployedModel, control: DeployedModel
) -> list[tuple[_CallOutcome, _CallOutcome]]:
    """Replay each subject's last call on `suspect` and then on `control`, and clear the suspect's recorded calls.

    With fewer than MIN_AFFECTED_SUBJECTS subjects in `calls`, it does nothing and returns an empty list.
    """
    last_call_by_subject = {call.subject: call for call in calls}
    selected_calls = list(last_call_by_subject.values())[-MAX_REPLAYED_CALLS:]
    if len(selected_calls) < MIN_AFFECTED_SUBJECTS:
        return []
    suspect.calls.clear()
    uncached_suspect = suspect.copy_without_cache()
    uncached_control = control.copy_without_cache()
    outcomes = []
    for call in selected_calls:
        suspect_outcome = _measure_call(partial(call.operation, uncached_suspect))
        control_outcome = _measure_call(partial(call.operation, uncached_control))
        outcomes.append((suspect_outcome, control_outcome))
    return outcomes


def _detect_errors(suspect: DeployedModel, control: DeployedModel) -> str | None:
    """Return the failure reason if `suspect` fails again on calls that succeed on `control`, or else None."""
    calls = suspect.calls.copy()
    failed_calls = [call for call in calls if call.failed]
    error_types = [
        suspect_outcome.error_type
        for suspect_outcome, control_outcome in _replay_calls(failed_calls, suspect, control)
        if suspect_outcome.error_type not in (None, _OUTAGE_ERROR_TYPE) and not control_outcome.error_type
    ]
    if len(error_types) < MIN_AFFECTED_SUBJECTS:
        return None
    return (
        f"failed on {len(failed_calls)} of its last {len(calls)} lists ({error_types[0]}), "
        f"on which {control.arm}, succeeds."
    )


def _detect_high_latency(suspect: DeployedModel, control: DeployedModel, limit_seconds: float) -> str | None:
    """Return the failure reason if `suspect` exceeds `limit_seconds` and is far slower than `control`, or else None.

    An overloaded host slows most calls but not all, so the suspect's fastest replay is compared with the control's
    median.
    """
    calls = suspect.calls.copy()
    slow_calls = [call for call in calls if call.duration_seconds > limit_seconds]
    if len(slow_calls) <= len(calls) / 2:
        return None
    outcomes = _replay_calls(slow_calls, suspect, control)
    if not outcomes:
        return None
    suspect_outcomes, control_outcomes = zip(*outcomes, strict=True)
    suspect_seconds = min(outcome.duration_seconds for outcome in suspect_outcomes)
    control_seconds = statistics.median(outcome.duration_seconds for outcome in control_outcomes)
    has_control_failed = any(outcome.error_type for outcome in control_outcomes)
    if suspect_seconds <= max(limit_seconds, MAX_LATENCY_RATIO * control_seconds) or has_control_failed:
        return None
    return (
        f"took at least {suspect_seconds * 1000:,.0f} ms for a list, where {control.arm}, takes "
        f"{control_seconds * 1000:,.0f} ms and the limit is {limit_seconds * 1000:,.0f} ms."
    )


class Watchdog:
    """Checks the champion against the standby, and each active challenger against its incumbent."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._last_checked_context: ServingContext | None = None

    def _detect_load_failure(self, release: int, with_user_index: bool, control_release: int) -> str | None:
        """Return the failure reason if `release` does not load, or else None.

        The files of `control_release` must be readable both before and after. Otherwise the cause is the storage.
        """
        verify_control = partial(ReleaseRegistry(self._workspace).fetch_verified, control_release)
        if _measure_call(verify_control).error_type:
            return None
        load_error_type = _measure_call(partial(load_release, self._workspace, release, with_user_index)).error_type
        if load_error_type in (None, _OUTAGE_ERROR_TYPE) or _measure_call(verify_control).error_type:
            return None
        return "does not load: the error is in the server's log."

    def remove_failing_releases(self, context: ServingContext | None) -> None:
        """Remove each failing release from the deployment state. A load failure is checked once per `context`."""
        if context is None:
            return
        is_new_context = context is not self._last_checked_context
        self._last_checked_context = context
        experiment = context.state.experiment
        control_roles = {"champion": "standby"}
        if experiment:
            control_roles |= dict.fromkeys(experiment.active_challengers, experiment.role)
        for role, control_role in control_roles.items():
            arm = context.state.arms.get(role)
            suspect = context.roles[role]
            control = context.roles[control_role]
            if arm is None or control.release is None:
                continue
            reason = None
            if suspect.arm:
                limit_seconds = self._workspace.settings.watch.latency_ms / 1000
                reason = _detect_errors(suspect, control) or _detect_high_latency(suspect, control, limit_seconds)
            elif is_new_context:
                with_user_index = is_similar_users_model(context.state, role)
                reason = self._detect_load_failure(arm.release, with_user_index, control.release)
            if reason:
                now = self._workspace.clock.now()
                transition = partial(
                    remove_failed_release, role=role, release=arm.release, now=now, failure_reason=reason
                )
                apply_transition(self._workspace, transition)
