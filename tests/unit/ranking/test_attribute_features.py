"""Tests the features of attributes, request context and SQL feature views, on values that can be checked by hand."""

import math
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.columns import AttributeType
from dujour.ranking.attributes.encodings import AttributeEncodings
from dujour.ranking.attributes.features import AttributeArtifacts, AttributeFeatures, AttributeRequests
from dujour.ranking.attributes.segments import count_segment_events
from dujour_trainers.data.attribute_encodings import MIN_USERS_PER_LABEL, fit_encodings
from dujour_trainers.models.ranker.attributes import MAX_EVENT_WEIGHT, compute_event_weights

NOW = datetime(2026, 3, 20, tzinfo=UTC)
PLACES = pa.table(
    {
        "price": [1.0, 1.0, 3.0, 3.0, None, 1.0],
        "tags": ["wifi|kids", "wifi", "bar", None, "bar", "kids"],
        "listed_at": [NOW.replace(day=day) for day in (10, 11, 12, 13, 14, 19)],
        "visitors": [4, 1, 3, 2, 0, 0],
    }
)
PLACE_TYPES = {"price": AttributeType.NUMBER, "tags": AttributeType.CATEGORIES, "listed_at": AttributeType.TIMESTAMP}


def fit_user_column(name, values, value_type, table_name="users"):
    table = pa.table({"user_id": list(map(str, range(len(values)))), name: values})
    return fit_encodings(table, table_name, {name: value_type})


def build_features(places=PLACES):
    """Return the features of PLACES. Rain has had 6 visits to the place 0, and sun 6 to the place 2."""
    [weather] = fit_user_column("weather", ["rain", "sun"] * 6, AttributeType.CATEGORY, "context")
    encodings = AttributeEncodings(
        places=fit_encodings(PLACES, "places", PLACE_TYPES),
        users=fit_user_column("orders:count", [1, 2, 3], AttributeType.NUMBER),
        context=[weather],
        pairs={"spend:place_id": fit_user_column("spend:total", [5.0, 7.0], AttributeType.NUMBER)},
        history_length=3,
    )
    counts = count_segment_events(weather, np.array([1, 2] * 6), np.array([0, 2] * 6), len(PLACES))
    row_by_id = {f"p{row}": row for row in range(len(places))}
    artifacts = AttributeArtifacts(encodings, sp.csr_array(counts))
    return AttributeFeatures(artifacts, places, row_by_id, np.arange(len(places)), np.ones(len(places), bool))


def build_request(liked_rows=(), user=None, context=None):
    return AttributeRequests(np.array([liked_rows], int), np.array([NOW.timestamp()]), [user or {}], [context or {}])


def compute_by_name(features, request):
    rows = np.arange(len(PLACES))
    return dict(zip(features.names, features.compute_features(request, 0 * rows, rows).T, strict=True))


def test_place_values_have_their_own_features():
    values = compute_by_name(build_features(), build_request())

    np.testing.assert_array_equal(values["places:price"], [1, 1, 3, 3, np.nan, 1])
    np.testing.assert_array_equal(values["places:price.is_missing"], [0, 0, 0, 0, 1, 0])
    np.testing.assert_array_equal(values["places:tags=kids"], [1, 0, 0, 0, 0, 1])
    np.testing.assert_allclose(values["places:tags.popularity"], [0.9, 0.5, 0.3, 0, 0.3, 0.4], 1e-6)
    np.testing.assert_array_equal(values["places:listed_at"], [10, 9, 8, 7, 6, 1])


def test_crosses_use_the_latest_likes_and_reach_unvisited_places():
    features = build_features()
    request = build_request([2, 0, 1, 0])  # The first like is beyond `history_length`.

    values = compute_by_name(features, request)

    cheap_lift, expensive_lift = math.log((3 + 1) / (1.5 + 1)), math.log((0 + 1) / (1.5 + 1))
    expected_lifts = [cheap_lift, cheap_lift, expensive_lift, expensive_lift, 0, cheap_lift]
    np.testing.assert_allclose(values["places:price.user_log_lift"], expected_lifts, 1e-5)
    np.testing.assert_array_equal(np.sign(values["places:price.user_difference"].round()), [0, 0, 1, 1, np.nan, 0])
    assert set(features.find_cold_start_rows(request)) == {1, 5}


def test_context_lifts_generalize_from_places_to_their_values():
    values = compute_by_name(build_features(), build_request(context={"weather": "rain"}))

    expected_lifts = [math.log((6 + 3) / (3 + 3)), 0, math.log((0 + 3) / (3 + 3)), 0, 0, 0]
    np.testing.assert_allclose(values["context:weather.place_log_lift"], expected_lifts, 1e-5)
    np.testing.assert_array_equal(np.sign(values["context:weather.attribute_log_lift"]), [1, 1, -1, -1, -1, 1])
    assert values["context:weather=rain"].all()


def test_pair_features_follow_their_place_ids():
    user = {"spend:place_id": ["gone", "p1", "p3"], "spend:total": [9.0, 5.0, None]}

    values = compute_by_name(build_features(), build_request(user=user))

    np.testing.assert_array_equal(values["spend:place_id.is_present"], [0, 1, 0, 1, 0, 0])
    np.testing.assert_array_equal(values["spend:total"], [np.nan, 5, *[np.nan] * 4])


def test_removed_and_retyped_columns_are_unknown():
    places = PLACES.select(["visitors"]).append_column("price", PLACES["price"].cast(pa.string()))
    request = build_request([0], {"orders:count": "many", "spend:total": 4.0}, {"weather": True})

    values = compute_by_name(build_features(places), request)

    assert [name for name, column in values.items() if not np.isnan(column).all()] == ["spend:place_id.is_present"]


@given(st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=5), st.sampled_from(["rain", "sun", None])), min_size=1))
def test_batch_equals_single_requests(requests):
    features = build_features()
    users = [{"spend:place_id": [f"p{index}"], "spend:total": [index]} for index in range(len(requests))]
    contexts = [{"weather": weather} for _, weather in requests]
    liked_rows = np.array([[-1] * (5 - len(likes)) + likes for likes, _ in requests])
    batch = AttributeRequests(liked_rows, np.full(len(requests), NOW.timestamp()), users, contexts)

    values = features.compute_features(batch, *np.divmod(np.arange(len(requests) * len(PLACES)), len(PLACES)))

    expected_values = [
        np.column_stack(list(compute_by_name(features, build_request(likes, user, context)).values()))
        for (likes, _), user, context in zip(requests, users, contexts, strict=True)
    ]
    np.testing.assert_allclose(values, np.vstack(expected_values), atol=1e-4)


@given(st.lists(st.none() | st.floats(-1e18, 1e18), min_size=1).filter(any))
def test_columns_and_single_values_have_equal_encodings(numbers):
    table = pa.table({"size": pa.array(numbers, pa.float64())})
    [encoding] = fit_encodings(table, "places", {"size": AttributeType.NUMBER})

    features, codes = zip(*map(encoding.encode_value, numbers), strict=True)

    np.testing.assert_array_equal(codes, encoding.read_codes(table)[:, 0])
    np.testing.assert_allclose(np.array(features)[:, 1], encoding.compute_percentiles(encoding.read_numbers(table)))
    assert max(codes) < encoding.code_count


def test_vocabulary_omits_labels_of_few_users():
    user_ids = [*map(str, range(MIN_USERS_PER_LABEL)), *["alice"] * 100]
    devices = ["ios"] * MIN_USERS_PER_LABEL + ["phone of Alice"] * 100

    [encoding] = fit_encodings(
        pa.table({"user_id": user_ids, "device": devices}), "context", {"device": AttributeType.CATEGORY}
    )

    assert encoding.labels == ["ios"]


def test_event_weights_are_robust_to_outliers_refunds_and_missing_values():
    weights = compute_event_weights(np.array([10, 20, 1e12, -5, 0, np.nan]))

    assert weights == pytest.approx([0.5, 1, MAX_EVENT_WEIGHT, 0, 0, 1])
