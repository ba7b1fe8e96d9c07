"""Applies the posted places and users to a ServingContext, until a run's features include them."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dujour.core.array_utils import replace_elements
from dujour.core.errors import UnavailableError
from dujour.core.schema import SCHEMA
from dujour.core.settings import Settings
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.journal.posted_rows import RowValues, build_row_table
from dujour.features.queries import format_grid_cell
from dujour.recommend.catalog_updates import OpeningPeriods
from dujour.recommend.live_catalog import update_catalog
from dujour.recommend.posted_row_cache import PostedRowCache

if TYPE_CHECKING:
    from dujour.recommend.serving_context import ServingContext

logger = logging.getLogger(__name__)

# After an update, the next one waits this many times its duration, so that updates take a bounded share of a core.
PAUSE_FACTOR = 2


def _fill_regions(places: pa.Table, settings: Settings) -> pa.Table:
    """Give each of `places` that has a position and no region its grid cell, as the features do."""
    unassigned_latitudes = places["lat"].filter(places["region"].is_null()).drop_null()
    if not (settings.features.region_km and len(unassigned_latitudes)):
        return places
    grid_cell = format_grid_cell("lat", "lon", settings.features.region_km)
    with open_duckdb() as db:
        regions = db.from_arrow(places).project(f"coalesce(region, {grid_cell})").to_arrow_table()[0]
    return places.set_column(places.schema.get_field_index("region"), "region", regions)


class LiveUpdates:
    """Derives contexts with the rows of `posted_rows`. The caller must serialize its calls.

    Args:
        posted_rows: The rows to apply.
        warm_up: Whether to build a new catalog's indexes before it serves, rather than on first use.
    """

    def __init__(self, posted_rows: PostedRowCache, *, warm_up: bool) -> None:
        self._posted_rows = posted_rows
        self._warm_up = warm_up
        self._pending_log: EventLog | None = None  # set until the rows have been reloaded for it
        self._is_incomplete = False  # whether the context may lack rows that are no longer marked as changed
        self._change_times: dict[str, float] = {}  # by place id: the Unix timestamp at which it next opens or closes
        self._paused_until = -math.inf  # on the monotonic clock

    def _apply_places(self, context: "ServingContext", rows_by_id: Mapping[str, RowValues]) -> "ServingContext":
        places = build_row_table(context.settings.schema.places, rows_by_id.values())
        periods = OpeningPeriods.from_table(places, np.arange(len(places)))
        now = context.clock.now().timestamp()
        places = _fill_regions(places, context.settings).append_column("open", pa.array(periods.is_open_at(now)))
        catalog, rows = update_catalog(context.catalog, places)
        if self._warm_up:
            catalog.warm_up()
        recommenders = {model.recommender for model in context.roles.values()}
        updated_recommenders = {recommender: recommender.replace_catalog(catalog) for recommender in recommenders}
        roles = {
            role: replace(model, recommender=updated_recommenders[model.recommender])
            for role, model in context.roles.items()
        }
        change_times = self._change_times | dict(zip(rows_by_id, periods.list_next_changes(now).tolist(), strict=True))
        self._change_times = {key: change_time for key, change_time in change_times.items() if change_time < math.inf}
        bids = replace_elements(context.bids, rows, places["bid"].to_numpy(), len(catalog.features))
        return replace(context, catalog=catalog, roles=roles, bids=bids)

    def _apply_changes(self, context: "ServingContext") -> "ServingContext":
        posted_rows = self._posted_rows
        include_unchanged = self._is_incomplete
        self._is_incomplete = True
        users = posted_rows.pop_changed_rows(SCHEMA.users.name, include_unchanged=include_unchanged)
        exclusions = context.user_exclusions
        opted_out_ids = {user_id for user_id, values in users.items() if values.get("discoverable") is False}
        if not opted_out_ids <= exclusions.undiscoverable_ids:
            exclusions = replace(exclusions, undiscoverable_ids=exclusions.undiscoverable_ids | opted_out_ids)
            context = context.replace_user_exclusions(exclusions)
        places = posted_rows.pop_changed_rows(SCHEMA.places.name, include_unchanged=include_unchanged)
        now = context.clock.now().timestamp()
        all_places = posted_rows.get_rows(SCHEMA.places.name)
        for place_id, change_time in self._change_times.items():
            if change_time <= now and place_id in all_places:
                places[place_id] = all_places[place_id]
        if places:
            context = self._apply_places(context, places)
        self._is_incomplete = False
        return context

    def _read_journal(self) -> None:
        if self._pending_log:
            self._posted_rows.reload_rows(self._pending_log)
            self._pending_log = None
            self._is_incomplete = True
        else:
            self._posted_rows.read_new_rows()

    def initialize_context(self, context: "ServingContext", log: EventLog) -> "ServingContext":
        """Return the newly loaded `context` with all posted rows, or with the cached ones if the journal fails.

        A failure is only logged, so that a release still loads. `update_context` then tries again.
        """
        self._pending_log = log
        self._is_incomplete = True
        self._change_times = {}
        try:
            self._read_journal()
        except UnavailableError as error:
            logger.warning("Cannot read the posted places and users. %s", error)
        try:
            return self._apply_changes(context)
        except Exception:
            logger.exception("Cannot apply the posted places and users.")
            return context

    def update_context(self, context: "ServingContext") -> "ServingContext":
        """Return `context`, which this object returned last, with the rows that were posted since.

        Raises:
            UnavailableError: If the journal cannot be read.
        """
        start_time = time.monotonic()
        if start_time < self._paused_until:
            return context
        self._read_journal()
        updated_context = self._apply_changes(context)
        if updated_context is not context:
            end_time = time.monotonic()
            self._paused_until = end_time + PAUSE_FACTOR * (end_time - start_time)
        return updated_context
