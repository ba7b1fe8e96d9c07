"""Reads the deployment state from a workspace, and changes it by compare-and-swap."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dujour.core.workspace import Workspace
from dujour.deployment.experiment import Experiment
from dujour.deployment.state import DeploymentState
from dujour.registry.recipes import Recipe, load_configured_recipes
from dujour.storage.atomic_files import read_record
from dujour.storage.factory import get_store
from dujour.storage.replicated_record import RecordLostError, ReplicatedRecord


def read_ended_experiments(workspace: Workspace, state: DeploymentState) -> dict[str, Experiment]:
    """Return the ended experiments by id, oldest first."""
    paths = get_store(workspace).pull_path(workspace.paths.ended_experiments).glob("*.json")
    experiments = [*(read_record(path, Experiment) for path in paths), *state.last_ended_experiments]
    experiments.sort(key=lambda experiment: str(experiment.pre_period_end))
    return {experiment.id: experiment for experiment in experiments}


@contextmanager
def _suggest_rebuild() -> Iterator[None]:
    """Replace the hint of a `RecordLostError` with one that is specific to the state."""
    try:
        yield
    except RecordLostError as error:
        raise RecordLostError(
            error.cause,
            "Restore it from a backup. Otherwise `dujour promote RECIPE` starts a new state with that champion, "
            "without the running experiment, the denylist and the rollback history.",
        ) from None


def _open_record(workspace: Workspace) -> ReplicatedRecord[DeploymentState]:
    return ReplicatedRecord(workspace, workspace.paths.state, DeploymentState())


def read_state(workspace: Workspace) -> DeploymentState:
    """Return the state, which is empty until the first release is published.

    Raises:
        RecordLostError: If the state has been written, and neither its file nor its replica is intact.
    """
    record = _open_record(workspace)
    with _suggest_rebuild():
        state = record.read_record()
        store = get_store(workspace)
        if state is record.default and store.get_latest_number(workspace.paths.releases):
            state = record.read_record()  # The first release may have been published since the last read.
            if state is record.default:
                address = store.get_address(workspace.paths.state)
                raise RecordLostError(f"{address} is missing and has no replica, but the workspace has releases.")
    return state


def update_state(workspace: Workspace, transition: Callable[[DeploymentState], DeploymentState]) -> DeploymentState:
    """Apply `transition` by compare-and-swap, and return the new state. It is called again after a concurrent write."""

    def create_revision(old_state: DeploymentState) -> DeploymentState:
        new_state = transition(old_state)
        return old_state if new_state == old_state else new_state.replace(revision=old_state.revision + 1)

    read_state(workspace)  # This raises for a lost state, which must not be replaced by an empty one.
    return _open_record(workspace).update_record(create_revision)


def load_active_recipes(workspace: Workspace) -> dict[str, Recipe]:
    """Return the configured recipes, the proposals, and the tested ones that an upgrade removed from the defaults."""
    state = read_state(workspace)
    experiment = state.running_experiment
    if experiment is None or "recipes" in workspace.settings.training.model_fields_set:
        return load_configured_recipes(workspace) | state.proposed_recipes
    tested_names = {experiment.incumbent, *(arm.name for arm in experiment.active_challengers.values())}
    removed_names = [name for name in experiment.default_recipe_names if name in tested_names]
    return load_configured_recipes(workspace, removed_names) | state.proposed_recipes


def replace_lost_state(workspace: Workspace, state: DeploymentState) -> None:
    """Write `state`, unless another process has restored the lost one."""
    _open_record(workspace).create_record(state)
