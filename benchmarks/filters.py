"""Measure what a filter or a scenario adds to the CPU time of one list, with 20 attributes for each place.

`python -m benchmarks.filters WORKSPACE [scenarios]` prints the table of filters, or of scenarios, for an existing city
workspace and its champion. It runs in one process, and logs nothing to that workspace.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.columns import AttributeType
from dujour.core.settings.scenarios import ScenarioSettings
from dujour.core.workspace import Workspace
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import get_user_key
from dujour.data.journal.shown_lists import ShownList
from dujour.features.offline_store import open_offline_day
from dujour.local.simulator import CUISINES
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.recommender import Recommender
from dujour.recommend.retrieval import get_query_embeddings
from dujour.recommend.service import recommend_places
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.user_context import load_user_context
from dujour_serving.impression_buffer import ImpressionBuffer
from dujour_serving.metrics import ServerMetrics

REQUEST_COUNT = 300  # for each filter, with and without a position
RECALL_USER_COUNT = 50
K = 10
NO_FILTER = "No filter"
NO_RULES = "No rules"
FILTERS: dict[str, dict[str, Any]] = {
    NO_FILTER: {},
    "`number_0 < 0.9`": {"filter": "number_0 < 0.9"},
    "`boolean_0`": {"filter": "boolean_0"},
    "`number_0 < 0.2 AND boolean_0`": {"filter": "number_0 < 0.2 AND boolean_0"},
    "`category_0 = 'label 1'`": {"filter": "category_0 = 'label 1'"},
    "`number_1 < 0.004`": {"filter": "number_1 < 0.004"},
    "`text_0 LIKE '%77%' AND number_1 < 0.003`": {"filter": "text_0 LIKE '%77%' AND number_1 < 0.003"},
    "`lat < 37.354`, which the embeddings reflect": {"filter": "lat < 37.354"},
    "The option `kind`": {"kind": ["venue"]},
    "The option `category`": {"category": [CUISINES[0]]},
    "The option `region`": {"region": ["District 100"]},
}
SHOWN_LIST_COUNT = 10  # that each user has ignored, drawn from their top 5 * K places
_BOOSTED_RULES = {
    "filter": "boolean_0",
    "boosts": [{"where": "number_0 < 0.02", "factor": 1.5}, {"where": "boolean_1", "factor": 0.8}],
}
SCENARIOS: dict[str, dict[str, Any]] = {
    "A filter": {"filter": "boolean_0"},
    "A filter and two boosts": _BOOSTED_RULES,
    "A filter, two boosts and fatigue": _BOOSTED_RULES | {"fatigue": 0.2},
    "Exploration": {"exploration": 0.1, "exploration_filter": "number_1 < 0.004"},
    "A category cap and diversity": {"max_per_category": 3, "diversity": 0.3},
}
_ATTRIBUTE_COUNTS = {
    AttributeType.NUMBER: 8,
    AttributeType.BOOLEAN: 4,
    AttributeType.CATEGORY: 5,
    AttributeType.CATEGORIES: 1,
    AttributeType.TEXT: 1,
    AttributeType.TIMESTAMP: 1,
}


def _generate_attribute(attribute_type: AttributeType, row_count: int, rng: np.random.Generator) -> pa.Array:
    match attribute_type:
        case AttributeType.NUMBER:
            return pa.array(rng.random(row_count))
        case AttributeType.BOOLEAN:
            return pa.array(rng.random(row_count) < 0.5)
        case AttributeType.TIMESTAMP:
            return pa.array(rng.integers(1 << 50, size=row_count), pa.timestamp("us", "UTC"))
        case AttributeType.CATEGORY:
            labels = [f"label {number}" for number in range(50)]
        case AttributeType.CATEGORIES:
            labels = [f"tag {number}|tag {number + 1}" for number in range(50)]
        case AttributeType.TEXT:
            labels = [f"The daily special is number {number}" for number in range(1000)]
    return pa.array(labels).take(rng.integers(len(labels), size=row_count))


def _load_context_with_attributes(workspace: Workspace) -> ServingContext:
    """Return a context in which every user gets the champion, and whose catalog has generated attributes."""
    loader = ContextLoader(workspace, lambda state: ["champion"])
    loader.refresh_context()
    context = loader.context
    rng = np.random.default_rng(0)
    types = {f"{kind}_{number}": kind for kind, count in _ATTRIBUTE_COUNTS.items() for number in range(count)}
    features = context.catalog.features
    for name, attribute_type in types.items():
        features = features.append_column(name, _generate_attribute(attribute_type, len(features), rng))
    catalog = replace(context.catalog, features=features, attribute_types=types)
    catalog.warm_up()
    champion = context.roles["champion"]
    champion = replace(champion, recommender=Recommender(catalog, champion.recommender.model))
    state = context.state.replace(experiment=None)
    return replace(context, catalog=catalog, state=state, roles=dict.fromkeys(context.roles, champion))


def _time_request(
    context: ServingContext, user_id: str, options: dict[str, Any], buffer: ImpressionBuffer | None = None
) -> float:
    """Return the CPU milliseconds from the request's options to the JSON of a full list from the model.

    That includes the write to `buffer` of a list that counts for fatigue.
    """
    start_seconds = time.process_time()
    query = RecommendationQuery(k=K, **options)
    result = recommend_places(context, RequestSubject.from_user_id(user_id), query)
    if buffer and result.fatigue_key:
        buffer.write_shown_list(result)
    response = result.response
    response.model_dump_json()
    milliseconds = 1000 * (time.process_time() - start_seconds)
    assert len(response.places) == K
    assert response.reason_code != "model_failed"
    return milliseconds


def _iter_hits(context: ServingContext, user_ids: list[str], options: dict[str, Any]) -> Iterator[bool]:
    """Yield whether each of the top K of each retriever's search is among the top K of an exact search."""
    recommender = context.roles["champion"].recommender
    query = RecommendationQuery(**options)
    requests = [load_user_context(context, RequestSubject.from_user_id(user_id), query).request for user_id in user_ids]
    allowed_rows = requests[0].scope.allowed_rows
    rows = np.arange(len(context.catalog.features)) if allowed_rows is None else allowed_rows.rows
    model_rows = recommender.find_model_rows(rows[context.catalog.is_eligible[rows]])
    embeddings = [item for item in get_query_embeddings(recommender, recommender.model, requests) if item is not None]
    for search, columns in recommender.retrievers.values():
        queries = np.array(embeddings)[:, columns]
        for embedding, exact_scores in zip(queries, queries @ search.vectors[model_rows].T, strict=True):
            if allowed_rows is None:
                [result] = search.search_top_k(embedding[None], K, [[]])
            else:
                result = recommender.get_filtered_search(search).search_top_k(embedding, K, allowed_rows, [])
            yield from result.scores >= np.partition(exact_scores, -K)[-K] - 1e-4


def measure_filters(workspace: Workspace) -> dict[str, dict[str, float]]:
    """Return each filter's match count, CPU milliseconds and recall. The filters alternate, with random users."""
    context = _load_context_with_attributes(workspace)
    all_user_ids = open_offline_day(workspace, "users", context.day).read_table(["user_id"])[0]
    rng = Random(0)

    def sample_user_id() -> str:
        return all_user_ids[rng.randrange(len(all_user_ids))].as_py()

    def sample_position() -> dict[str, float]:
        return {"lat": rng.uniform(37.35, 37.8), "lon": rng.uniform(126.75, 127.3)}

    with threadpool_limits(1):
        for options in ({}, {"filter": "number_7 < 0.5"}):  # The first requests build what all filters share.
            _time_request(context, sample_user_id(), options | sample_position())
        results = {name: {"first": _time_request(context, sample_user_id(), FILTERS[name])} for name in FILTERS}
        for key, sample_options in (("cached", dict), ("located", sample_position)):
            rounds = [
                [_time_request(context, sample_user_id(), options | sample_options()) for options in FILTERS.values()]
                for _ in range(REQUEST_COUNT)
            ]
            for name, milliseconds in zip(FILTERS, np.median(rounds, axis=0), strict=True):
                results[name][key] = float(milliseconds)
    user_ids = [sample_user_id() for _ in range(RECALL_USER_COUNT)]
    for name, options in FILTERS.items():
        matching_rows = context.catalog.filter_cache.find_rows(RecommendationQuery(**options))
        results[name]["matches"] = len(context.catalog.features if matching_rows is None else matching_rows)
        results[name]["recall"] = float(np.mean(list(_iter_hits(context, user_ids, options))))
    return results


def format_filter_rows(results: dict[str, dict[str, float]]) -> list[list[str]]:
    """Return the header and the rows of the table for the result of `measure_filters`."""
    baseline = results[NO_FILTER]
    rows = [["Filter", "Places", "First request", "Cached", "Ratio", "With a position", "Ratio", "Recall@10"]]
    for name, result in results.items():
        cells = [name, f"{result['matches']:,}", f"{result['first']:.0f} ms"]
        for key in ("cached", "located"):
            cells += [f"{result[key]:.2f} ms", f"{result[key] / baseline[key]:.2f}"]
        rows.append([*cells, f"{result['recall']:.3f}"])
    return rows


def _add_shown_lists(context: ServingContext, user_id: str, scenario: str, rng: Random) -> None:
    query = RecommendationQuery(k=5 * K, scenario=scenario)
    places = recommend_places(context, RequestSubject.from_user_id(user_id), query).response.places
    for _ in range(SHOWN_LIST_COUNT):
        place_ids = [place.place_id for place in rng.sample(places, K)]
        context.journal.add_shown_list(
            get_user_key(user_id), ShownList(scenario, context.clock.now().timestamp(), place_ids)
        )


def measure_scenarios(workspace: Workspace) -> dict[str, float]:
    """Return the median CPU milliseconds of a plain list and of each scenario's. They alternate, with random users."""
    context = _load_context_with_attributes(workspace)
    scenarios = {f"scenario{index}": ScenarioSettings(**rules) for index, rules in enumerate(SCENARIOS.values())}
    all_user_ids = open_offline_day(workspace, "users", context.day).read_table(["user_id"])[0]
    rng = Random(0)
    rounds = [
        [(name, all_user_ids[rng.randrange(len(all_user_ids))].as_py()) for name in ("default", *scenarios)]
        for _ in range(REQUEST_COUNT)
    ]
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        journal_workspace = Workspace(Path(directory), workspace.settings)
        journal_workspace.paths.data.mkdir()
        buffer = ImpressionBuffer(journal_workspace, ServerMetrics(is_multiprocess=False))
        with closing(buffer), closing(open_journal(journal_workspace, durable=False)) as journal:
            context = replace(context, settings=context.settings.replace(scenarios=scenarios), journal=journal)
            for requests in rounds:  # The users of all rows are prepared alike, so that caches favor none.
                for name, user_id in requests:
                    _add_shown_lists(context, user_id, name, rng)
            milliseconds = [
                [_time_request(context, user_id, {"scenario": name}, buffer) for name, user_id in requests]
                for requests in rounds
            ]
    return dict(zip([NO_RULES, *SCENARIOS], np.median(milliseconds, axis=0).tolist(), strict=True))


def format_scenario_rows(results: dict[str, float]) -> list[list[str]]:
    """Return the header and the rows of the table for the result of `measure_scenarios`."""
    rows = [[name, f"{value:.2f} ms", f"{value / results[NO_RULES]:.2f}"] for name, value in results.items()]
    return [["Scenario", "CPU time", "Ratio"], *rows]


if __name__ == "__main__":
    city_workspace = Workspace.open(Path(sys.argv[1]))
    if sys.argv[2:] == ["scenarios"]:
        table_rows = format_scenario_rows(measure_scenarios(city_workspace))
    else:
        table_rows = format_filter_rows(measure_filters(city_workspace))
    for row in table_rows:
        print(f"| {' | '.join(row)} |")
