"""Loads the model and the user index of a release for serving."""

from typing import NamedTuple

from dujour.core.workspace import Workspace
from dujour.deployment.state import DeploymentState
from dujour.inference.backends import RemoteBackend, get_model_server_client
from dujour.inference.loaded_model import LoadedModel
from dujour.recommend.user_embeddings import UserEmbeddingIndex
from dujour.registry.releases import ReleaseRegistry


class LoadedRelease(NamedTuple):
    model: LoadedModel
    user_index: UserEmbeddingIndex | None


def load_release(
    workspace: Workspace,
    release: int,
    with_user_index: bool,
    cached: LoadedRelease | None = None,
    *,
    warm_up: bool = True,
) -> LoadedRelease:
    """Load the model of `release`, after verifying its files.

    Args:
        workspace: The workspace that holds the release.
        release: The release number.
        with_user_index: Whether to load the index for similar users too.
        cached: An earlier result for the same release, whose model and index are reused.
        warm_up: Whether to create the inference backend now, rather than on first use.
    """
    settings = workspace.settings.serving
    remote_backend = None
    if settings.model_server and not cached:
        get_model_server_client(settings.model_server).get_readiness(release)  # Raises if it failed to load there.
        remote_backend = RemoteBackend(settings.model_server, release, settings.deadline_ms / 1000)
    model = cached.model if cached else LoadedModel(ReleaseRegistry(workspace).fetch_verified(release), remote_backend)
    if warm_up:
        _ = model.backend
    user_index = cached.user_index if cached else None
    if with_user_index and not user_index:
        user_index = UserEmbeddingIndex.from_release(model, settings)
    return LoadedRelease(model, user_index)


def is_similar_users_model(state: DeploymentState, role: str) -> bool:
    """Return whether `role` is "similar", or an active challenger of that role."""
    if role == "similar":
        return True
    experiment = state.experiment
    return bool(experiment and role in experiment.active_challengers and experiment.role == "similar")
