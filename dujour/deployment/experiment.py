"""The record of an experiment. Its phase is `Pending`, or goes from `Running` through `AwaitingApproval` to `Ended`."""

import math
from collections.abc import Set
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from dujour.core.experiment_results import InterimAnalysis
from dujour.core.settings import ExperimentSettings
from dujour.deployment.arm import Arm
from dujour.deployment.flat_format import nest_experiment
from dujour.deployment.validated_model import ValidatedModel
from dujour.deployment.variant import Variant

Challenger = Arm | Variant
ExperimentKind = Literal["ab", "interleaving", "thompson"]
_Fraction = Annotated[float, Field(ge=0, le=1)]


def format_command(command: str, scenario: str | None) -> str:
    """Return the `dujour` command line that applies `command` to `scenario`, or to the models if it is None."""
    return f"`dujour {command} --scenario {scenario}`" if scenario else f"`dujour {command}`"


def format_message(message: str, scenario: str | None) -> str:
    """Return `message`, with a prefix that names `scenario` unless it is None."""
    return f"Scenario {scenario}: {message}" if scenario else message


class Pending(ValidatedModel):
    """No feedback has arrived. A challenger gets some traffic without analysis, until a new experiment replaces it."""

    name: Literal["pending"] = "pending"


class Running(ValidatedModel):
    """Each daily run performs an interim analysis."""

    name: Literal["running"] = "running"
    pre_period_end: date  # the day before the experiment's first day


class AwaitingApproval(ValidatedModel):
    """The challenger with the role `winner` has won. The traffic split continues, and the analyses do not."""

    name: Literal["awaiting_approval"] = "awaiting_approval"
    pre_period_end: date
    winner: str


class Ended(ValidatedModel):
    """The experiment gets no traffic. `outcome` says why it ended, and `winner` is the role that had won, if any."""

    name: Literal["ended"] = "ended"
    pre_period_end: date
    winner: str | None = None
    outcome: str


ExperimentPhase = Annotated[Pending | Running | AwaitingApproval | Ended, Field(discriminator="name")]


class Experiment(ValidatedModel):
    """An online comparison of challengers with an incumbent. They are recipes, or the variants of `scenario`."""

    id: str  # also the salt of the assignment
    scenario: str | None = None
    kind: ExperimentKind = "ab"
    config: ExperimentSettings  # fixed at the start, since changing the design would invalidate the error rate
    phase: ExperimentPhase
    incumbent: str = ""  # the name of the recipe or variant that is challenged
    incumbent_key: str | None = None  # its key according to its file at the start
    # `training.recipes` at the start, if the user had not set it. The default is that of 0.1.0, which stored none.
    default_recipe_names: list[str] = ["bert", "youtube"]

    challengers: dict[str, Challenger] = Field(min_length=1)  # by role, including those that have stopped
    traffic_fractions: dict[str, _Fraction]  # of the enrolled users, by role. The champion has the rest.
    enrolled_fraction: _Fraction = 1  # of all users. The others get the champion, and are not analyzed.
    stop_reasons: dict[str, str] = {}  # by role, for the challengers that have stopped
    blocked_days: dict[str, list[date]] = {}  # role -> the days on which it prevented the incumbent's refresh

    last_analysis_day: date | None = None
    interim_analyses: list[InterimAnalysis] = []

    @model_validator(mode="before")
    @classmethod
    def _migrate_flat_format(cls, stored: Any) -> Any:
        """Convert a flat record. An ended experiment's own file has no format number, so its keys identify it."""
        return nest_experiment(stored) if isinstance(stored, dict) and "after" in stored else stored

    @field_validator("config", mode="before")
    @classmethod
    def _drop_removed_settings(cls, stored_settings: Any) -> Any:
        """Keep the experiment's initial values, defaults included, except for settings that no longer exist."""
        if not isinstance(stored_settings, dict):
            return stored_settings
        return {key: value for key, value in stored_settings.items() if key in ExperimentSettings.model_fields}

    @model_validator(mode="after")
    def _check_challengers(self) -> Self:
        analyzed_roles = [analysis.arm for analysis in self.interim_analyses]
        roles = {*self.traffic_fractions, *self.stop_reasons, *self.blocked_days, *analyzed_roles}
        unknown_roles = roles - self.challengers.keys()
        if unknown_roles:
            raise ValueError(f"the roles {sorted(unknown_roles)} are not in challengers")
        unallocated_roles = self.active_challengers.keys() - self.traffic_fractions.keys()
        if unallocated_roles:
            raise ValueError(f"the active challengers {sorted(unallocated_roles)} are not in traffic_fractions")
        total_fraction = sum(self.traffic_fractions.values())
        if total_fraction > 1 and not math.isclose(total_fraction, 1):
            raise ValueError(f"traffic_fractions must sum to at most 1, got {total_fraction}")
        return self

    @model_validator(mode="after")
    def _check_scenario(self) -> Self:
        expected_type = Variant if self.scenario else Arm
        if not all(isinstance(challenger, expected_type) for challenger in self.challengers.values()):
            raise ValueError(f"the scenario {self.scenario!r} requires challengers of type {expected_type.__name__}")
        if self.scenario and (self.kind == "interleaving" or self.role == "similar" or isinstance(self.phase, Pending)):
            raise ValueError("a scenario's experiment cannot be interleaved, pending or for similar users")
        return self

    @model_validator(mode="after")
    def _check_phase(self) -> Self:
        if not isinstance(self.phase, Ended) and not self.active_challengers:
            raise ValueError(f"the phase {self.phase.name!r} requires an active challenger")
        if isinstance(self.phase, Pending) and (self.last_analysis_day or self.interim_analyses):
            raise ValueError("the phase 'pending' allows no interim analysis")
        if isinstance(self.phase, AwaitingApproval) and self.phase.winner not in self.active_challengers:
            raise ValueError(f"the winner {self.phase.winner!r} is not an active challenger")
        if self.winner and all(analysis.arm != self.winner for analysis in self.interim_analyses):
            raise ValueError(f"the winner {self.winner!r} has no interim analysis")
        if self.winner and self.kind != "ab":
            raise ValueError(f"only the kind 'ab' has a winner, got {self.kind!r}")
        return self

    @property
    def role(self) -> str:
        """The role that the challengers compete for: "champion" or "similar"."""
        return self.config.role

    @property
    def pre_period_end(self) -> date | None:
        """The day before the experiment's first day, or None while it is pending."""
        return None if isinstance(self.phase, Pending) else self.phase.pre_period_end

    @property
    def winner(self) -> str | None:
        """The role of the challenger that has won, if any."""
        return self.phase.winner if isinstance(self.phase, AwaitingApproval | Ended) else None

    @property
    def outcome(self) -> str | None:
        """The message with which the experiment ended, if it has."""
        return self.phase.outcome if isinstance(self.phase, Ended) else None

    @property
    def active_challengers(self) -> dict[str, Challenger]:
        return {role: arm for role, arm in self.challengers.items() if role not in self.stop_reasons}

    @property
    def active_arms(self) -> dict[str, Arm]:
        """The active challengers that have a release, which is all of them unless `scenario` is set."""
        return {role: arm for role, arm in self.active_challengers.items() if isinstance(arm, Arm)}

    @property
    def refreshes_together(self) -> bool:
        """Whether the arms are still being compared, so that none may have newer training data than another."""
        return self.kind != "thompson" and isinstance(self.phase, Running)

    @property
    def challenger_names(self) -> str:
        """The names of the active challengers, as a phrase for messages."""
        return " and ".join(arm.name for arm in self.active_challengers.values())

    @property
    def winner_summary(self) -> str:
        """A message that names the winner and gives the reason for the decision."""
        final_analysis = next(analysis for analysis in reversed(self.interim_analyses) if analysis.arm == self.winner)
        winner_name = self.challengers[final_analysis.arm].name
        return f"{winner_name} won its A/B test against {self.incumbent}. {final_analysis.reason}"

    @property
    def approval_text(self) -> str:
        """A message that names the winner, and the command that approves it."""
        return format_message(f"{self.winner_summary} It awaits {self.format_command('approve')}.", self.scenario)

    def format_command(self, subcommand: str) -> str:
        """Return the command line that applies `dujour experiment SUBCOMMAND` to this experiment."""
        return format_command(f"experiment {subcommand}", self.scenario)

    def is_configured(self, configured_keys: Set[str]) -> bool:
        """Return whether the incumbent and every active challenger are in `configured_keys`, and so are unedited."""
        return self.incumbent_key in configured_keys and all(
            challenger.key in configured_keys for challenger in self.active_challengers.values()
        )

    def get_user_fraction(self, role: str) -> float:
        """Return the fraction of all users that the active challenger `role` serves."""
        return self.traffic_fractions[role] * self.enrolled_fraction

    def is_analysis_due(self, day: date) -> bool:
        """Return whether an interim analysis is due in a run of `day`."""
        return isinstance(self.phase, Running) and day > (self.last_analysis_day or self.phase.pre_period_end)
