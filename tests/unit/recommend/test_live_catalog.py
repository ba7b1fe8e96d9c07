"""Tests catalog updates against a catalog built from scratch, the choice of proxies, and the search by name."""

import unicodedata
import zlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.answers import PlaceFilters
from dujour.core.columns import AttributeType
from dujour.recommend.catalog import Catalog
from dujour.recommend.filtering import build_scope
from dujour.recommend.live_catalog import update_catalog
from dujour.recommend.place_search import search_place_rows
from dujour.recommend.proxy_places import find_proxy_rows

POSTED_SCHEMA = pa.schema(
    dict.fromkeys(("place_id", "name", "category", "region", "kind"), "string")
    | dict.fromkeys(("lat", "lon", "price"), "double")
    | {"open": "bool"}
)
FEATURE_SCHEMA = pa.schema([*POSTED_SCHEMA, ("private", "bool"), ("visitors", "int64"), ("visitors_28d", "int64")])

PLACES = st.fixed_dictionaries(
    {
        "place_id": st.sampled_from("abcdef"),
        "name": st.sampled_from([None, "Cafe", "Bar"]),
        "category": st.sampled_from([None, "x", "x|Y", "z"]),
        "region": st.sampled_from([None, "north", "south"]),
        "lat": st.sampled_from([None, 1.0, 2.0]),
        "lon": st.just(0.0),
        "price": st.sampled_from([None, 1.0, 3.0]),
        "open": st.booleans(),
    }
)
PLACE_LISTS = st.lists(PLACES, min_size=1, max_size=4, unique_by=lambda place: place["place_id"])


def build_catalog(places):
    defaults = {"open": True, "private": False, "visitors": 1, "visitors_28d": 1}
    features = pa.Table.from_pylist([defaults | place for place in places], FEATURE_SCHEMA)
    return replace(Catalog.from_table(features, ["z"]), attribute_types={"price": AttributeType.NUMBER})


def test_barred_place_stays_barred_until_posted_row_has_another_category():
    catalog = build_catalog([{"place_id": "a", "category": "z"}])
    for category, expected in ((None, False), ("x", True), (None, False)):
        place = {"place_id": "a", "category": category, "open": True}
        catalog, _ = update_catalog(catalog, pa.Table.from_pylist([place], POSTED_SCHEMA))
        assert catalog.is_eligible.tolist() == [expected]


def describe_catalog(catalog):
    """Return what requests can observe of `catalog`, apart from its scores."""
    rows = np.arange(len(catalog.features))
    summaries = catalog.get_place_summaries(rows)
    catalog.add_attributes(summaries, rows)
    filters = [
        {"filter": "price > 2"},
        {"category": ["y"]},
        {"region": ["north"]},
        {"lat": 1, "lon": 0, "radius_km": 5},
    ]
    return (
        summaries,
        catalog.rows,
        catalog.is_eligible.tolist(),
        [build_scope(catalog, PlaceFilters(**options)).allowed_rows.rows.tolist() for options in filters],
        sorted(search_place_rows(catalog, "cafe", 10).rows.tolist()),
        catalog.id_hashes.find_rows([zlib.crc32(place_id.encode()) for place_id in catalog.ids]),
        catalog.place_table.has_position.tolist(),
        catalog.place_table.aggregates.shape,
    )


@given(PLACE_LISTS, st.lists(PLACE_LISTS, min_size=1, max_size=3))
def test_update_catalog_equals_rebuilt_catalog(initial_places, updates):
    base = catalog = build_catalog(initial_places)
    base_description = describe_catalog(base)
    places_by_id = {place["place_id"]: place for place in initial_places}
    barred_ids = {place["place_id"] for place in initial_places if place["category"] == "z"}
    for places in updates:
        catalog, rows = update_catalog(catalog, pa.Table.from_pylist(places, POSTED_SCHEMA))
        for place in places:
            stays_barred = place["category"] is None and place["place_id"] in barred_ids
            places_by_id[place["place_id"]] = place | {"category": "z"} if stays_barred else place

        assert [catalog.ids[row] for row in rows] == [place["place_id"] for place in places]
        assert describe_catalog(catalog) == describe_catalog(build_catalog(places_by_id.values()))
    assert catalog.new_rows.tolist() == list(range(len(initial_places), len(places_by_id)))
    assert describe_catalog(base) == base_description


def test_find_proxy_rows_matches_category_then_attributes_and_takes_median():
    catalog = build_catalog(
        {"place_id": f"{category}-{price}-{count}", "category": f"food|{category}", "price": price}
        | {"visitors": count, "visitors_28d": count}
        for category in ("sushi", "curry")
        for price in (1, 9)
        for count in range(6)
    )
    places = [
        {"place_id": "a", "category": "food|Curry", "price": 8},
        {"place_id": "b", "category": "sushi|unknown", "price": 2},
    ]

    proxy_rows = find_proxy_rows(catalog, pa.Table.from_pylist(places, POSTED_SCHEMA))

    assert [catalog.ids[row] for row in proxy_rows] == ["curry-9-3", "sushi-1-3"]


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("star", ["exact", "popular", "branch", "inside"]),
        (unicodedata.normalize("NFKD", "STÄR") + "\N{FULLWIDTH LATIN SMALL LETTER B}ucks", ["popular", "branch"]),
        ("starbucks south", ["branch"]),
        ("south", []),
        ("스타벅ㅅ", ["korean"]),
        ("서울 스타벅스 강남", ["korean"]),
        ("STRASSE", ["german"]),
        ("inside", ["inside"]),
        ("%", []),
    ],
)
def test_search_place_rows_ranks_by_match_type_then_popularity(text, expected_ids):
    catalog = build_catalog(
        [
            {"place_id": "inside", "name": "Lone Star", "visitors_28d": 99},
            {"place_id": "branch", "name": "Starbucks", "region": "South"},
            {"place_id": "popular", "name": "Starbucks", "region": "North", "visitors_28d": 9},
            {"place_id": "exact", "name": "Star"},
            {"place_id": "closed", "name": "Star", "open": False},
            {"place_id": "home", "name": "Star", "private": True},
            {"place_id": "korean", "name": "스타벅스강남점", "region": "서울"},
            {"place_id": "german", "name": "Straße 1"},
            {"place_id": "unnamed"},
        ]
    )

    assert [catalog.ids[row] for row in search_place_rows(catalog, text, 10).rows] == expected_ids
