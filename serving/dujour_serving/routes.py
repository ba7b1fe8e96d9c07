"""The routes of the API. Each has an explicit `name`, from which FastAPI derives its OpenAPI operation id."""

from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from dujour.core.answers import (
    FeatureRequest,
    HistoryOptions,
    IngestRequest,
    RankRequest,
    RecommendationQuery,
    RecommendationRequest,
    RequestSubject,
    SimilarPlacesQuery,
)
from dujour.core.response_models import (
    FeatureResponse,
    IngestResponse,
    RecommendationResponse,
    SimilarPlacesResponse,
    SimilarUsersResponse,
)
from dujour.core.schema import MAX_K
from dujour.core.workspace import Workspace
from dujour.deployment.scenario_status import describe_scenarios
from dujour.features.feast.health import check_online_store
from dujour.monitoring.empty_lists import EmptyListCounter
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.list_requests import build_batched_lists, prepare_request
from dujour_serving.auth import AccessControl
from dujour_serving.event_committer import EventCommitter
from dujour_serving.fast_route import PathId, RecommendationRoute
from dujour_serving.impression_buffer import ImpressionBuffer
from dujour_serving.metrics import ServerMetrics
from dujour_serving.request_batcher import RequestBatcher
from dujour_serving.workspace_collector import WorkspaceCollector

STATUS_CHANGE_COUNT = 20

ResultCount = Annotated[int, Query(ge=1, le=MAX_K)]
ListResponseT = TypeVar("ListResponseT", RecommendationResponse, SimilarPlacesResponse)


def add_recommendation_routes(
    app: FastAPI,
    loader: ContextLoader,
    access_control: AccessControl,
    impression_buffer: ImpressionBuffer,
    empty_list_counter: EmptyListCounter,
    metrics: ServerMetrics,
) -> None:
    """Add the routes that list places or users."""
    batcher = RequestBatcher(build_batched_lists)

    def check_history_scope(request: Request, subject: RequestSubject, options: HistoryOptions) -> None:
        """Require the scope `history` if the response would reveal events that the caller has not sent."""
        if options.reveals_history and (subject.user_id or subject.session_id):
            access_control.check_key(request.headers, "history")

    def record_result(result: service.ServiceResult[ListResponseT]) -> ListResponseT:
        """Log the impressions of `result`, count it in the metrics, and return its response."""
        if result.fatigue_key:
            impression_buffer.write_shown_list(result)
        if result.is_empty_list:
            empty_list_counter.count_list(result.scenario)
        impression_buffer.add_rows(result.impressions)
        metrics.count_list(result.response)
        return result.response

    def recommend_for_user(
        request: Request, user_id: PathId, query: Annotated[RecommendationQuery, Query()]
    ) -> RecommendationResponse:
        """Recommend places with the user's assigned arm. They are logged as impressions."""
        subject = RequestSubject.from_user_id(user_id)
        check_history_scope(request, subject, query)
        return record_result(service.recommend_places(loader.context, subject, query))

    async def recommend_on_event_loop(
        request: Request, user_id: str, query: RecommendationQuery
    ) -> RecommendationResponse:
        """Return the result of `recommend_for_user`, in a batch with concurrent requests if there is a ranker."""
        subject = RequestSubject.from_user_id(user_id)
        check_history_scope(request, subject, query)
        list_request = prepare_request(loader.context, subject, query)
        batched_list = await batcher.submit_request(list_request) if list_request.context.has_ranker else None
        result = service.complete_request(list_request, batched_list)
        # The write for fatigue may wait for another process's lock.
        return await run_in_threadpool(record_result, result) if result.fatigue_key else record_result(result)

    # RecommendationRoute reads these two.
    app.state.loader = loader
    app.state.recommend_on_event_loop = recommend_on_event_loop
    app.router.add_api_route(
        "/v1/users/{user_id:path}/recommendations",
        recommend_for_user,
        name="recommendations",
        route_class_override=RecommendationRoute,
    )

    @app.post("/v1/recommendations", name="recommendations_for")
    def recommend_for_subject(request: Request, body: RecommendationRequest) -> RecommendationResponse:
        """Recommend places for the user, session or history in the request body."""
        check_history_scope(request, body, body)
        return record_result(service.recommend_places(loader.context, body, body))

    @app.post("/v1/rank", name="rank")
    def rank_places(request: Request, body: RankRequest) -> RecommendationResponse:
        """Rank the candidate places in the request body, by score or by bid."""
        check_history_scope(request, body, body)
        return record_result(service.rank_candidates(loader.context, body))

    @app.get("/v1/users/{user_id:path}/similar", name="similar_users")
    def find_similar_users(
        request: Request, user_id: PathId, k: ResultCount = 10, explain: bool = False
    ) -> SimilarUsersResponse:
        """Find the most similar users. `explain` adds the places that both users like, and needs an admin key."""
        if explain:
            access_control.check_key(request.headers, "admin")
        context = loader.context
        result = service.find_similar_users(context, user_id, k, explain=explain)
        experiment = context.state.experiment
        experiment_config = experiment.config if experiment else context.settings.experiment
        if experiment_config.role == "similar":
            impression_buffer.add_rows(result.impressions)
        return result.response

    @app.get("/v1/places/{place_id:path}/similar", name="similar_places")
    def find_similar_places(place_id: PathId, query: Annotated[SimilarPlacesQuery, Query()]) -> SimilarPlacesResponse:
        """Find the open places that are most similar to `place_id`. A list for a user or a session is logged."""
        return record_result(service.find_similar_places(loader.context, place_id, query))


def add_data_routes(app: FastAPI, loader: ContextLoader, committer: EventCommitter, metrics: ServerMetrics) -> None:
    """Add the routes that store events and read features."""

    @app.post("/v1/events", name="events")
    async def ingest_events(body: IngestRequest) -> IngestResponse:
        """Store a batch of events atomically. They affect the next response, and are ingested by the next run."""
        await committer.store_events(body.events)
        metrics.event_counter.inc(len(body.events))
        return IngestResponse(accepted=len(body.events))

    @app.post("/v1/features", name="features")
    def lookup_features(body: FeatureRequest) -> FeatureResponse:
        """Read feature values from Feast's online store, as of the last run. Needs an admin key."""
        values = loader.context.features.lookup_features(body.features, body.feature_service, body.entities)
        return FeatureResponse(features=values)


def add_monitoring_routes(app: FastAPI, workspace: Workspace, loader: ContextLoader, metrics: ServerMetrics) -> None:
    """Add the health probes, the metrics and the status."""
    workspace_registry = CollectorRegistry()
    workspace_registry.register(WorkspaceCollector(workspace, loader))

    @app.get("/health/live", name="live")
    async def check_liveness() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/health/ready", name="ready")
    def check_readiness() -> dict[str, int | None]:
        """Return the loaded release of each role. The status is 503 before the first run, or with no online store."""
        check_online_store(workspace, loader.context.day)
        return {role: deployed_model.release for role, deployed_model in loader.context.roles.items()}

    @app.get("/metrics", name="prometheus", response_class=Response)
    def get_metrics() -> Response:
        text = metrics.render_text(workspace, loader.current_context) + generate_latest(workspace_registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/status", name="overview")
    async def get_status() -> dict[str, Any]:
        """Return the recipe and release of each role, the variants, and the latest changes. Needs an admin key."""
        context = loader.context
        state = context.state
        return {
            "day": state.day,
            "serving": {role: str(arm) for role, arm in state.arms.items()},
            "scenarios": describe_scenarios(state, context.settings),
            "changes": state.changes[-STATUS_CHANGE_COUNT:],
        }
