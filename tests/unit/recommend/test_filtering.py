"""Tests filters, popularity ranking and the Faiss index on synthetic catalogs and vectors."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.answers import RecommendationQuery
from dujour.inference import vector_index
from dujour.ranking.history import UserHistory
from dujour.recommend.candidates import CandidateScope
from dujour.recommend.catalog import Catalog
from dujour.recommend.filtered_search import FilteredSearch
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import iter_lists
from dujour.recommend.row_sets import RowSet
from dujour.recommend.user_context import build_request_context

PLACE_COUNT = 400
_rng = np.random.default_rng(0)
PLACES = [
    {
        "place_id": str(row),
        "name": None,
        "category": _rng.choice(["Cafe", "cafe|Bar", "bar", "Clinic|cafe", None]),
        "region": _rng.choice(["north", "south", None]),
        "kind": _rng.choice(["venue", "advert"]),
        "lat": None if row % 10 == 0 else _rng.uniform(59.9, 60.1),
        "lon": (_rng.uniform(179.8, 180.2) + 180) % 360 - 180,  # either side of the date line
        "visitors": row,
        "visitors_28d": row % 50,
        "open": row % 7 > 0,
        "private": row % 11 == 0,
    }
    for row in range(PLACE_COUNT)
]
CATALOG = replace(Catalog.from_table(pa.Table.from_pylist(PLACES)), barred_categories=["clinic"])
ORIGIN = {"lat": 60, "lon": 180}


def compute_distance_km(place):
    """Return the equirectangular distance from ORIGIN to `place`, which is within a few metres at this range."""
    if place["lat"] is None:
        return math.inf
    east = (place["lon"] % 360 - 180) * math.cos(math.radians((place["lat"] + 60) / 2))
    return math.hypot(place["lat"] - 60, east) * math.pi / 180 * 6371


def is_filter_match(place, filters):
    categories = set((place["category"] or "").lower().split("|"))
    return (
        place["open"]
        and not place["private"]
        and "clinic" not in categories
        and (not filters.category or categories & {category.lower() for category in filters.category})
        and (not filters.region or place["region"] in filters.region)
        and (not filters.kind or place["kind"] in filters.kind)
        and (not filters.filter or place["visitors"] % 3 == 0)
        and (filters.allow is None or place["place_id"] in filters.allow)
        and (not filters.radius_km or compute_distance_km(place) <= filters.radius_km)
    )


PLACE_IDS_STRATEGY = st.lists(st.integers(0, PLACE_COUNT + 5).map(str), max_size=200)
FILTERS_STRATEGY = st.builds(
    lambda location, **other_filters: RecommendationQuery(**location, **other_filters),
    st.sampled_from([{}, ORIGIN, ORIGIN | {"radius_km": 3}, ORIGIN | {"radius_km": 9}]),
    category=st.lists(st.sampled_from(["cafe", "BAR", "clinic", "zoo"]), max_size=2),
    region=st.lists(st.sampled_from(["north", "south"]), max_size=1),
    kind=st.lists(st.sampled_from(["venue"]), max_size=1),
    allow=st.none() | PLACE_IDS_STRATEGY,
    filter=st.sampled_from([None, "visitors % 3 = 0"]),
)


@pytest.mark.parametrize("k", [5, 1000])
@given(FILTERS_STRATEGY, PLACE_IDS_STRATEGY, st.sampled_from([None, "north"]))
def test_recommend_applies_all_filters_and_fills_list(k, filters, seen, region):
    request = build_request_context(CATALOG, UserHistory(seen=seen, home_region=region), query=filters)
    [ranked_list] = iter_lists(Recommender(CATALOG, None), [request], k)
    expected = {
        row for row, place in enumerate(PLACES) if is_filter_match(place, filters) and place["place_id"] not in seen
    }
    assert set(ranked_list.rows) <= expected
    assert len(set(ranked_list.rows)) == len(ranked_list.rows) == min(k, len(expected))
    assert ranked_list.scores.tolist() == sorted(ranked_list.scores, reverse=True)


@given(FILTERS_STRATEGY, PLACE_IDS_STRATEGY, st.sampled_from([None, "north"]))
def test_popularity_in_scope_matches_full_scan(filters, seen, region):
    scope = build_request_context(CATALOG, UserHistory(seen=seen), query=filters).scope
    all_scores = dict(zip(*CATALOG.popularity.rank_places(PLACE_COUNT, CandidateScope(), region), strict=True))
    expected_rows = [row for row in all_scores if is_filter_match(PLACES[row], filters) and str(row) not in seen]
    assert CATALOG.popularity.rank_places(5, scope, region).rows.tolist() == expected_rows[:5]


@pytest.mark.parametrize("subset_size", [3, 60])
def test_filter_far_from_position_gives_full_list(monkeypatch, subset_size):
    monkeypatch.setattr("dujour.recommend.popularity.MAX_SCANNED_SCOPE_ROWS", 10)
    monkeypatch.setattr("dujour.recommend.popularity._POPULAR_SUBSET_SIZE", subset_size)
    catalog = replace(CATALOG)  # It has an empty filter cache.
    query = RecommendationQuery(filter="lat > 60", lat=59.7, lon=180)
    scope = build_request_context(catalog, UserHistory(), query=query).scope
    places = [PLACES[row] for row in catalog.popularity.rank_nearby_places(5, scope, query.point).rows]
    assert len(places) == 5
    assert all(place["lat"] > 60 and place["visitors_28d"] > 30 for place in places)


def test_recommend_returns_nearby_popular_places_for_new_user():
    request = build_request_context(CATALOG, UserHistory(), query=RecommendationQuery(**ORIGIN))
    [ranked_list] = iter_lists(Recommender(CATALOG, None), [request], 5)
    assert max(compute_distance_km(PLACES[row]) for row in ranked_list.rows) < 4
    assert np.mean([PLACES[row]["visitors_28d"] for row in ranked_list.rows]) > 25


def test_approximate_search_matches_exact_search(indexed_vectors, tmp_path):
    vectors, large_index, _ = indexed_vectors
    rng = np.random.default_rng(0)
    assert vector_index.build_index(vectors[:1000], vectors, tmp_path / "small") == 1
    assert vector_index.load_index(tmp_path / "small") is None
    queries = vectors[:100]
    rare_mask = np.arange(40_000) % 4000 == 0
    for allowed, k, excluded_count in ((rng.random(40_000) < 0.7, 10, 1), (~rare_mask, 100, 300), (rare_mask, 20, 0)):
        exact_search, approximate_search = (
            vector_index.VectorSearch(vectors, allowed, index) for index in (None, large_index)
        )
        excluded_rows = [
            result.rows[:excluded_count].tolist() for result in exact_search.search_top_k(queries, 300, [[]] * 100)
        ]
        pairs = zip(
            exact_search.search_top_k(queries, k, excluded_rows),
            approximate_search.search_top_k(queries, k, excluded_rows),
            strict=True,
        )
        assert (
            np.mean([len({*expected.rows} & {*actual.rows}) / len(expected.rows) for expected, actual in pairs]) >= 0.98
        )


@pytest.fixture(scope="module")
def indexed_vectors(tmp_path_factory):
    """Return 40,000 vectors in 300 clusters, their Faiss index, and the cluster of each."""
    rng = np.random.default_rng(0)
    clusters = rng.integers(300, size=40_000)
    vectors = (rng.normal(size=(300, 16))[clusters] + rng.normal(0, 0.3, (40_000, 16))).astype("f4")
    path = tmp_path_factory.mktemp("index") / "large"
    assert 0.98 <= vector_index.build_index(vectors, vectors, path) <= 1
    return vectors, vector_index.load_index(path), clusters


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("follows_clusters", [True, False])
@pytest.mark.parametrize("fraction", [0, 0.0001, 0.02, 0.2, 0.5, 1])
def test_filtered_search_is_full_and_matches_exact_search(indexed_vectors, fraction, follows_clusters, has_index):
    vectors, index, clusters = indexed_vectors
    rng = np.random.default_rng(1)
    is_eligible = rng.random(len(vectors)) < 0.9
    is_match = (clusters / 300 if follows_clusters else rng.random(len(vectors))) < fraction
    catalog_size = len(vectors) + 100  # The catalog has another order, and places that the model lacks.
    catalog_rows = rng.permutation(catalog_size)
    allowed_rows = RowSet(np.sort(catalog_rows[np.append(is_match, [True] * 100)]), catalog_size)
    search = vector_index.VectorSearch(vectors, is_eligible, index if has_index else None)
    filtered_search = FilteredSearch(search, catalog_rows[: len(vectors)], catalog_size)
    matching_rows = np.flatnonzero(is_match & is_eligible)
    hits = []
    for query in vectors[:30]:
        ranked_rows = matching_rows[np.argsort(-vectors[matching_rows] @ query)]
        rows = filtered_search.search_top_k(query, 10, allowed_rows, ranked_rows[:2].tolist()).rows
        assert len(set(rows)) == len(ranked_rows[2:12])
        assert np.isin(rows, ranked_rows[2:]).all()
        hits.extend(np.isin(rows, ranked_rows[2:12]))
    assert sum(hits) >= 0.98 * len(hits)


@pytest.mark.parametrize("excludes_top_rows", [True, False])
def test_searches_are_full_with_more_exclusions_than_they_overfetch(indexed_vectors, excludes_top_rows):
    vectors, index, _ = indexed_vectors
    all_rows = np.arange(len(vectors))
    search = vector_index.VectorSearch(vectors, np.ones(len(vectors), bool), index)
    filtered_search = FilteredSearch(search, all_rows, len(vectors))
    hits = []
    for seed, query in enumerate(vectors[:10]):
        ranked_rows = np.argsort(-vectors @ query)
        excluded_rows = (ranked_rows if excludes_top_rows else np.random.default_rng(seed).permutation(all_rows))[
            :30_000
        ]
        retained_rows = ranked_rows[~np.isin(ranked_rows, excluded_rows)]
        [result] = search.search_top_k(query[None], 10, [excluded_rows])
        filtered_result = filtered_search.search_top_k(query, 10, RowSet(all_rows[::2], len(vectors)), excluded_rows)
        for rows, expected_rows in (
            (result.rows, retained_rows),
            (filtered_result.rows, retained_rows[retained_rows % 2 == 0]),
        ):
            assert len(set(rows).intersection(expected_rows)) == 10
            hits.extend(np.isin(rows, expected_rows[:10]))
    assert np.mean(hits) >= 0.98


@given(FILTERS_STRATEGY, st.integers(0, PLACE_COUNT), st.sampled_from([None, "north"]))
def test_popularity_with_more_exclusions_than_it_overfetches_is_unchanged(filters, seen_count, region):
    seen = [str(row) for row in np.argsort(-CATALOG.popularity.scores)[:seen_count]]
    scope = build_request_context(CATALOG, UserHistory(seen=seen), query=filters).scope
    expected_rows = CATALOG.popularity.rank_places(5, scope, region).rows
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("dujour.core.exact_search.MAX_OVERFETCH_COUNT", 3)
        assert CATALOG.popularity.rank_places(5, scope, region).rows.tolist() == expected_rows.tolist()
