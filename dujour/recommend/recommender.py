"""Joins a model to a catalog, and holds the indexes that the stages of the request path need for that pair."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dujour.inference.loaded_model import LoadedModel
from dujour.inference.vector_index import VectorSearch
from dujour.ranking.attributes.features import AttributeArtifacts, AttributeFeatures
from dujour.ranking.history import UserHistory
from dujour.ranking.index import RankingIndex
from dujour.ranking.kernels import load_kernels
from dujour.ranking.place_graph import PlaceGraph
from dujour.ranking.query import RankingQuery
from dujour.recommend.candidates import SourceName
from dujour.recommend.catalog import Catalog
from dujour.recommend.filtered_search import FilteredSearch


class Retriever(NamedTuple):
    """One of a model's vector searches, over the eligible places."""

    search: VectorSearch
    columns: slice  # the columns of the model's query that belong to it


def _get_source_names(model: LoadedModel) -> list[str]:
    """Return the name of each of `model.sources`. Sources that `model.json` does not name are numbered."""
    if model.info.source_names:
        return model.info.source_names
    return [f"{SourceName.MODEL}{index + 1 if index else ''}" for index in range(len(model.sources))]


class Recommender:
    """One catalog with one model, or with the popularity fallback if `model` is None.

    The model may be older or newer than the catalog, so a place has a model row and a catalog row, and may lack either.

    Attributes:
        catalog_rows: The catalog row of each model row, or -1.
        model_rows: The model row of each catalog row, or -1. A new row of the catalog has that of its proxy.
        retrievers: The model's vector searches, by source name.
        ranking_index: The inputs of the model's features, or None if it reads none.
    """

    bypass_cache = False  # whether to run the network even if the release has a precomputed query embedding
    ranking_index: RankingIndex | None = None
    user_columns: Sequence[str] = ()  # the users' declared attributes and SQL features that the model reads

    def __init__(self, catalog: Catalog, model: LoadedModel | None) -> None:
        self.catalog = catalog
        self.model = model
        self._filtered_searches: dict[VectorSearch, FilteredSearch] = {}
        if not model:
            return
        self.catalog_rows = catalog.lookup_rows(model.place_ids)
        if np.array_equal(self.catalog_rows, np.arange(len(catalog.features))):
            # A request looks its places up in both, and one shared dict is then already in the CPU's cache.
            model.row_by_place_id = model.input_builder.row_by_place_id = catalog.rows
        # Arrays over the catalog get one extra element, which absorbs the row -1.
        self.model_rows = np.full(len(catalog.features) + 1, -1)
        self.model_rows[self.catalog_rows] = np.arange(len(self.catalog_rows))
        self._own_model_rows = self.model_rows  # without proxies
        self._create_retrievers(model)
        if model.info.features:
            self.ranking_index = self._build_ranking_index(model)

    def _create_retrievers(self, model: LoadedModel) -> None:
        self._is_eligible = np.append(self.catalog.is_eligible, False)[self.catalog_rows]
        self.retrievers = {
            name: Retriever(VectorSearch(source.vectors, self._is_eligible, source.index), source.columns)
            for name, source in zip(_get_source_names(model), model.sources, strict=True)
        }

    def _build_attribute_features(self) -> AttributeFeatures | None:
        catalog = self.catalog
        artifacts = self._attribute_artifacts
        return artifacts and AttributeFeatures(
            artifacts, catalog.features, catalog.rows, self.catalog_rows, catalog.is_eligible
        )

    def _build_ranking_index(self, model: LoadedModel) -> RankingIndex:
        cutoff = self.catalog.cutoff
        if cutoff is None:
            raise ValueError(f"The model in {model.directory} reads features, so `catalog.cutoff` must not be None.")
        self._attribute_artifacts = AttributeArtifacts.from_directory(model.directory)
        if self._attribute_artifacts:
            self.user_columns = self._attribute_artifacts.encodings.user_column_names
        ranking_index = RankingIndex(
            places=self.catalog.place_table,
            as_of=cutoff.as_of,
            timezone=cutoff.timezone,
            graph=PlaceGraph.from_directory(model.directory),
            place_rows=self.catalog_rows,
            retriever_vectors={name: self.retrievers[name].search.vectors for name in model.info.source_names},
            attributes=self._build_attribute_features(),
        )
        load_kernels()
        RankingQuery(ranking_index, UserHistory())  # Warm up: the first query builds the time zone's offset table.
        return ranking_index

    def replace_catalog(self, catalog: Catalog) -> "Recommender":
        """Return a recommender for `catalog`, which `update_catalog` has derived from this one's. No file is read."""
        if not self.model:
            return Recommender(catalog, None)
        recommender = copy.copy(self)
        recommender.catalog = catalog
        known_model_rows = self.model_rows[: len(catalog.features) - len(catalog.new_rows)]
        proxy_model_rows = np.append(known_model_rows, -1)[catalog.proxy_rows]
        recommender.model_rows = np.concatenate([known_model_rows, proxy_model_rows, [-1]])
        recommender._own_model_rows = np.concatenate([known_model_rows, np.full(len(catalog.new_rows) + 1, -1)])
        recommender._create_retrievers(self.model)
        recommender._filtered_searches = {}
        vars(recommender).pop("similarity_search", None)
        if self.ranking_index:
            recommender.ranking_index = self.ranking_index.replace_places(
                catalog.place_table, recommender.model_rows, recommender._build_attribute_features()
            )
        return recommender

    @cached_property
    def similarity_search(self) -> VectorSearch:
        """The cosine search over the eligible places. It requires a model."""
        assert self.model
        return VectorSearch(self.model.place_directions, self._is_eligible, self.model.direction_index)

    def get_filtered_search(self, search: VectorSearch) -> FilteredSearch:
        """Return the counterpart of one of the model's searches for requests with a filter, built on first use."""
        if search not in self._filtered_searches:
            self._filtered_searches[search] = FilteredSearch(search, self.catalog_rows, len(self.catalog.features))
        return self._filtered_searches[search]

    def find_model_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the model rows of the catalog `rows`, skipping places that are not in the model's vocabulary."""
        model_rows = self._own_model_rows[rows]
        return np.asarray(model_rows[model_rows >= 0])
