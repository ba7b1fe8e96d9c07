"""The ranker's candidate sources and features, on a catalog that is small enough to check by hand."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.ragged_array import RaggedHistories
from dujour.data.journal.interactions import Interaction
from dujour.ranking import place_graph
from dujour.ranking.candidates import CANDIDATE_SOURCES, find_candidates
from dujour.ranking.explanation import find_main_features
from dujour.ranking.features import compute_features, list_feature_names
from dujour.ranking.history import UserHistory, build_user_history
from dujour.ranking.index import RankingIndex
from dujour.ranking.keyed_sums import KeyedSums
from dujour.ranking.local_time import is_weekend, to_local_days
from dujour.ranking.place_graph import PlaceGraph
from dujour.ranking.place_table import PlaceTable
from dujour.ranking.query import RankingQuery

DAY = 86_400
AS_OF = 20_000 * DAY
PLACE_IDS = ["cafe", "bar", "gym", "remote", "closed", "new"]
FEATURE_NAMES = list_feature_names(["bert"])
KM_PER_DEGREE = 111.195


def count_hourly_visits(hour):
    return [100 * (index == hour) for index in range(24)]


def build_histories(lists):
    return RaggedHistories(np.concatenate(lists).astype(np.int32), np.cumsum([0, *map(len, lists)]))


@pytest.fixture(scope="module")
def index():
    """Return an index whose release has every place but `new`. Two users went from `cafe` to `bar`."""
    features = pa.table(
        {
            "place_id": PLACE_IDS,
            "category": ["food|coffee", "drinks", "sport", "food", "food", None],
            "region": ["north", "north", "north", "south", "north", None],
            "lat": [0, 0.01, 0.02, 1, 0, None],
            "lon": [0.0, 0, 0, 0, 0, None],
            "visitors": [40, 30, 20, 10, 100, 0],
            "first_visits_4d": [0.0, 0, 0, 5, 9, 0],
            "hourly_visits": [*map(count_hourly_visits, (8, 22, 18, 12, 12)), []],
        }
    )
    is_eligible = np.array([place_id != "closed" for place_id in PLACE_IDS])
    places = PlaceTable(features, is_eligible, {place_id: row for row, place_id in enumerate(PLACE_IDS)})
    histories = build_histories([[1, 2], [1, 2], [1, 3], [4]])
    graph = PlaceGraph.from_histories(histories, np.full(7, AS_OF), histories, AS_OF, place_count=6)
    vectors = np.array([[1, 0], [2, 0], [3, 0], [4, 0], [5, 0]], np.float32)
    return RankingIndex(places, AS_OF, "UTC", graph, np.arange(5), {"bert": vectors})


def build_history(*visits):
    """Return the history of `visits`, each a place id and the hours before AS_OF."""
    events = [Interaction(place_id, timestamp=AS_OF - 3600 * hours) for place_id, hours in visits]
    return build_user_history({}, events, lambda place_ids: ["north"], (1, 5), max_likes=100)


def get_feature(query, name):
    values = compute_features(query, np.arange(len(PLACE_IDS)), [name], ["bert"])[:, 0]
    return dict(zip(PLACE_IDS, values.tolist(), strict=True))


def list_candidates(query, source):
    rows = find_candidates(query, 4, [source], lambda rows: np.ones(len(rows), bool))[source]
    return [PLACE_IDS[row] for row in dict.fromkeys(rows)]


def test_revisit_features_count_and_decay_visits(index):
    query = RankingQuery(index, build_history(("cafe", 48), ("bar", 30), ("cafe", 24)), time=AS_OF)

    assert get_feature(query, "revisit:visits_ever") == dict.fromkeys(PLACE_IDS, 0) | {"cafe": 2, "bar": 1}
    assert get_feature(query, "revisit:visits_decayed_1d")["cafe"] == 1.5
    assert get_feature(query, "revisit:visits_near_hour")["cafe"] == pytest.approx(2)
    assert get_feature(query, "revisit:visits_after_last_place") == dict.fromkeys(PLACE_IDS, 0) | {"bar": 1}
    assert get_feature(query, "revisit:hours_since_visit")["bar"] == 30
    assert get_feature(query, "revisit:visits_since_visit")["bar"] == 1
    assert np.isnan(get_feature(query, "revisit:hours_since_visit")["gym"])


def test_distance_features_are_kilometers_and_unknown_without_position(index):
    query = RankingQuery(index, build_history(("cafe", 3), ("cafe", 2), ("gym", 1)), time=AS_OF)

    assert get_feature(query, "distance:km_from_last_place")["remote"] == pytest.approx(0.98 * KM_PER_DEGREE, 1e-3)
    assert get_feature(query, "distance:km_from_top_place")["remote"] == pytest.approx(KM_PER_DEGREE, 1e-3)
    assert get_feature(query, "distance:km_from_nearest_place")["bar"] == pytest.approx(0.01 * KM_PER_DEGREE, 1e-3)
    assert np.isnan(get_feature(query, "distance:km_from_last_place")["new"])


def test_covisit_features_count_shared_users_and_transitions(index):
    query = RankingQuery(index, build_history(("cafe", 1)))

    relative_covisits = get_feature(query, "covisitation:relative_covisits")
    assert relative_covisits == pytest.approx(dict.fromkeys(PLACE_IDS, 0) | {"bar": 1, "gym": 0.5})
    assert get_feature(query, "covisitation:transitions") == dict.fromkeys(PLACE_IDS, 0) | {"bar": 2, "gym": 1}


def test_factor_similarity_relates_places_that_share_no_user(index):
    query = RankingQuery(index, build_history(("bar", 1)))

    similarities = get_feature(query, "covisitation:factor_similarity")

    assert get_feature(query, "covisitation:covisits")["gym"] == 0
    assert (similarities["gym"], similarities["remote"]) == pytest.approx((1, 0), abs=1e-3)
    assert np.isnan([similarities["closed"], similarities["new"]]).all()


def test_hour_lift_follows_request_time_and_is_unknown_without_one(index):
    morning, night = (RankingQuery(index, UserHistory(), AS_OF + hour * 3600) for hour in (8, 22))

    assert get_feature(morning, "time:place_hour_lift")["cafe"] > 1 > get_feature(night, "time:place_hour_lift")["cafe"]
    assert (list_candidates(morning, "popular")[0], list_candidates(night, "popular")[0]) == ("cafe", "bar")
    assert np.isnan(get_feature(RankingQuery(index, UserHistory()), "time:place_hour_lift")["cafe"])


def test_retriever_score_is_centered_and_unknown_for_place_newer_than_release(index):
    query = RankingQuery(index, UserHistory(), retriever_queries={"bert": np.array([2, 1], np.float32)})

    scores = get_feature(query, "retrievers:bert_score")

    weighted_mean = (40 * 1 + 30 * 2 + 20 * 3 + 10 * 4 + 100 * 5) / 200
    assert scores["gym"] == pytest.approx(2 * (3 - weighted_mean), abs=1e-4)
    assert np.isnan(scores["new"])


def test_sources_propose_their_places_and_no_ineligible_one(index):
    query = RankingQuery(index, build_history(("cafe", 1)))

    assert list_candidates(query, "visited") == ["cafe"]
    assert list_candidates(query, "covisitation") == list_candidates(query, "successors") == ["bar", "gym"]
    assert list_candidates(query, "trending")[0] == "remote"
    assert set(list_candidates(query, "regional")) == {"cafe", "bar", "gym"}
    assert list_candidates(RankingQuery(index, UserHistory(), point=(1, 0)), "nearby")[0] == "remote"
    assert not any("closed" in list_candidates(query, source) for source in CANDIDATE_SOURCES)


@given(
    visits=st.lists(st.tuples(st.sampled_from([*PLACE_IDS, "unknown"]), st.integers(0, 10**6)), max_size=12),
    rows=st.lists(st.integers(0, len(PLACE_IDS) - 1), unique=True),
    time=st.sampled_from([None, AS_OF, AS_OF + 9000 * DAY]),
)
def test_features_do_not_depend_on_other_candidates(index, visits, rows, time):
    history = build_history(*sorted(visits, key=lambda visit: -visit[1]))
    query = RankingQuery(index, history, time, retriever_queries={"bert": np.ones(2, np.float32)})

    all_features = compute_features(query, np.arange(len(PLACE_IDS)), FEATURE_NAMES, ["bert"])
    subset_features = compute_features(query, np.array(rows, np.int64), FEATURE_NAMES, ["bert"])

    np.testing.assert_allclose(subset_features, all_features[rows], rtol=1e-5, atol=1e-6)
    assert not np.isinf(all_features).any()


@given(st.lists(st.tuples(st.integers(-1, 8), st.integers(0, 9))))
def test_keyed_sums_equal_a_group_by(entries):
    keys = np.array([key for key, _ in entries], np.int64)
    weights = np.array([[weight for _, weight in entries]], np.float32)

    sums = KeyedSums.from_entries(keys, weights).look_up(np.arange(-1, 10))[0]

    assert sums.tolist() == [weights[0, keys == key].sum() for key in range(-1, 10)]


def test_place_graph_keeps_heaviest_neighbors_whatever_the_chunk_size(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    lists = [(rng.permutation(30)[: rng.integers(1, 12)] + 1).tolist() for _ in range(60)]
    likes = build_histories(lists)
    monkeypatch.setattr(place_graph, "PAIRS_PER_CHUNK", 300)
    monkeypatch.setattr(place_graph, "MAX_NEIGHBORS", 5)
    monkeypatch.setattr(place_graph, "MIN_NEIGHBORS", 5)

    PlaceGraph.from_histories(likes, np.full(len(likes.places), AS_OF), likes, AS_OF, 31).write_file(tmp_path)

    covisits = PlaceGraph.from_directory(tmp_path).covisits
    matrix = likes.to_sparse_matrix(31).toarray()
    expected = (matrix.T / np.sqrt(matrix.sum(1))) @ matrix / np.sqrt(np.maximum(matrix.sum(0), 1))[:, None]
    np.fill_diagonal(expected, 0)
    for place in range(1, 31):
        targets, weights, _ = covisits.gather_edges(np.array([place]))
        np.testing.assert_allclose(weights[0], expected[place, targets], rtol=1e-5)
        np.testing.assert_allclose(weights[0], np.sort(expected[place])[::-1][:5], rtol=2e-3)


def test_history_ignores_later_events_and_counts_an_overlapping_event_once():
    stored = {"liked": ["a", "b"], "seen": ["a", "b"], "visited": ["a", "a", "b"], "visited_at": [10, 20, 30]}
    posted = [Interaction("a", timestamp=20.5), Interaction("c", timestamp=25), Interaction("d", timestamp=40)]

    history = build_user_history(stored, posted, lambda place_ids: [], (1, 5), max_likes=10, end_time=26)

    assert (history.visited, history.visited_at) == (["a", "a", "c"], [10, 20, 25])
    assert history.liked == history.seen == ["a", "c"]


@pytest.mark.parametrize("text", ["2026-03-07T23:30-05:00", "2026-03-08T03:30-04:00", "2026-11-02T00:30-05:00"])
def test_local_days_follow_clock_changes(text):
    local_time = datetime.fromisoformat(text)

    local_days = to_local_days(np.array([local_time.timestamp()]), "America/New_York")

    assert (int(local_days[0] % 7), int(local_days[0] % 1 * 24)) == (local_time.weekday(), local_time.hour)
    assert is_weekend(local_days)[0] == (local_time.weekday() >= 5)


def test_main_features_are_those_that_raise_the_score_above_the_median():
    features = np.array([[5, 1, 9], [1, 2, 1], [1, 3, 1]], np.float32)

    [main_features] = find_main_features(features, ["a", "b", "c"], [0], lambda rows, _: rows @ [3, 1, 1])

    assert main_features == [("a", 5, 12), ("c", 9, 8)]
