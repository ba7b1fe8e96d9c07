"""Loads a ServingContext from a workspace, and replaces it atomically when the workspace changes."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import date

import numpy as np

from dujour.core.errors import DujourError, UnavailableError
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers, read_deleted_users
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.deployment.arm import Arm
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.offline_store import OnlineStoreState, read_online_state
from dujour.features.private_places import read_served_places
from dujour.inference.backends import get_model_server_client
from dujour.inference.loaded_model import LoadedModel
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.catalog_updates import OpeningPeriods, read_bids
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.exclusions import UserExclusions, read_undiscoverable_ids
from dujour.recommend.live_updates import LiveUpdates
from dujour.recommend.posted_row_cache import PostedRowCache
from dujour.recommend.recommender import Recommender
from dujour.recommend.release_loading import LoadedRelease, is_similar_users_model, load_release
from dujour.recommend.scenario_reloading import ScenarioReloader
from dujour.recommend.serving_context import ServingContext, exclude_hidden_users
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

RETRY_SECONDS = 30
BASE_ROLES = ("champion", "challenger", "similar", "standby")  # Every context has these, even without a release.


class ContextLoader:
    """Keeps a ServingContext in sync with a workspace.

    Only one thread may call `refresh_context`. Any may call `apply_posted_rows`, or read `context`.
    """

    def __init__(
        self, workspace: Workspace, select_roles: Callable[[DeploymentState], Collection[str]] | None = None
    ) -> None:
        """`select_roles` restricts the roles to load and skips the warm-up, for a command that makes one request."""
        self._workspace = workspace
        self._select_roles = select_roles
        self.deleted_users = DeletedUsers()
        self._deleted_user_count = 0
        self.current_context: ServingContext | None = None
        self._loaded_releases: dict[int, LoadedRelease] = {}
        self._recommenders: list[Recommender] = []  # Roles that have the same release share one.
        self._scenario_reloader = ScenarioReloader(workspace)
        self._version: object = None
        self._online_state = OnlineStoreState()
        timeout_seconds = workspace.settings.serving.deadline_ms / 1000
        self._journal = open_journal(workspace, durable=False, timeout_seconds=timeout_seconds)
        # A second connection, so that a long read of posted rows or visitor counts blocks no user's request.
        self.catalog_journal = open_journal(workspace, durable=False, timeout_seconds=timeout_seconds)
        self.posted_rows = PostedRowCache(self.catalog_journal)
        self._live_updates = LiveUpdates(self.posted_rows, warm_up=not select_roles)
        self._swap_lock = threading.Lock()  # held while a context is derived from the current one, or replaces it
        self._catalog_expires_at = math.inf  # a Unix timestamp
        self._retry_at = math.inf  # on the monotonic clock

    @property
    def context(self) -> ServingContext:
        """The current context. Raises UnavailableError if none has been loaded."""
        if self.current_context is None:
            raise UnavailableError(
                "The workspace's features are not loaded.",
                "Run `dujour run`. If a run has completed, see the server's log.",
            )
        return self.current_context

    def _publish_context(self, context: ServingContext) -> None:
        """Make `context` the current one. For a server, the latest valid scenarios are first compiled on it."""
        self.current_context = context if self._select_roles else self._scenario_reloader.attach_scenarios(context)

    def _get_or_create_recommender(self, catalog: Catalog, model: LoadedModel) -> Recommender:
        self._recommenders = [recommender for recommender in self._recommenders if recommender.catalog is catalog]
        for recommender in self._recommenders:
            if recommender.model is model:
                return recommender
        self._recommenders.append(Recommender(catalog, model))
        return self._recommenders[-1]

    def _load_role(
        self, arm: Arm, role: str, state: DeploymentState, catalog: Catalog, exclusions: UserExclusions
    ) -> DeployedModel:
        cached = self._loaded_releases.get(arm.release)
        loaded_release = load_release(
            self._workspace, arm.release, is_similar_users_model(state, role), cached, warm_up=not self._select_roles
        )
        self._loaded_releases[arm.release] = loaded_release
        recommender = self._get_or_create_recommender(catalog, loaded_release.model)
        if role == "similar":
            _ = recommender.similarity_search  # Load its index before the first request.
        return DeployedModel(arm, recommender, exclude_hidden_users(loaded_release.user_index, exclusions))

    def _load_roles(
        self, state: DeploymentState, catalog: Catalog, exclusions: UserExclusions
    ) -> dict[str, DeployedModel]:
        """Return the model of each role. A role whose release fails to load gets the popularity fallback."""
        arms = state.arms | ({"standby": state.rollback_target} if state.rollback_target else {})
        models_by_role = {role: DeployedModel(None, Recommender(catalog, None), None) for role in (*BASE_ROLES, *arms)}
        selected_roles = self._select_roles(state) if self._select_roles else arms
        for role in selected_roles:
            arm = arms.get(role)
            if arm is None:
                continue
            try:
                models_by_role[role] = self._load_role(arm, role, state, catalog, exclusions)
            except Exception as error:
                logger.error("Cannot load %s. %s", arm, error)
                self._retry_at = time.monotonic() + RETRY_SECONDS
        releases_in_use = [model.arm.release for model in models_by_role.values() if model.arm]
        self._loaded_releases = {release: self._loaded_releases[release] for release in releases_in_use}
        self._recommenders = [model.recommender for model in models_by_role.values() if model.arm]
        return models_by_role

    def _load_catalog(self, log: EventLog, online_state: OnlineStoreState, day: date, now: float) -> Catalog:
        """Return the current catalog, or a new one if the features or the set of open places have changed."""
        barred_categories = self._workspace.settings.serving.barred_categories
        cached_catalog = None
        if self.current_context and self._online_state == online_state.replace(vectors=None):
            cached_catalog = self.current_context.catalog.base or self.current_context.catalog
        base_catalog = cached_catalog or Catalog.from_table(read_served_places(self._workspace, online_state, day, log))
        opening_periods = OpeningPeriods.from_files(log.fetch_table_files("places"), base_catalog)
        is_open = opening_periods.compute_open_mask(now, base_catalog)
        self._catalog_expires_at = opening_periods.find_next_change(now)
        if cached_catalog and np.array_equal(cached_catalog.is_open, is_open):
            return cached_catalog
        clock = self._workspace.clock
        cutoff = FeatureCutoff(clock.get_day_end(day).timestamp(), clock.zone.key)
        catalog = Catalog(
            base_catalog.features, is_open, barred_categories, cutoff, self._workspace.settings.attributes.places
        )
        if not self._select_roles:
            catalog.warm_up()
        for category in barred_categories:
            if category.strip().casefold() not in catalog.attributes.posting_lists["category"]:
                logger.warning("`serving.barred_categories` has %r, and no place has that category.", category)
        return catalog

    def _is_model_server_pending(self, state: DeploymentState) -> bool:
        """Return whether the model server is still loading a new release of `state`, or cannot report its status."""
        address = self._workspace.settings.serving.model_server
        if not address:
            return False
        for arm in state.arms.values():
            if arm.release in self._loaded_releases:
                continue
            with suppress(DujourError):  # The release failed to load there, which `load_release` reports.
                if get_model_server_client(address).get_readiness(arm.release) != "available":
                    return True
        return False

    def _apply_user_deletions(self, deleted_user_count: int) -> None:
        """Exclude deleted users from the current context. This runs first, so it applies even if the reload fails."""
        self.deleted_users = read_deleted_users(self._workspace)
        with self._swap_lock:
            context = self.current_context
            if context:
                exclusions = replace(context.user_exclusions, deleted_users=self.deleted_users)
                self.current_context = replace(context, user_exclusions=exclusions)
                self.current_context = context.replace_user_exclusions(exclusions)
        self._deleted_user_count = deleted_user_count

    def _prefetch_releases(self, state: DeploymentState) -> None:
        """Download the releases of `state` that are not loaded. If this raises, the current context keeps serving."""
        for release in set(state.version_labels.values()) - self._loaded_releases.keys():
            get_store(self._workspace).pull_path(ReleaseRegistry(self._workspace).get_path(release))

    def apply_posted_rows(self) -> None:
        """Swap in a context with the places and users that were posted since the last call.

        Raises:
            UnavailableError: If the journal cannot be read.
        """
        with self._swap_lock:
            if self.current_context:
                context = self._live_updates.update_context(self.current_context)
                if context is not self.current_context:
                    self._publish_context(context)

    def refresh_context(self) -> bool:
        """Load whatever has changed in the workspace, then swap in the new context. Return whether it was swapped."""
        workspace = self._workspace
        if self._scenario_reloader.poll_settings() and self.current_context:
            with self._swap_lock:
                self._publish_context(self.context)
        state = read_state(workspace)
        online_state = read_online_state(workspace)
        if state.deleted_user_count != self._deleted_user_count:
            self._apply_user_deletions(state.deleted_user_count)
        previous = self.current_context
        if (
            previous
            and previous.state.champion
            and state.revision != previous.state.revision
            and self._is_model_server_pending(state)
        ):
            state = previous.state

        now = workspace.clock.now().timestamp()
        feature_state = online_state.replace(vectors=None)
        latest_batch = get_store(workspace).get_latest_number(workspace.paths.log_batches)
        version = (state.revision, feature_state, latest_batch)
        is_current = version == self._version and now < self._catalog_expires_at and time.monotonic() < self._retry_at
        if online_state.day is None or is_current:
            return False

        self._retry_at = math.inf
        self._version = None
        if not self._select_roles:
            self._prefetch_releases(state)
        log = EventLog.open(workspace)
        catalog = self._load_catalog(log, online_state, online_state.day, now)
        exclusions = UserExclusions(self.deleted_users, read_undiscoverable_ids(log.fetch_table_files("users")))
        models_by_role = self._load_roles(state, catalog, exclusions)
        if previous and feature_state == self._online_state:
            feature_reader = previous.features
        else:
            feature_reader = OnlineFeatureReader(workspace)
        context = ServingContext(
            settings=workspace.settings,
            state=state,
            day=online_state.day,
            catalog=catalog,
            features=feature_reader,
            journal=self._journal,
            roles=models_by_role,
            bids=read_bids(log.fetch_table_files("places"), catalog),
            clock=workspace.clock,
            user_exclusions=exclusions,
            posted_rows=self.posted_rows,
        )
        with self._swap_lock:
            self._publish_context(self._live_updates.initialize_context(context, log))
        self._version = version
        self._online_state = feature_state
        return True
