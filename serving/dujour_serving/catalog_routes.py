"""The routes of the live catalog: they store places and users, and list places without a model."""

from contextlib import suppress
from typing import Annotated

from fastapi import FastAPI, Query
from starlette.exceptions import HTTPException

from dujour.core.answers import PlaceQuery
from dujour.core.catalog_messages import PlaceListResponse, PlaceRow, PlaceSearchQuery, PostedRowModel, UserRow
from dujour.core.errors import UnavailableError
from dujour.core.response_models import IngestResponse
from dujour.core.schema import SCHEMA
from dujour.data.ingest.api_rows import PostedRowValidator
from dujour.data.journal.base import Journal
from dujour.recommend import catalog_lists
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.trending import PostedVisitorCounter
from dujour_serving.fast_route import PathId

MAX_PENDING_IDS = 100_000  # of each table. Every worker holds their rows in memory until the next run.


def add_catalog_routes(app: FastAPI, loader: ContextLoader, validator: PostedRowValidator, journal: Journal) -> None:
    """Add the routes that store places and users in `journal`, and the trending and search routes."""
    visitor_counter = PostedVisitorCounter(loader.catalog_journal)

    def store_row(table: str, entity_id: str, body: PostedRowModel) -> IngestResponse:
        row = dict(iter(body))  # `dict(body)` would call the value of an extra key named `keys`.
        values = validator.validate_row(table, entity_id, row)
        if table == SCHEMA.users.name and loader.deleted_users.has_user(entity_id):
            return IngestResponse(accepted=1)
        pending_rows = loader.posted_rows.get_rows(table)
        if len(pending_rows) >= MAX_PENDING_IDS and entity_id not in pending_rows:
            raise HTTPException(
                429,
                f"{MAX_PENDING_IDS:,} {table} have been posted since the last run, which is the limit. "
                f"Put the others in the {table} file, or send them after the next run.",
            )
        journal.append_row(table, values)
        with suppress(UnavailableError):  # The row is stored, and the background task reads it later.
            loader.posted_rows.read_new_rows()
        return IngestResponse(accepted=1)

    @app.put("/v1/places/{place_id:path}", name="put_place")
    def put_place(place_id: PathId, body: PlaceRow) -> IngestResponse:
        """Add or replace a place. Lists reflect it within seconds, and the next run ingests it."""
        return store_row(SCHEMA.places.name, place_id, body)

    @app.put("/v1/users/{user_id:path}", name="put_user")
    def put_user(user_id: PathId, body: UserRow) -> IngestResponse:
        """Add or replace a user. Lists reflect it within a second, and the next run ingests it."""
        return store_row(SCHEMA.users.name, user_id, body)

    @app.get("/v1/places/trending", name="trending_places")
    def list_trending_places(query: Annotated[PlaceQuery, Query()]) -> PlaceListResponse:
        """List the places with the most recent new visitors, including those of the events just posted."""
        return catalog_lists.list_trending_places(loader.context, visitor_counter, query)

    @app.get("/v1/places", name="search_places")
    def search_places(query: Annotated[PlaceSearchQuery, Query()]) -> PlaceListResponse:
        """Search the open places by name, ignoring case, width, accents and spacing."""
        return catalog_lists.search_places(loader.context, query)
