"""The deployment state: the record of which releases serve. Servers poll it, and only `update_state` changes it."""

from datetime import date, datetime
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from dujour.core.settings import TrainingSettings
from dujour.deployment.arm import Arm
from dujour.deployment.experiment import AwaitingApproval, Ended, Experiment, Pending, format_message
from dujour.deployment.flat_format import FLAT_FORMATS, nest_state
from dujour.deployment.holdout import HOLDOUT, Holdout
from dujour.deployment.last_result import LastResult
from dujour.deployment.proposal import Proposal
from dujour.deployment.rollout import Canary, Holdback, Rollout, Steady
from dujour.deployment.validated_model import ValidatedModel
from dujour.deployment.variant import BASE_VARIANT
from dujour.registry.recipes import Recipe

_MAX_CHANGE_COUNT = 500


class ChampionSelection(StrEnum):
    """How another recipe becomes champion without `dujour promote`. It only advances, in the order of the members."""

    OFFLINE = "offline"  # By offline scores, since no feedback has been attributed to a served list.
    AWAITING_FEEDBACK = "awaiting_feedback"  # By A/B test, because of an operator's action or `expect_feedback`.
    ONLINE = "online"  # By A/B test, and feedback has arrived.


class DeploymentSnapshot(ValidatedModel):
    """The arms that a rollback restores."""

    champion: Arm
    similar: Arm | None


NotificationKind = Literal["promotion", "rollback", "stopped", "approval"]


class StateChange(ValidatedModel):
    """An entry of the change log."""

    at: datetime
    text: str
    notice: NotificationKind | None = None  # If it is set, the change is sent to the webhook.
    scenario: str | None = Field(None, exclude_if=lambda scenario: scenario is None)
    is_automatic_rollback: bool = Field(False, exclude_if=lambda is_automatic: not is_automatic)


def _check_experiment_fields(current: Experiment | None, ended: Experiment | None, scenario: str | None) -> None:
    """Raise ValueError unless both experiments belong to `scenario`, and only `ended` has ended."""
    if ended and not isinstance(ended.phase, Ended):
        raise ValueError(f"ended_experiment has the phase {ended.phase.name!r}")
    if current and isinstance(current.phase, Ended):
        raise ValueError("experiment has the phase 'ended'")
    for experiment in filter(None, (current, ended)):
        if experiment.scenario != scenario:
            raise ValueError(f"the experiment {experiment.id} has the scenario {experiment.scenario}, not {scenario}")


class ScenarioDeployment(ValidatedModel):
    """The variant that a scenario serves, and the experiments between its variants."""

    variant: str = BASE_VARIANT
    rollback_history: list[str] = []  # variant names, newest last
    experiment: Experiment | None = None
    ended_experiment: Experiment | None = None  # the experiment that ended last


class DeploymentState(ValidatedModel):
    """The deployed arms, with three state machines: `champion_selection`, `rollout` and `experiment.phase`."""

    format: Literal[4] = 4
    revision: NonNegativeInt = 0
    intervention_count: NonNegativeInt = 0  # manual promotions and rollbacks. It invalidates a run in progress.
    deleted_user_count: NonNegativeInt = 0  # When it changes, servers reload the list of deleted users.

    day: date | None = None  # with `batch` and `run`: the newest run that was applied
    batch: NonNegativeInt = 0
    run: str | None = None
    frozen_through: date | None = None  # Runs up to this day change nothing, because it was rolled back.

    champion: Arm | None = None
    champion_selection: ChampionSelection = ChampionSelection.OFFLINE
    rollout: Rollout = Steady()
    similar: Arm | None = None
    overridden_similar_name: str | None = None  # the value of `training.similar` whose recipe lost an experiment
    experiment: Experiment | None = None
    ended_experiment: Experiment | None = None  # the experiment that ended last
    scenarios: dict[str, ScenarioDeployment] = {}  # by name, for those that have had an experiment or a promotion

    rollback_history: list[DeploymentSnapshot] = []  # newest last
    denylist: dict[str, str] = {}  # recipe key -> why it is excluded from automatic selection
    last_results: dict[str, LastResult] = {}  # by the keys of `denylist`, for the recipes that tied or lost
    queued_names: list[str] = []  # for display: the recipes that awaited a test after the last run, in order
    proposals: list[Proposal] = []  # newest last
    tuning_count: NonNegativeInt = 0  # completed tuning runs, which number the proposals
    holdout: Holdout | None = None
    changes: list[StateChange] = []

    @model_validator(mode="before")
    @classmethod
    def _migrate_flat_format(cls, stored: Any) -> Any:
        return nest_state(stored) if isinstance(stored, dict) and stored.get("format") in FLAT_FORMATS else stored

    @model_validator(mode="after")
    def _check_rollout(self) -> Self:
        if self.champion is None:
            if self.rollout != Steady() or self.rollback_history:
                raise ValueError("rollout and rollback_history require a champion")
            return self
        previous = self.rollout.previous
        if previous and previous.recipe.name != self.champion.recipe.name:
            raise ValueError(f"rollout.previous ({previous}) must have the recipe of the champion ({self.champion})")
        if isinstance(self.rollout, Holdback | Canary) and not self.has_feedback:
            raise ValueError(f"the rollout {self.rollout.name!r} requires champion_selection 'online'")
        return self

    @model_validator(mode="after")
    def _check_experiments(self) -> Self:
        for scenario, deployment in self.scenarios.items():
            _check_experiment_fields(deployment.experiment, deployment.ended_experiment, scenario)
            if deployment.experiment and deployment.experiment.incumbent != deployment.variant:
                raise ValueError(f"the experiment of {scenario} must have the incumbent {deployment.variant!r}")
        _check_experiment_fields(self.experiment, self.ended_experiment, None)
        if self.experiment is None:
            return self
        if self.experiment.role not in self.arms:
            raise ValueError(f"experiment has no incumbent in the role {self.experiment.role!r}")
        if self.running_experiment and self.champion_selection is ChampionSelection.OFFLINE:
            raise ValueError("champion_selection 'offline' allows only a pending experiment")
        return self

    def disable_offline_selection(self) -> Self:
        """Return a copy in which offline scores no longer select the champion."""
        if self.champion_selection is not ChampionSelection.OFFLINE:
            return self
        return self.replace(champion_selection=ChampionSelection.AWAITING_FEEDBACK)

    def append_change(
        self,
        timestamp: datetime,
        message: str,
        notification_kind: NotificationKind | None = None,
        scenario: str | None = None,
    ) -> "DeploymentState":
        """Return a copy with `message` appended to the change log, which keeps its newest entries."""
        text = format_message(message, scenario)
        change = StateChange(at=timestamp, text=text, notice=notification_kind, scenario=scenario)
        return self.replace(changes=[*self.changes, change][-_MAX_CHANGE_COUNT:])

    def get_scenario(self, scenario: str) -> ScenarioDeployment:
        return self.scenarios.get(scenario) or ScenarioDeployment()

    def get_experiment(self, scenario: str | None) -> Experiment | None:
        """Return the experiment between the variants of `scenario`, or between recipes if `scenario` is None."""
        return self.get_scenario(scenario).experiment if scenario else self.experiment

    def get_running_experiment(self, scenario: str | None) -> Experiment | None:
        """Return the result of `get_experiment`, unless it is pending the first feedback."""
        experiment = self.get_experiment(scenario)
        return experiment if experiment and not isinstance(experiment.phase, Pending) else None

    def replace_in_scope(self, scenario: str | None, **fields: Any) -> Self:
        """Return a copy with `fields` replaced in the deployment of `scenario`, or at the top level if it is None."""
        if scenario is None:
            return self.replace(**fields)
        return self.replace(scenarios=self.scenarios | {scenario: self.get_scenario(scenario).replace(**fields)})

    def replace_experiment(self, experiment: Experiment) -> Self:
        """Return a copy in which `experiment` is the current one of its scenario, or of the recipes."""
        return self.replace_in_scope(experiment.scenario, experiment=experiment)

    @property
    def experiments(self) -> list[Experiment]:
        """The current experiments: the one between recipes, if any, and then those of the scenarios."""
        return list(filter(None, map(self.get_experiment, (None, *self.scenarios))))

    @property
    def last_ended_experiments(self) -> list[Experiment]:
        """The experiment between recipes that ended last, and that of each scenario."""
        scenario_experiments = [deployment.ended_experiment for deployment in self.scenarios.values()]
        return list(filter(None, (self.ended_experiment, *scenario_experiments)))

    @property
    def has_feedback(self) -> bool:
        """Whether any feedback has been attributed to a served list."""
        return self.champion_selection is ChampionSelection.ONLINE

    @property
    def arms(self) -> dict[str, Arm]:
        """The arm of each role that has one."""
        challengers = self.experiment.active_arms if self.experiment else {}
        holdout_arm = self.holdout.arm if self.holdout else None
        roles = {"champion": self.champion, **challengers, "similar": self.similar, HOLDOUT: holdout_arm}
        return {role: arm for role, arm in roles.items() if arm}

    @property
    def proposed_recipes(self) -> dict[str, Recipe]:
        """The recipes of `proposals`, by name."""
        return {proposal.recipe.name: proposal.recipe for proposal in self.proposals}

    @property
    def running_experiment(self) -> Experiment | None:
        """The experiment, unless it is pending the first feedback."""
        return self.get_running_experiment(None)

    @property
    def rollback_target(self) -> Arm | None:
        """The arm that serves if the champion's release fails."""
        return self.rollout.previous or (self.rollback_history[-1].champion if self.rollback_history else None)

    @property
    def version_labels(self) -> dict[str, int]:
        """The release number by label, for every release that a server keeps loaded."""
        previous_champion = self.rollback_history[-1].champion if self.rollback_history else None
        rollback_arms = {"previous": previous_champion, "standby": self.rollout.previous}
        return {role: arm.release for role, arm in (self.arms | rollback_arms).items() if arm}

    @property
    def promotion_rule_text(self) -> str:
        """A message that explains how the next champion is chosen."""
        if self.champion is None:
            return "No release is deployed: run `dujour run`."
        if self.experiment and isinstance(self.experiment.phase, AwaitingApproval):
            winner_name = self.experiment.challengers[self.experiment.phase.winner].name
            return f"{winner_name} has won, and awaits `dujour experiment approve`."
        if self.champion_selection is ChampionSelection.OFFLINE:
            return (
                "No feedback has a request_id yet, so a significant offline winner becomes champion, with no A/B test."
            )
        return "Another recipe becomes champion only by winning an A/B test, or by `dujour promote`."

    def get_similar_recipe_name(self, training: TrainingSettings) -> str:
        """Return `training.similar`, or the recipe that won an experiment against it, if that one is still trained."""
        if (
            self.similar
            and self.overridden_similar_name == training.similar
            and self.similar.recipe.name in (*training.recipes, *self.proposed_recipes)
        ):
            return self.similar.recipe.name
        return training.similar
