"""Applies every transition of the deployment state, whether it comes from a run, an operator or a server."""

import logging
from collections.abc import Callable, Iterable

from dujour.core.base_model import compute_digest
from dujour.core.workspace import Workspace
from dujour.deployment import tf_serving_config
from dujour.deployment.experiment import Experiment
from dujour.deployment.state import DeploymentState, StateChange
from dujour.deployment.state_store import read_state, update_state
from dujour.deployment.webhook import WebhookMessage, send_notifications
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import create_file_lock
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)


def _sync_derived_artifacts(workspace: Workspace) -> None:
    """Update TensorFlow Serving's config and Feast's vectors to match the state.

    In a shared workspace, each API host maintains its own config.
    """
    from dujour.features.offline_store import read_online_state

    store = get_store(workspace)
    with store.acquire_lock(workspace.paths.derived_files_lock):
        state = read_state(workspace)
        if state.champion and not store.shared:
            with create_file_lock(workspace.paths.tf_serving_config):
                tf_serving_config.sync_config(workspace, state.version_labels)
        similar_arm = state.similar
        if similar_arm and read_online_state(workspace).vectors != similar_arm.release:
            from dujour.features.feast.repository import publish_vectors
            from dujour.inference.embedding_alignment import build_vector_tables

            release_directory = ReleaseRegistry(workspace).fetch_verified(similar_arm.release)
            tables = build_vector_tables(release_directory, similar_arm.release)
            publish_vectors(workspace, tables, similar_arm.day, similar_arm.release)


def _archive_experiments(workspace: Workspace, experiments: Iterable[Experiment]) -> None:
    for experiment in experiments:
        get_store(workspace).write_record(workspace.paths.ended_experiments / f"{experiment.id}.json", experiment)


def apply_transition(workspace: Workspace, transition: Callable[[DeploymentState], DeploymentState]) -> None:
    """Store the result of `transition`, log its changes, notify the webhook, and update the derived artifacts.

    `transition` is called again after a concurrent write.
    """
    new_changes: list[StateChange] = []

    def run_transition(old_state: DeploymentState) -> DeploymentState:
        nonlocal new_changes
        new_state = transition(old_state)
        new_changes = [
            change for change in new_state.changes if not any(change is old_change for old_change in old_state.changes)
        ]
        # The process that ended the previous experiment may have been killed before archiving it. The newly ended one
        # is archived only after the write, which may still conflict.
        kept_experiments = new_state.last_ended_experiments
        _archive_experiments(
            workspace, [ended for ended in old_state.last_ended_experiments if ended not in kept_experiments]
        )
        return new_state

    state = update_state(workspace, run_transition)
    _archive_experiments(workspace, state.last_ended_experiments)
    for change in new_changes:
        logger.info("%s", change.text)
    messages = [
        WebhookMessage(
            id=compute_digest([state.revision, change]),
            kind=change.notice,
            at=change.at,
            text=change.text,
            scenario=change.scenario,
        )
        for change in new_changes
        if change.notice
    ]
    send_notifications(workspace, messages)
    _sync_derived_artifacts(workspace)
