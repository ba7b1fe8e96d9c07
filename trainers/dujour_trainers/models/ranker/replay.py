"""Replays a snapshot window as the API would have served it: features at its cutoff, and its events posted live."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf

from dujour.core.array_utils import EMPTY_INDICES
from dujour.core.exact_search import ExactSearch
from dujour.core.ragged_array import RaggedHistories
from dujour.data.journal.interactions import Interaction
from dujour.ranking.attributes.features import AttributeFeatures
from dujour.ranking.history import HISTORY_FEATURES, UserHistory, build_user_history
from dujour.ranking.index import RankingIndex
from dujour.ranking.model_inputs import InputBuilder, UserContext
from dujour.ranking.place_graph import PlaceGraph
from dujour.ranking.place_table import PlaceTable
from dujour.ranking.query import RankingQuery
from dujour.registry.artifacts import ModelInfo
from dujour.snapshot.layout import EVENTS_FILE, PLACES_FILE, USERS_FILE, read_snapshot_info
from dujour.storage.atomic_files import read_record
from dujour_trainers.data.dataset import TrainingCatalog, encode_categories
from dujour_trainers.models.ranker.attributes import ReplayedEvent, SnapshotAttributes, annotate_events


def build_place_graph(directory: Path, catalog: TrainingCatalog) -> PlaceGraph:
    """Count the place-to-place statistics of the users in the snapshot `directory`, with the indices of `catalog`."""
    users = pq.read_table(directory / USERS_FILE, columns=["liked", "liked_at", "visited"])
    return PlaceGraph.from_histories(
        likes=RaggedHistories.from_ids(users["liked"], catalog.place_ids),
        liked_at=pc.list_flatten(users["liked_at"]).to_numpy(),
        visits=RaggedHistories.from_ids(users["visited"], catalog.place_ids),
        as_of=read_snapshot_info(directory).as_of,
        place_count=catalog.size,
    )


class ReplayedRequest(NamedTuple):
    query: RankingQuery
    retrieved_rows: dict[
        str, np.ndarray
    ]  # each retriever's top rows, best first, among places that are new to the user


class ExportedRetriever:
    """A source's exported model, which has seen no event after the window's cutoff."""

    def __init__(self, model_directory: Path) -> None:
        self.vectors: np.ndarray = np.load(model_directory / "place_vectors.npy")
        self._info = read_record(model_directory / "model.json", ModelInfo)
        self._saved_model = tf.saved_model.load(str(model_directory))

    def encode_users(self, users: Sequence[UserContext], row_by_place_id: Mapping[str, int]) -> np.ndarray:
        """Return the query of each of `users`. `row_by_place_id` has the model's row of each place that they like."""
        input_builder = InputBuilder(self._info, row_by_place_id, ())
        tensors = input_builder.build_encode_tensors(input_builder.index_inputs(users), fixed_shape=False)
        return np.asarray(getattr(self._saved_model, self._info.encode_signature)(*tensors.values())["query"])


class WindowReplay:
    """The window in `directory`.

    `retrievers` has the models as of its cutoff, by name, if there are any. `graph` is its `build_place_graph`, if
    the caller has that already.
    """

    def __init__(
        self,
        directory: Path,
        catalog: TrainingCatalog,
        retrievers: Mapping[str, ExportedRetriever],
        attributes: SnapshotAttributes | None = None,
        graph: PlaceGraph | None = None,
    ) -> None:
        self.info = read_snapshot_info(directory)
        self._directory = directory
        self._retrievers = retrievers
        self._attributes = attributes
        features = pq.read_table(directory / PLACES_FILE)
        place_ids = features["place_id"].combine_chunks()
        self._regions = features["region"].to_numpy()
        is_eligible = features["open"].to_numpy() & ~features["private"].to_numpy()
        places = PlaceTable(
            features, is_eligible, {place_id: row for row, place_id in enumerate(place_ids.to_pylist())}
        )
        self._place_rows = encode_categories(catalog.place_ids, place_ids) - 1
        allowed_mask = np.append(is_eligible, False)[self._place_rows]
        self._searches = {name: ExactSearch(retriever.vectors, allowed_mask) for name, retriever in retrievers.items()}
        attribute_features = None
        if attributes:
            attribute_features = AttributeFeatures(
                attributes.build_artifacts(directory),
                attributes.read_places(directory, features["place_id"]),
                places.row_by_id,
                self._place_rows,
                is_eligible,
            )
        self.index = RankingIndex(
            places,
            self.info.as_of,
            self.info.timezone,
            graph or build_place_graph(directory, catalog),
            self._place_rows,
            {name: retriever.vectors for name, retriever in self._retrievers.items()},
            attribute_features,
        )

    def read_events(self) -> dict[str, list[ReplayedEvent]]:
        """Return each sampled user's events in the window, oldest first."""
        table = pq.read_table(self._directory / EVENTS_FILE)
        columns = (table[name].to_pylist() for name in ("place_id", "event", "rating", "occurred_at"))
        events = list(map(ReplayedEvent, *columns))
        annotate_events(events, table, self._directory)
        return {
            user_id: [event for _, event in rows]
            for user_id, rows in groupby(zip(table["user_id"].to_pylist(), events, strict=True), key=lambda row: row[0])
        }

    def read_user_features(self, user_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Return the features at the cutoff of those of `user_ids` that have any."""
        users = pq.read_table(
            self._directory / USERS_FILE,
            columns=["user_id", *HISTORY_FEATURES],
            filters=pc.field("user_id").isin(pa.array(user_ids, pa.string())),
        )
        features_by_user = {row["user_id"]: row for row in users.to_pylist()}
        if self._attributes:
            for row in self._attributes.read_users(self._directory, users["user_id"]).to_pylist():
                features_by_user[row["user_id"]] |= row
        return features_by_user

    def _get_regions(self, place_ids: Sequence[str]) -> list[str | None]:
        rows = self.index.places.find_rows(place_ids)
        return list(self._regions[rows[rows >= 0]])

    def build_history(self, features: Mapping[str, Any], events: Sequence[Interaction]) -> UserHistory:
        return build_user_history(features, events, self._get_regions, self.info.rating_scale, self.info.max_likes)

    def _map_model_rows(self, place_ids: Sequence[str]) -> dict[str, int]:
        """Return the model's row of each of `place_ids` that has one."""
        rows = self.index.places.find_rows(place_ids)
        model_rows = np.where(rows >= 0, self.index.model_rows[rows], -1).tolist()
        return {place_id: row for place_id, row in zip(place_ids, model_rows, strict=True) if row >= 0}

    def _search_unseen(
        self, name: str, embeddings: np.ndarray, seen_rows: Sequence[Sequence[int]], count: int
    ) -> list[np.ndarray]:
        """Return the top `count` rows of the retriever `name` for each embedding, except its `seen_rows`."""
        if not count:
            return [EMPTY_INDICES] * len(embeddings)
        return [self._place_rows[rows] for rows, _ in self._searches[name].search_top_k(embeddings, count, seen_rows)]

    def replay_requests(
        self,
        histories: Sequence[UserHistory],
        times: Sequence[float | None],
        candidate_count: int,
        contexts: Sequence[Mapping[str, Any]] = (),
    ) -> Iterator[ReplayedRequest]:
        """Yield the request of each of a batch of `histories`, with `candidate_count` rows from each retriever.

        `contexts` has each request's context, or is empty if none has one.
        """
        embeddings = {}
        results = {}
        has_likes = [False] * len(histories)
        if self._retrievers:
            users = [
                UserContext.from_history(history, time=time) for history, time in zip(histories, times, strict=True)
            ]
            row_by_place_id = self._map_model_rows(list({place_id for user in users for place_id in user.liked}))
            has_likes = [any(place_id in row_by_place_id for place_id in user.liked) for user in users]
            seen_rows = [list(self._map_model_rows(history.seen).values()) for history in histories]
            for name, retriever in self._retrievers.items():
                embeddings[name] = retriever.encode_users(users, row_by_place_id)
                results[name] = self._search_unseen(name, embeddings[name], seen_rows, candidate_count)
        for index, (history, time) in enumerate(zip(histories, times, strict=True)):
            names = list(self._retrievers) if has_likes[index] else []
            retriever_queries = {name: embeddings[name][index] for name in names}
            query = RankingQuery(
                self.index, history, time, None, retriever_queries, contexts[index] if contexts else {}
            )
            yield ReplayedRequest(query, {name: results[name][index] for name in names})
