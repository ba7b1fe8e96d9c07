"""Converts to and from the flat records of state formats 2 and 3, which encode each state machine in several flags.

`dujour experiment show --json` prints an experiment in that form.
"""

import re
from collections.abc import Mapping
from typing import Any

FLAT_FORMATS = (2, 3)

# Flat key -> field name.
_EXPERIMENT_FIELDS = {
    "policy": "config",
    "incumbent_file": "incumbent_key",
    "shares": "traffic_fractions",
    "enrolled": "enrolled_fraction",
    "stopped": "stop_reasons",
    "looked": "last_analysis_day",
    "looks": "interim_analyses",
}
_STATE_FIELDS = {
    "interventions": "intervention_count",
    "forgotten": "deleted_user_count",
    "similar_over": "overridden_similar_name",
    "ended": "ended_experiment",
    "earlier": "rollback_history",
    "barred": "denylist",
}
_PHASE_FIELDS = {"after": "pre_period_end", "winner": "winner", "outcome": "outcome"}
# The denylist reasons of a test's result. These formats store the outcome and its day only in that text.
_RESULT_PATTERN = re.compile(r"(?:(?P<tie>it did not win)|it lost|the offline gate).* on (?P<day>\d{4}-\d\d-\d\d)")


def _rename_keys(record: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in record.items()}


def _get_phase_name(phase_fields: Mapping[str, Any]) -> str:
    if "outcome" in phase_fields:
        return "ended"
    if "winner" in phase_fields:
        return "awaiting_approval"
    return "running" if "pre_period_end" in phase_fields else "pending"


def nest_experiment(flat_record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `Experiment` that `flat_record` describes."""
    fields = _rename_keys(flat_record, _EXPERIMENT_FIELDS)
    phase_values = {name: fields.pop(key, None) for key, name in _PHASE_FIELDS.items()}
    phase_fields = {name: value for name, value in phase_values.items() if value is not None}
    return fields | {"phase": phase_fields | {"name": _get_phase_name(phase_fields)}}


def flatten_experiment(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat record of `fields`, the result of `Experiment.model_dump`."""
    flat_record = _rename_keys(fields, {name: key for key, name in _EXPERIMENT_FIELDS.items()})
    phase_fields = flat_record.pop("phase")
    return flat_record | {key: phase_fields.get(name) for key, name in _PHASE_FIELDS.items()}


def _build_rollout(previous: Any, holdback_fraction: float, is_canary: bool) -> dict[str, Any]:
    if holdback_fraction:
        name = "canary" if is_canary else "holdback"
        return {"name": name, "previous": previous, "holdback_fraction": holdback_fraction}
    return {"name": "canary_pending"} if is_canary else {"name": "steady", "previous": previous}


def _get_champion_selection(has_feedback: bool, follows_offline: bool) -> str:
    if has_feedback:
        return "online"
    return "offline" if follows_offline else "awaiting_feedback"


def _parse_last_results(denylist: Mapping[str, str]) -> dict[str, Any]:
    matches = {key: _RESULT_PATTERN.fullmatch(reason) for key, reason in denylist.items()}
    return {
        key: {"outcome": "tie" if match["tie"] else "loss", "day": match["day"]}
        for key, match in matches.items()
        if match
    }


def nest_state(flat_record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `DeploymentState` that `flat_record` describes.

    Its experiments and recipes are unchanged, because their own validators convert them.
    """
    fields = _rename_keys(flat_record, _STATE_FIELDS)
    del fields["format"]
    previous = fields.pop("before_refresh", None)
    holdback_fraction = fields.pop("holdback", 0)
    is_canary = fields.pop("wary", False)
    has_feedback = fields.pop("has_feedback", False)
    follows_offline = fields.pop("follows_offline", True)
    return fields | {
        "rollout": _build_rollout(previous, holdback_fraction, is_canary),
        "champion_selection": _get_champion_selection(has_feedback, follows_offline),
        "last_results": _parse_last_results(fields.get("denylist", {})),
    }
