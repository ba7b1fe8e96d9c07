"""Batch inference for all users, from the features of the last run. Results are streamed as Arrow tables."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dujour.core.answers import RecommendationQuery
from dujour.core.context_values import parse_context
from dujour.core.errors import UnavailableError
from dujour.core.progress import track_progress
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import exclude_rows
from dujour.data.journal.interactions import Interaction
from dujour.features.offline_store import open_offline_day
from dujour.inference.embedding_alignment import build_vector_tables
from dujour.ranking.model_inputs import USER_COLUMNS, build_user_contexts
from dujour.recommend.catalog import Catalog
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.list_plan import plan_list
from dujour.recommend.request_path import iter_ruled_lists
from dujour.recommend.reranking import ListRules
from dujour.recommend.scenarios import resolve_scenario
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.slots import fill_slots
from dujour.recommend.user_context import build_history, build_request_context, get_history_features
from dujour.registry.releases import ReleaseRegistry

USER_BATCH_SIZE = 5000
ATTRIBUTE_BATCH_SIZE = 10 * USER_BATCH_SIZE
EMBEDDING_BATCH_SIZE = 20 * USER_BATCH_SIZE
_NO_RELEASE_ERROR = UnavailableError("The release is not loaded.", "Run `dujour run`, or see the message above.")


def _iter_user_batches(workspace: Workspace, context: ServingContext, columns: Collection[str]) -> Iterator[pa.Table]:
    """Yield the features of up to USER_BATCH_SIZE users at a time, excluding deleted users.

    Any of `columns` that an earlier version did not store is omitted.
    """
    offline_users = open_offline_day(workspace, "users", context.day)
    stored_columns = [name for name in offline_users.schema.names if name in columns]
    batches = offline_users.iter_batches(stored_columns, USER_BATCH_SIZE)
    batch_count = math.ceil(offline_users.row_count / USER_BATCH_SIZE)
    for batch in track_progress(batches, batch_count, "Computing lists"):
        users = context.user_exclusions.deleted_users.remove_rows(pa.table(batch))
        if len(users):
            yield users


def _build_result_table(
    deployed_model: DeployedModel, item_column: str, rows: list[tuple[Any, ...]], *extra_columns: str
) -> pa.Table:
    column_types = {"user_id": "string", "rank": "int64", item_column: "string", "score": "double"}
    column_types |= dict.fromkeys(extra_columns, "string")
    columns = list(zip(*rows, strict=True)) or [() for _ in column_types]
    table = pa.table(columns, pa.schema(column_types))
    return table.append_column("release", pa.repeat(deployed_model.release, len(table)))


def _append_attributes(catalog: Catalog, table: pa.Table) -> Iterator[pa.Table]:
    """Yield `table` with the `attributes` of each `place_id`, in slices, since attributes make its rows much wider."""
    if catalog.listed_attributes is None:
        yield table
        return
    rows = catalog.lookup_rows(table["place_id"])
    for start in range(0, max(1, len(table)), ATTRIBUTE_BATCH_SIZE):
        attributes = catalog.listed_attributes.take(rows[start : start + ATTRIBUTE_BATCH_SIZE])
        yield table.slice(start, ATTRIBUTE_BATCH_SIZE).append_column("attributes", attributes)


def _group_posted_interactions(context: ServingContext) -> dict[str, list[Interaction]]:
    """Return, by user id, the events that have been posted since the features were computed."""
    interactions: dict[str, list[Interaction]] = {}
    for user_id, interaction in context.journal.list_user_interactions():
        interactions.setdefault(user_id, []).append(interaction)
    return interactions


def iter_recommendations(
    workspace: Workspace, context: ServingContext, query: RecommendationQuery
) -> Iterator[pa.Table]:
    """Yield the champion's top `query.k` places for every user, for no particular time of day.

    The columns are `user_id`, `rank`, `place_id`, `score`, `source`, `release` and, if any place attribute is
    declared, the struct `attributes`. The scenario's promoted variant applies, without fatigue.

    Raises:
        UnavailableError: If the champion's release is not loaded.
        UsageError: If `query.filter`, `query.scenario` or `query.context` is invalid.
    """
    champion = context.roles["champion"]
    catalog = context.catalog
    if champion.arm is None:
        raise _NO_RELEASE_ERROR
    context_values = parse_context(query.context, context.settings.attributes, context.clock.zone)
    scenario = resolve_scenario(context, query.scenario, None)
    posted_interactions = _group_posted_interactions(context)
    columns = {"user_id", *get_history_features(context, with_visits=context.has_ranker)}
    for users in _iter_user_batches(workspace, context, columns):
        plans = []
        for stored_features in users.to_pylist():
            user_id = stored_features["user_id"]
            features = context.posted_rows.update_user_features(user_id, stored_features, context.settings)
            history = build_history(catalog, context.settings, features, posted_interactions.get(user_id, ()))
            request = build_request_context(catalog, history, user_id, query)._replace(context=context_values)
            plans.append(plan_list(catalog, scenario.compiled, request, ListRules(query.k)))
        rows = []
        # Without fatigue, every plan has the same rules.
        lists = iter_ruled_lists(champion.recommender, [plan.request for plan in plans], plans[0].rules)
        for plan, places in zip(plans, lists, strict=True):
            source = "model" if places.from_model else "fallback"
            scores = dict(zip(places.rows.tolist(), places.scores.tolist(), strict=True))
            if plan.slot_plan:
                scores = {slot.row: slot.score for slot in fill_slots(catalog, scores, plan.slot_plan)}
            for rank, (row, score) in enumerate(scores.items(), 1):
                rows.append((plan.request.user_id, rank, catalog.ids[row], score, source))
        yield from _append_attributes(catalog, _build_result_table(champion, "place_id", rows, "source"))


def iter_similar_users(workspace: Workspace, context: ServingContext, k: int) -> Iterator[pa.Table]:
    """Yield the `k` most similar users for every user with a like that is in the model's vocabulary.

    The columns are `user_id`, `rank`, `similar_user_id`, `score` and `release`.

    Raises:
        UnavailableError: If the release for similar users is not loaded.
    """
    deployed_model = context.roles["similar"]
    user_index = deployed_model.user_index
    if user_index is None:
        raise _NO_RELEASE_ERROR
    for users in _iter_user_batches(workspace, context, USER_COLUMNS):
        user_ids = users["user_id"].to_pylist()
        results = user_index.find_nearest(user_ids, build_user_contexts(users), k)
        rows = [
            (user_id, rank, user_index.ids[row], float(score))
            for user_id, neighbors in zip(user_ids, results, strict=True)
            if neighbors is not None
            for rank, (row, score) in enumerate(zip(neighbors.rows, neighbors.scores, strict=True), 1)
        ]
        yield _build_result_table(deployed_model, "similar_user_id", rows)


def _remove_excluded_rows(context: ServingContext, table: pa.Table) -> pa.Table:
    """Return the rows of a table of user embeddings or place embeddings that the API could list."""
    if "user_id" in table.column_names:
        hidden_ids = context.user_exclusions.find_hidden_ids(table["user_id"].to_pylist())
        return exclude_rows(table, "user_id", hidden_ids)
    eligible_rows = np.flatnonzero(context.catalog.exclusions.is_eligible)
    return table.filter(np.isin(context.catalog.lookup_rows(table["place_id"]), eligible_rows))


def iter_embeddings(workspace: Workspace, context: ServingContext) -> Iterator[pa.Table]:
    """Yield the user and place embeddings of the release for similar users.

    The columns are `kind`, `id`, `vector` and `release`.

    Raises:
        UnavailableError: If no release is deployed for similar users.
    """
    arm = context.state.similar
    if arm is None:
        raise _NO_RELEASE_ERROR
    release_directory = ReleaseRegistry(workspace).fetch_verified(arm.release)
    for view_name, view_table in build_vector_tables(release_directory, arm.release).items():
        table = _remove_excluded_rows(context, view_table).rename_columns(["id", "vector", "release"])
        table = table.add_column(0, "kind", pa.repeat(view_name.removesuffix("_vectors"), len(table)))
        for start in range(0, len(table), EMBEDDING_BATCH_SIZE):
            yield table.slice(start, EMBEDDING_BATCH_SIZE)
