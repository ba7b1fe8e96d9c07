"""Reads Feast's online store, with a timeout."""

from collections.abc import Mapping, Sequence
from typing import Any

from feast import FeatureStore

from dujour.core.circuit_breaker import CircuitBreaker
from dujour.core.errors import DataValidationError, UnavailableError
from dujour.core.workspace import Workspace
from dujour.features.feast.adapter.base import STORE_ERRORS
from dujour.features.feast.adapter.encoding import decode_row, encode_entity_key
from dujour.features.feast.adapter.factory import open_online_store, select_active_store
from dujour.features.feast.registration import apply_definitions
from dujour.features.offline_lookup import OfflineUserLookup
from dujour.features.offline_store import ENTITY_COLUMNS, open_offline_day, read_online_state


def _encode_entity_keys(reference: str, join_keys: Sequence[str], entities: Mapping[Any, Sequence[str]]) -> list[bytes]:
    """Return the keys at which the feature `reference` is read. As in Feast, a single id is paired with every other."""
    for join_key in join_keys:
        if join_key not in entities:
            raise DataValidationError(
                f"The feature {reference} requires entity ids.", f"Pass them as `entities.{join_key}`."
            )
    id_lists = [list(entities[join_key]) for join_key in join_keys]
    row_count = max(map(len, id_lists))
    if any(len(ids) not in (1, row_count) for ids in id_lists):
        raise DataValidationError(
            f"The feature {reference} pairs `entities.user_id` with `entities.place_id`, and their lengths differ.",
            "Pass lists of equal length, or a single id in one of them.",
        )
    rows = zip(*(ids * row_count if len(ids) == 1 else ids for ids in id_lists), strict=True)
    return [encode_entity_key(dict(zip(join_keys, row, strict=True))) for row in rows]


class OnlineFeatureReader:
    """Reads features behind a circuit breaker, with `serving.deadline_ms` as the timeout."""

    def __init__(self, workspace: Workspace) -> None:
        apply_definitions(workspace, keep_store=True)
        store = FeatureStore(str(workspace.paths.feature_repo))
        # The team's own views can be read too, if they have dujour's keys.
        self._views = {
            view.name: view
            for view in store.list_feature_views()
            if view.online and view.join_keys and set(view.join_keys) <= set(ENTITY_COLUMNS.values())
        }
        self._join_keys = {name: view.join_keys for name, view in self._views.items()}
        self._services = {service.name: service for service in store.list_feature_services()}
        timeout_seconds = workspace.settings.serving.deadline_ms / 1000
        self._online_store = open_online_store(select_active_store(workspace), timeout_seconds)
        self._breaker = CircuitBreaker("The online feature store", *STORE_ERRORS)
        day = read_online_state(workspace).day
        self._offline_users = OfflineUserLookup(open_offline_day(workspace, "users", day)) if day else None

    def read_features(self, view: str, ids: Sequence[str], features: Sequence[str]) -> list[dict[str, Any]]:
        """Return the non-null values of `features` in `view`, which has one key column, for each of `ids`.

        Raises:
            UnavailableError: If the store fails or times out.
        """
        [join_key] = self._join_keys[view]
        return self._read_rows(view, [encode_entity_key({join_key: entity_id}) for entity_id in ids], features)

    def _read_rows(self, view: str, entity_keys: Sequence[bytes], features: Sequence[str]) -> list[dict[str, Any]]:
        try:
            with self._breaker.guard_call():
                rows = self._online_store.read_rows(view, entity_keys, features)
        except STORE_ERRORS as error:
            # Only the type is reported, because a Redis error quotes the command, which contains a user id.
            raise UnavailableError(f"The online feature store cannot be read ({type(error).__name__}).") from None
        return [decode_row(row) for row in rows]

    def read_user(self, user_id: str, features: Sequence[str]) -> tuple[dict[str, Any], bool]:
        """Return the values of `features` for `user_id`, and whether the online store responded correctly.

        `features` may include the columns of SQL views. Those that the day lacks are omitted.
        If the store is unreachable or has lost the user, the values come from the day's offline file.
        """
        try:
            [values] = self.read_features("users", [user_id], features)
            is_reachable = True
        except UnavailableError:
            values = {}
            is_reachable = False
        if values or self._offline_users is None:
            return values, is_reachable
        offline_values = self._offline_users.read_user(user_id, features)
        return offline_values, is_reachable and not offline_values

    def _list_service_references(self, service: str) -> list[str]:
        if service not in self._services:
            raise DataValidationError(
                f"Unknown feature service {service!r}.", f"The services are: {', '.join(self._services)}."
            )
        views = self._services[service].feature_view_projections
        return [f"{view.name}:{feature.name}" for view in views for feature in view.features]

    def lookup_features(
        self, references: Sequence[str], service: str | None, entities: Mapping[Any, Sequence[str]]
    ) -> dict[str, list[Any]]:
        """Return, for each `view:feature` reference, one value per entity of that view. A missing value is None.

        Args:
            references: Features in the form `view:feature`.
            service: The name of a feature service whose features are added to `references`, or None.
            entities: The entity ids, by join key. A view with both keys pairs them by index.

        Raises:
            DataValidationError: If a feature or the service is unknown, or `entities` lacks a view's join key.
        """
        view_by_reference = {
            f"{view_name}:{feature.name}": view_name
            for view_name, view in self._views.items()
            for feature in view.features
        }
        service_references = self._list_service_references(service) if service else []
        features_by_view: dict[str, list[str]] = {}
        for reference in dict.fromkeys([*references, *service_references]):
            if reference not in view_by_reference:
                raise DataValidationError(
                    f"Unknown feature {reference!r}.", f"The features are: {', '.join(view_by_reference)}."
                )
            view_name = view_by_reference[reference]
            features_by_view.setdefault(view_name, []).append(reference.partition(":")[2])
        values_by_reference = {}
        for view_name, features in features_by_view.items():
            entity_keys = _encode_entity_keys(f"{view_name}:{features[0]}", self._join_keys[view_name], entities)
            rows = self._read_rows(view_name, entity_keys, features)
            for feature in features:
                values_by_reference[f"{view_name}:{feature}"] = [row.get(feature) for row in rows]
        return values_by_reference
