"""Tests the rules of scenarios on a synthetic catalog, in which a place with a lower number is more popular."""

import math
from collections import Counter, defaultdict
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.answers import RecommendationQuery
from dujour.core.settings.scenarios import ScenarioRules
from dujour.data.journal.shown_lists import ShownList
from dujour.ranking.history import UserHistory
from dujour.recommend.catalog import Catalog
from dujour.recommend.exploration import ExplorationPool, explore_slots
from dujour.recommend.fatigue import compute_fatigue_factors, count_ignored_impressions
from dujour.recommend.list_plan import plan_list
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import build_lists
from dujour.recommend.reranking import ListRules
from dujour.recommend.scenarios import compile_rules
from dujour.recommend.scoring import scale_scores
from dujour.recommend.slots import fill_slots
from dujour.recommend.user_context import build_request_context

PLACE_COUNT = 400
CLOSED_ROW = 399
CATEGORIES = ["Cafe"] * 150 + ["bar", "cafe|bar", "zoo", "gym", None] * 50
CATALOG = Catalog.from_table(
    pa.Table.from_pylist(
        [
            {
                "place_id": str(row),
                "number": row,
                "category": CATEGORIES[row],
                **dict.fromkeys(("name", "region", "kind"), "x"),
                **dict.fromkeys(("lat", "lon"), 0.0),
                **dict.fromkeys(("visitors", "visitors_28d"), PLACE_COUNT - row),
                "open": row != CLOSED_ROW,
                "private": False,
            }
            for row in range(PLACE_COUNT)
        ]
    )
)


def build_page(rules, *, offset=0, fatigue_factors=None, **options):
    """Return the catalog rows of the page for the scenario `rules` and the request `options`."""
    query = RecommendationQuery(**options)
    compiled = compile_rules(CATALOG, ScenarioRules(**rules), "scenarios.test")
    request = build_request_context(CATALOG, UserHistory(), query=query)
    plan = plan_list(CATALOG, compiled, request, ListRules(query.k), offset, fatigue_factors)
    [ranked] = build_lists(Recommender(CATALOG, None), [plan.request], plan.rules)
    scores = dict(zip(ranked.rows.tolist(), ranked.scores.tolist(), strict=True))
    return [slot.row for slot in fill_slots(CATALOG, scores, plan.slot_plan)] if plan.slot_plan else list(scores)


def create_pins(**rows_by_position):
    return [{"place_id": row, "position": int(name[2:])} for name, row in rows_by_position.items()]


def test_scenario_filter_combines_with_request_filter():
    assert build_page({"filter": "number % 2 = 1"}, filter="number % 3 = 0", k=3) == [3, 9, 15]


@pytest.mark.parametrize(
    ("where", "factor", "expected_rows"),
    [
        ("number = 4", 2, [0, 1, 4, 2, 3]),  # 2 / 5 is between 1 / 2 and 1 / 3.
        ("number = 0", 0.3, [1, 2, 0, 3, 4]),
        ("number = 350", 1000, [350, 0, 1, 2, 3]),  # It is not among the 100 most popular places.
        (f"number = {CLOSED_ROW}", 1000, [0, 1, 2, 3, 4]),
    ],
)
def test_boost_multiplies_reciprocal_rank(where, factor, expected_rows):
    assert build_page({"boosts": [{"where": where, "factor": factor}]}, k=5) == expected_rows


@pytest.mark.parametrize("score_type", ["order", "relative", "calibrated"])
def test_factor_above_one_raises_positive_and_negative_scores(score_type):
    scores = np.array([0.5, 0.01, -0.5, -30])
    unchanged_scores = scale_scores(scores, score_type, np.ones(4))

    assert (scale_scores(scores, score_type, np.full(4, 1.5)) > unchanged_scores).all()
    assert (scale_scores(scores, score_type, np.full(4, 0.5)) < unchanged_scores).all()


def test_pins_take_their_positions_across_pages_and_obey_exclusions():
    rules = {"pins": create_pins(at1=CLOSED_ROW, at2=300, at3=301, at4=0, at7=302)}

    assert build_page(rules, k=5, deny=["301"]) == [1, 300, 2, 0, 3]
    assert build_page(rules, k=3, offset=5) == [0, 302, 1]
    assert build_page(rules, k=10, allow=["302", "5"]) == [5, 302]


def test_category_cap_counts_pins_and_searches_past_the_pool():
    assert build_page({"max_per_category": 2, "pins": create_pins(at1=9)}, k=6) == [9, 0, 150, 152, 153, 154]


def test_fatigue_counts_impressions_in_window_after_last_visit():
    shown_lists = [ShownList("home", timestamp, ["0", "1"]) for timestamp in (5, 20.5, 30, 40, 99)]
    history = UserHistory(visited=["1", "1"], visited_at=[1, 30])

    counts = count_ignored_impressions(shown_lists, history, 10, 50)

    assert counts == {"0": 3, "1": 1}
    assert compute_fatigue_factors(CATALOG, counts, ScenarioRules(fatigue=0.5)) == {0: 0.125, 1: 0.5}
    assert compute_fatigue_factors(CATALOG, counts, ScenarioRules(fatigue=0.5, fatigue_after=3)) == {0: 0.5}


@pytest.mark.parametrize("fatigue", [0.999, 1])
def test_list_moves_past_more_ignored_places_than_the_minimum_pool(fatigue):
    fatigue_factors = dict.fromkeys(range(150), 1 - fatigue)

    assert build_page({"fatigue": fatigue}, fatigue_factors=fatigue_factors, k=3) == [150, 151, 152]


@given(
    limit=st.integers(0, 3),
    diversity=st.sampled_from([0, 0.5]),
    exploration=st.sampled_from([0, 0.5]),
    factor=st.sampled_from([0.1, 50]),
    pinned_rows=st.lists(st.integers(0, PLACE_COUNT), max_size=3, unique=True),
    denied_rows=st.lists(st.integers(0, 20), max_size=10),
    k=st.integers(1, 20),
)
@settings(max_examples=40)
def test_combined_rules_keep_their_invariants(limit, diversity, exploration, factor, pinned_rows, denied_rows, k):
    rules = {
        "filter": "number % 7 > 0",
        "boosts": [{"where": "number % 10 = 3", "factor": factor}],
        "pins": [{"place_id": row, "position": 2 * index + 1} for index, row in enumerate(pinned_rows)],
        "max_per_category": limit,
        "diversity": diversity,
        "exploration": exploration,
        "exploration_filter": "number >= 380",
    }
    allowed_rows = {row for row in range(CLOSED_ROW) if row % 7 and row not in denied_rows}

    rows = build_page(rules, k=k, deny=denied_rows)

    assert len(set(rows)) == len(rows) == k
    assert set(rows) <= allowed_rows
    page_pins = {2 * index: row for index, row in enumerate(pinned_rows) if 2 * index < k and row in allowed_rows}
    assert {index: rows[index] for index in page_pins} == page_pins
    capped_rows = [row for row in rows if row < 380 and row not in page_pins.values() and CATEGORIES[row]]
    counts = Counter(category for row in capped_rows for category in CATEGORIES[row].lower().split("|"))
    assert max(counts.values(), default=0) <= (limit or k)


@pytest.mark.parametrize(("new_count", "share"), [(0, 0.3), (1, 0.3), (3, 0.5), (8, 0.2), (2, 1)])
def test_logged_probabilities_match_frequencies(new_count, share):
    """With few new places, the pool runs out within a list, which changes the probabilities of the later slots."""
    trial_count = 4000
    excluded_rows = np.array([5, 100, 101 + new_count])
    pool = ExplorationPool(np.arange(100, 102 + new_count), excluded_rows)
    assert len(pool) == new_count
    rng = Random(0)
    probabilities_by_outcome = defaultdict(list)

    for _ in range(trial_count):
        for position, (row, probability) in enumerate(explore_slots(range(4), pool, share, rng)):
            probabilities_by_outcome[position, row].append(probability)

    total_by_position = Counter()
    for (position, row), probabilities in probabilities_by_outcome.items():
        [probability] = set(probabilities)
        standard_error = math.sqrt(abs(probability * (1 - probability)) / trial_count)
        assert len(probabilities) / trial_count == pytest.approx(probability, abs=4 * standard_error + 1e-9)
        assert row not in excluded_rows
        total_by_position[position] += probability
    assert list(total_by_position.values()) == pytest.approx([1] * 4)
