"""Everything that the ranker reads about places: today's Feast features, joined to one release's artifacts."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dujour.ranking.attributes.features import AttributeFeatures
from dujour.ranking.place_graph import Adjacency, PlaceGraph
from dujour.ranking.place_table import AGGREGATE_FEATURES, PlaceTable

_MAX_REFERENCE_PLACES = 20_000


@dataclass(frozen=True)
class RetrieverVectors:
    """A retriever's place vectors by model row, whose last column is the prior, and their moments.

    The moments standardize a query's scores without reference to the other candidates of a request.
    """

    vectors: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, popularity: np.ndarray) -> "RetrieverVectors":
        """Compute the moments over the most popular rows, weighted by `popularity`."""
        vectors = np.ascontiguousarray(vectors, np.float32)
        rows = np.argsort(-popularity, kind="stable")[:_MAX_REFERENCE_PLACES]
        weights = popularity[rows] + np.float32(1e-9)
        weights /= weights.sum()
        mean = weights @ vectors[rows]
        deviations = vectors[rows] - mean
        return cls(vectors, mean, (deviations.T * weights) @ deviations)


class RankingIndex:
    """The inputs of the ranker that do not depend on the request. Places are addressed by their row in `places`.

    Args:
        places: The place features.
        as_of: The time of the place features, in epoch seconds.
        timezone: The zone of hours and weekdays.
        graph: The release's place-to-place statistics.
        place_rows: The row in `places` of each model row, or -1.
        retriever_vectors: Each retriever's place vectors by model row, by recipe name.
        attributes: The features of the team's own columns, if the release reads any.
    """

    def __init__(
        self,
        places: PlaceTable,
        as_of: float,
        timezone: str,
        graph: PlaceGraph,
        place_rows: np.ndarray,
        retriever_vectors: Mapping[str, np.ndarray],
        attributes: AttributeFeatures | None = None,
    ) -> None:
        self.attributes = attributes
        self.places = places
        self.as_of = as_of
        self.timezone = timezone
        self.graph = graph
        self._rows_by_graph_index = np.append(-1, place_rows)
        self.model_rows = np.full(len(places.regions) + 1, -1)  # The extra element absorbs the row -1.
        self.model_rows[place_rows] = np.arange(len(place_rows))
        popularity = np.append(places.aggregates[:, AGGREGATE_FEATURES.index("popularity")], np.float32(0))[place_rows]
        self.retrievers = {
            name: RetrieverVectors.from_vectors(vectors, popularity) for name, vectors in retriever_vectors.items()
        }

    def replace_places(
        self, places: PlaceTable, model_rows: np.ndarray, attributes: AttributeFeatures | None
    ) -> "RankingIndex":
        """Return a copy for `places`, which has the rows of `self.places` followed by new ones."""
        index = copy.copy(self)
        index.places = places
        index.model_rows = model_rows
        index.attributes = attributes
        return index

    def gather_edges(self, adjacency: Adjacency, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `adjacency.gather_edges` for `rows`, with the targets as rows, or as -1 if `places` lacks one."""
        targets, weights, edge_counts = adjacency.gather_edges(self.model_rows[rows] + 1)
        return self._rows_by_graph_index[targets], weights, edge_counts
