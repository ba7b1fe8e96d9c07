"""The ranker's features. Training and serving both call `compute_features`, and a release lists its own by name.

A value is NaN where it is unknown. None depends on the other candidates of the request, so a place has the same
score in every list and on every page.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dujour.core.time_units import HOURS_PER_DAY, SECONDS_PER_HOUR
from dujour.ranking import feature_kernels
from dujour.ranking.keyed_sums import KeyedSums
from dujour.ranking.local_time import is_weekend
from dujour.ranking.place_table import AGGREGATE_FEATURES
from dujour.ranking.query import COVISIT_WEIGHTINGS, RankingQuery
from dujour.ranking.visit_weights import VISIT_WEIGHTINGS

MAX_LOCATED_PLACES = 48  # the number of the user's most visited places that distances are measured to
RETRIEVER_GROUP = "retrievers"

_USER_FEATURES = ("has_time", "visit_count", "like_count")
_ACTIVITY_FEATURES = ("repeat_rate", "hours_since_last_visit", "hours_active")
_RELATIVE_COVISITS = tuple(f"relative_{name}" for name in COVISIT_WEIGHTINGS)
_TRANSITIONS = ("transitions", "reverse_transitions", "transition_probability")
_SHARE_WEIGHTINGS = ("ever", "decayed_4_visits", "after_last_category", "near_hour")
_SHARE_WEIGHTING_ROWS = np.array([VISIT_WEIGHTINGS.index(name) for name in _SHARE_WEIGHTINGS])
_REGION_SHARES = tuple(f"region_share_{name}" for name in _SHARE_WEIGHTINGS[:2])
_CATEGORY_SHARES = tuple(f"category_share_{name}" for name in _SHARE_WEIGHTINGS)
_DENSITIES = tuple(f"density_{bandwidth:g}km" for bandwidth in feature_kernels.DENSITY_BANDWIDTHS_KM)
_VISITS = tuple(f"{statistic}_{name}" for statistic in ("visits", "share") for name in VISIT_WEIGHTINGS)

# Values by feature name. A tuple of consecutive names has one row of values for each. An omitted feature is unknown.
FeatureValues = Mapping[str | tuple[str, ...], Any]


def _compute_place_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    return {AGGREGATE_FEATURES: query.index.places.aggregates.take(rows, 0).T}


def _compute_user_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    times = query.visits.times
    values: FeatureValues = {"has_time": query.has_time, "visit_count": len(times), "like_count": len(query.liked_rows)}
    if not len(times):
        return values
    return {
        **values,
        "repeat_rate": 1 - len(query.frequent_rows) / len(times),
        "hours_since_last_visit": (query.time - times[-1]) / SECONDS_PER_HOUR,
        "hours_active": (times[-1] - times[0]) / SECONDS_PER_HOUR,
    }


def _compute_covisit_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    columns = query.covisits.find_columns(rows)
    return {
        COVISIT_WEIGHTINGS: query.covisits.sums.take(columns, 1),
        _RELATIVE_COVISITS: query.relative_covisits.take(columns, 1),
        _TRANSITIONS: query.transitions.look_up(rows),
        ("factor_similarity",): feature_kernels.compute_factor_similarities(
            query.index.graph.factors, query.index.model_rows, query.liked_rows, rows
        ),
    }


def _compute_affinity_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    """Compute the shares of the user's visits and likes that have the candidate's region or category."""
    places = query.index.places
    regions = places.regions[rows]
    is_home_region = regions == places.region_indices.get(query.history.home_region, -1)
    if not len(query.visits.rows):
        return {"is_home_region": is_home_region}
    weights = query.visit_weights.take(_SHARE_WEIGHTING_ROWS, 0)
    weights /= weights.sum(1, keepdims=True) + 0.5
    visits_by_region = KeyedSums.from_entries(places.regions[query.visits.rows], weights[: len(_REGION_SHARES)])
    return {
        "is_home_region": is_home_region,
        _REGION_SHARES: visits_by_region.look_up(regions),
        _CATEGORY_SHARES: KeyedSums.from_entries(query.visits.categories, weights).look_up(
            places.main_categories[rows]
        ),
        ("liked_categories", "liked_category_lift"): feature_kernels.compute_category_affinities(
            places.categories, places.category_shares, query.liked_rows, rows
        ),
    }


def _compute_distance_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    """Compute the distances to the last visit and to the user's most visited places.

    Logs have no positions of users, so the request's own is not a feature: the request path applies it as a prior.
    """
    places = query.index.places
    located_indices = places.has_position[query.frequent_rows].nonzero()[0][:MAX_LOCATED_PLACES]
    if not len(located_indices):
        return {}
    values = feature_kernels.compute_distances(
        places.positions,
        query.visits.rows[-1],
        query.frequent_rows[located_indices],
        query.frequent_weights[located_indices],
        rows,
    )
    return {
        "km_from_last_place": values[0],
        "implied_speed": values[0] * (SECONDS_PER_HOUR / (abs(query.time - query.visits.times[-1]) + 60)),
        ("km_from_top_place", "km_from_nearest_place", *_DENSITIES): values[1:],
    }


def _compute_revisit_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    """Compute the user's visits to the candidate under each weighting, as counts and as shares."""
    own_places = query.own_places
    visits, (seconds_since_visit, visits_since_visit, is_liked) = feature_kernels.compute_revisits(
        own_places.sums,
        own_places.last_entries,
        query.visits.times,
        query.time,
        own_places.find_columns(query.liked_rows),
        own_places.find_columns(rows),
    )
    return {
        _VISITS: visits,
        "hours_since_visit": seconds_since_visit / SECONDS_PER_HOUR,
        "visits_since_visit": visits_since_visit,
        "is_liked": is_liked,
    }


def _compute_time_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    """Compute how much busier than average the candidate and its category are at this hour and on this type of day."""
    if not query.has_time:
        return {}
    places = query.index.places
    categories = places.main_categories[rows]
    day_type = HOURS_PER_DAY + int(is_weekend(query.local_day))
    return {
        "place_hour_lift": places.place_time_lifts[query.hour][rows],
        "place_day_type_lift": places.place_time_lifts[day_type][rows],
        "category_hour_lift": places.category_time_lifts[query.hour][categories],
        "category_day_type_lift": places.category_time_lifts[day_type][categories],
    }


@cache
def _list_retriever_features(retriever_name: str) -> tuple[str, ...]:
    return f"{retriever_name}_score", f"{retriever_name}_standard_score", f"{retriever_name}_affinity"


def _compute_retriever_features(query: RankingQuery, rows: np.ndarray) -> FeatureValues:
    """Compute each retriever's centered score, and its z-score with and without the place's prior."""
    model_rows = query.index.model_rows[rows]
    values: dict[str | tuple[str, ...], np.ndarray] = {}
    for name, embedding in query.retriever_queries.items():
        retriever = query.index.retrievers[name]
        values[_list_retriever_features(name)] = feature_kernels.compute_retriever_scores(
            retriever.vectors,
            retriever.mean,
            retriever.covariance,
            np.ascontiguousarray(embedding, np.float32),
            model_rows,
        )
    return values


class FeatureGroup(NamedTuple):
    """Features that are computed together, for a request and the rows of its candidates."""

    names: Sequence[str]
    compute_values: Callable[[RankingQuery, np.ndarray], FeatureValues]


FEATURE_GROUPS = {
    "place": FeatureGroup(AGGREGATE_FEATURES, _compute_place_features),
    "user": FeatureGroup((*_USER_FEATURES, *_ACTIVITY_FEATURES), _compute_user_features),
    "covisitation": FeatureGroup(
        (*COVISIT_WEIGHTINGS, *_RELATIVE_COVISITS, *_TRANSITIONS, "factor_similarity"), _compute_covisit_features
    ),
    "affinity": FeatureGroup(
        ("is_home_region", *_REGION_SHARES, *_CATEGORY_SHARES, "liked_categories", "liked_category_lift"),
        _compute_affinity_features,
    ),
    "distance": FeatureGroup(
        ("km_from_last_place", "implied_speed", "km_from_top_place", "km_from_nearest_place", *_DENSITIES),
        _compute_distance_features,
    ),
    "revisit": FeatureGroup(
        (*_VISITS, "hours_since_visit", "visits_since_visit", "is_liked"),
        _compute_revisit_features,
    ),
    "time": FeatureGroup(
        ("place_hour_lift", "place_day_type_lift", "category_hour_lift", "category_day_type_lift"),
        _compute_time_features,
    ),
}


def _get_groups(retriever_names: Sequence[str]) -> dict[str, FeatureGroup]:
    names = [name for retriever_name in retriever_names for name in _list_retriever_features(retriever_name)]
    return FEATURE_GROUPS | {RETRIEVER_GROUP: FeatureGroup(names, _compute_retriever_features)}


def list_feature_names(retriever_names: Sequence[str]) -> list[str]:
    """Return the name of every feature, as `GROUP:FEATURE`."""
    groups = _get_groups(retriever_names)
    return [f"{group_name}:{name}" for group_name, group in groups.items() for name in group.names]


def get_group_name(feature_name: str) -> str:
    return feature_name.partition(":")[0]


class _ComputationPlan(NamedTuple):
    steps: list[tuple[FeatureGroup, dict[str, int]]]  # each group that is needed, with the matrix row of its features
    row_count: int
    selected_rows: np.ndarray | slice


@cache
def _plan_computation(feature_names: tuple[str, ...], retriever_names: tuple[str, ...]) -> _ComputationPlan:
    row_by_name = {name: row for row, name in enumerate(list_feature_names(retriever_names))}
    used_groups = set(map(get_group_name, feature_names))
    steps = [
        (group, {name: row_by_name[f"{group_name}:{name}"] for name in group.names})
        for group_name, group in _get_groups(retriever_names).items()
        if group_name in used_groups
    ]
    selected_rows = [row_by_name[name] for name in feature_names]
    is_complete = selected_rows == list(range(len(row_by_name)))
    return _ComputationPlan(steps, len(row_by_name), slice(None) if is_complete else np.array(selected_rows, np.int64))


def _compute_group_features(
    query: RankingQuery, rows: np.ndarray, feature_names: Sequence[str], retriever_names: Sequence[str]
) -> np.ndarray:
    plan = _plan_computation(tuple(feature_names), tuple(retriever_names))
    rows = np.ascontiguousarray(rows, np.int64)
    matrix = np.full((plan.row_count, len(rows)), np.nan, np.float32)
    for group, row_by_name in plan.steps:
        for key, values in group.compute_values(query, rows).items():
            if isinstance(key, str):
                matrix[row_by_name[key]] = values
            else:
                matrix[row_by_name[key[0]] : row_by_name[key[-1]] + 1] = values
    return matrix[plan.selected_rows].T


def compute_features(
    query: RankingQuery, rows: np.ndarray, feature_names: Sequence[str], retriever_names: Sequence[str]
) -> np.ndarray:
    """Return the float32 array [len(rows), len(feature_names)] for the candidates `rows`.

    If `query.index` has `attributes`, `feature_names` must end with their names.
    """
    attributes = query.index.attributes
    if not attributes:
        return _compute_group_features(query, rows, feature_names, retriever_names)
    group_features = _compute_group_features(query, rows, feature_names[: -len(attributes.names)], retriever_names)
    attribute_features = attributes.compute_features(query.attribute_request, np.zeros(len(rows), np.int64), rows)
    return np.concatenate([group_features, attribute_features], 1)
