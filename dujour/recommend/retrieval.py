"""Stage 2, retrieve candidates: collects places from the model's vector searches and from the heuristic sources."""

from collections.abc import Iterator, Sequence

import numpy as np

from dujour.inference.loaded_model import LoadedModel
from dujour.inference.vector_index import VectorSearch
from dujour.ranking.candidates import find_candidates
from dujour.ranking.query import RankingQuery
from dujour.recommend.candidates import (
    NO_CANDIDATES,
    Candidates,
    CandidateScope,
    RequestContext,
    SourceName,
    SourceResult,
    add_source,
    merge_source_rows,
)
from dujour.recommend.new_place_candidates import NEW_PLACES_SOURCE, find_new_place_source, merge_new_places
from dujour.recommend.recommender import Recommender
from dujour.registry.artifacts import ScoreType

# The minimum number of candidates from the model, and of nearby ones, when distance will reorder them.
MIN_CANDIDATES_WITH_POSITION = 200
BOOSTED_CANDIDATE_COUNT = 20

Sources = dict[str, SourceResult]


def _search_vectors(
    recommender: Recommender,
    search: VectorSearch,
    queries: Sequence[np.ndarray],
    scopes: Sequence[CandidateScope],
    k: int,
) -> Iterator[SourceResult]:
    """Yield the top `k` catalog rows for each query, within its scope. Queries with no filter are searched together."""
    excluded_rows = [recommender.find_model_rows(scope.excluded_rows) for scope in scopes]
    unfiltered_indices = [index for index, scope in enumerate(scopes) if scope.allowed_rows is None]
    unfiltered_results = search.search_top_k(
        np.array([queries[index] for index in unfiltered_indices]),
        k,
        [excluded_rows[index] for index in unfiltered_indices],
    )
    for query, scope, query_excluded_rows in zip(queries, scopes, excluded_rows, strict=True):
        if scope.allowed_rows is None:
            result = next(unfiltered_results)
        else:
            result = recommender.get_filtered_search(search).search_top_k(
                query, k, scope.allowed_rows, query_excluded_rows
            )
        source = SourceResult(recommender.catalog_rows[result.rows], result.scores)
        if len(recommender.catalog.proxy_rows):
            source = merge_new_places(recommender, search, query, scope, source, k)
        yield source


def _run_retrievers(
    recommender: Recommender, requests: Sequence[RequestContext], queries: Sequence[np.ndarray | None], k: int
) -> list[Sources]:
    """Return each retriever's top `k` per request, or no source for a request whose query is None."""
    sources_by_request: list[Sources] = [{} for _ in requests]
    queries_by_index = {index: query for index, query in enumerate(queries) if query is not None}
    scopes = [requests[index].scope for index in queries_by_index]
    for name, (search, columns) in recommender.retrievers.items():
        source_queries = [query[columns] for query in queries_by_index.values()]
        results = _search_vectors(recommender, search, source_queries, scopes, k)
        for index, result in zip(queries_by_index, results, strict=True):
            sources_by_request[index][name] = result
    return sources_by_request


def _find_popular_source(recommender: Recommender, request: RequestContext, k: int) -> SourceResult:
    popularity = recommender.catalog.popularity
    return SourceResult(*popularity.rank_places(k, request.scope, request.history.home_region, request.point))


def _find_nearby_source(recommender: Recommender, request: RequestContext, k: int) -> SourceResult:
    assert request.point
    return SourceResult(*recommender.catalog.popularity.rank_nearby_places(k, request.scope, request.point))


def find_boosted_source(recommender: Recommender, request: RequestContext) -> SourceResult:
    """Return the most popular boosted places, which a large factor may raise even if no other source proposes them."""
    scope = request.scope._replace(allowed_rows=request.adjustments.boosted_rows)
    return _find_popular_source(recommender, request._replace(scope=scope), BOOSTED_CANDIDATE_COUNT)


def _build_single_stage_candidates(
    recommender: Recommender,
    request: RequestContext,
    source: SourceResult,
    search: VectorSearch,
    query: np.ndarray,
    score_type: ScoreType,
) -> Candidates:
    """Return the result of one vector search, and any nearby and boosted places, with their scores."""
    assert source.scores is not None
    sources: Sources = {SourceName.MODEL: source}
    if not (request.point or request.adjustments.boosted_rows):
        return Candidates(source.rows, source.scores, sources, True, score_type, is_filtered=True)
    if request.point:
        sources[SourceName.NEARBY] = _find_nearby_source(recommender, request, MIN_CANDIDATES_WITH_POSITION)
    if request.adjustments.boosted_rows:
        sources[SourceName.BOOSTED] = find_boosted_source(recommender, request)
    rows = merge_source_rows(sources)
    rows = rows[recommender.model_rows[rows] >= 0]
    scores = search.vectors[recommender.model_rows[rows]] @ query
    return Candidates(rows, scores, sources, True, score_type)


def _build_two_stage_candidates(
    recommender: Recommender, model: LoadedModel, request: RequestContext, sources: Sources, count: int
) -> Candidates:
    """Return the candidates of a second stage that reads no features, and so scores only its vocabulary.

    A click model can also score a user with no history, so it gets popular places if `sources` is empty.
    """
    has_known_history = bool(sources)
    if not has_known_history and model.info.meaning != "calibrated":
        return NO_CANDIDATES
    if not has_known_history:
        sources[SourceName.POPULAR] = _find_popular_source(recommender, request, count)
    elif request.point:
        sources[SourceName.NEARBY] = _find_nearby_source(recommender, request, count)
    if request.adjustments.boosted_rows:
        sources[SourceName.BOOSTED] = find_boosted_source(recommender, request)
    rows = merge_source_rows(sources)
    rows = rows[recommender.model_rows[rows] >= 0]
    from_model = has_known_history or bool(len(rows))
    return Candidates(rows, np.zeros(len(rows)), sources, from_model, model.info.meaning, needs_second_stage=True)


def build_ranking_query(recommender: Recommender, request: RequestContext, query: np.ndarray | None) -> RankingQuery:
    """Return the input of a ranker's features. `query` is the model's query embedding for the user, if it has one."""
    assert recommender.ranking_index
    retrievers = recommender.retrievers
    embeddings = {} if query is None else {name: query[retriever.columns] for name, retriever in retrievers.items()}
    return RankingQuery(
        recommender.ranking_index, request.history, request.time, request.point, embeddings, request.context
    )


def _build_ranker_candidates(
    recommender: Recommender,
    model: LoadedModel,
    request: RequestContext,
    sources: Sources,
    query: np.ndarray | None,
    k: int,
) -> Candidates:
    """Return the union of the retrievers' `sources` and the heuristic sources, or all of an explicit list of places."""
    ranking_query = build_ranking_query(recommender, request, query)
    scope = request.scope
    count = model.info.candidates
    if scope.source_name and scope.allowed_rows is not None:
        sources = {scope.source_name: SourceResult(scope.allowed_rows.rows)}
    else:
        is_eligible = recommender.catalog.is_eligible
        heuristic_rows = find_candidates(
            ranking_query, count, model.info.heuristic_sources, lambda rows: scope.build_mask(rows, is_eligible)
        )
        for name, source_rows in heuristic_rows.items():
            add_source(sources, name, SourceResult(source_rows))
        # A heuristic source proposes a bounded number of places before it is filtered, so a filter or the
        # earlier pages can empty it.
        is_filtered = scope.allowed_rows is not None
        if request.point and (is_filtered or len(heuristic_rows.get(SourceName.NEARBY, ())) < k):
            add_source(sources, SourceName.NEARBY, _find_nearby_source(recommender, request, count))
        if request.adjustments.boosted_rows:
            add_source(sources, SourceName.BOOSTED, find_boosted_source(recommender, request))
        if len(recommender.catalog.proxy_rows):
            add_source(sources, NEW_PLACES_SOURCE, find_new_place_source(recommender.catalog, request))
    rows = merge_source_rows(sources)
    if not scope.source_name and (scope.allowed_rows is not None or len(rows) < k):
        add_source(sources, SourceName.POPULAR, _find_popular_source(recommender, request, max(k, count)))
        rows = merge_source_rows(sources)
    return Candidates(
        rows,
        np.zeros(len(rows)),
        sources,
        True,
        model.info.meaning,
        needs_second_stage=True,
        ranking_query=ranking_query,
    )


def get_query_embeddings(
    recommender: Recommender, model: LoadedModel, requests: Sequence[RequestContext]
) -> list[np.ndarray | None]:
    """Return the model's query for each request, or None if no liked place is in the model's vocabulary."""
    users = [request.model_inputs for request in requests]
    proxy_ids = recommender.catalog.proxy_ids
    if proxy_ids:
        users = [user._replace(liked=[proxy_ids.get(place_id, place_id) for place_id in user.liked]) for user in users]
    return model.get_queries(users, bypass_cache=recommender.bypass_cache)


def retrieve_candidates(recommender: Recommender, requests: Sequence[RequestContext], k: int) -> list[Candidates]:
    """Return the candidates from which a list of `k` places is chosen, for each of `requests`.

    The result is NO_CANDIDATES for a request that the model cannot serve.
    """
    model = recommender.model
    if not model:
        return [NO_CANDIDATES] * len(requests)
    queries = get_query_embeddings(recommender, model, requests)
    count = max(k, model.info.candidates)
    if recommender.ranking_index:
        # An explicit list of places needs no search.
        search_queries = [
            None if request.scope.source_name else query for request, query in zip(requests, queries, strict=True)
        ]
        sources_by_request = _run_retrievers(recommender, requests, search_queries, count)
        return [
            _build_ranker_candidates(recommender, model, request, sources, query, k)
            for request, sources, query in zip(requests, sources_by_request, queries, strict=True)
        ]
    if model.info.candidates:
        sources_by_request = _run_retrievers(recommender, requests, queries, count)
        return [
            _build_two_stage_candidates(recommender, model, request, sources, count)
            for request, sources in zip(requests, sources_by_request, strict=True)
        ]
    return _retrieve_single_stage(
        recommender, next(iter(recommender.retrievers.values())).search, requests, queries, k, model.info.meaning
    )


def _retrieve_single_stage(
    recommender: Recommender,
    search: VectorSearch,
    requests: Sequence[RequestContext],
    queries: Sequence[np.ndarray | None],
    k: int,
    score_type: ScoreType,
) -> list[Candidates]:
    """Return each request's candidates from `search`, scored by their inner product with its query."""
    if any(request.point for request in requests):
        k = max(k, MIN_CANDIDATES_WITH_POSITION)
    known_queries = [query for query in queries if query is not None]
    scopes = [request.scope for request, query in zip(requests, queries, strict=True) if query is not None]
    results = _search_vectors(recommender, search, known_queries, scopes, k)
    return [
        NO_CANDIDATES
        if query is None
        else _build_single_stage_candidates(recommender, request, next(results), search, query, score_type)
        for request, query in zip(requests, queries, strict=True)
    ]


def retrieve_similar_places(recommender: Recommender, request: RequestContext, place_id: str, k: int) -> Candidates:
    """Return candidates by cosine similarity to `place_id` or its proxy, or NO_CANDIDATES if the model lacks it."""
    model = recommender.model
    model_row = recommender.model_rows[recommender.catalog.rows[place_id]] if model else -1
    if not model or model_row < 0:
        return NO_CANDIDATES
    query = model.place_directions[model_row]
    [candidates] = _retrieve_single_stage(recommender, recommender.similarity_search, [request], [query], k, "order")
    return candidates
