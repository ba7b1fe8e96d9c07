"""Measure how long a worker takes to apply posted places, what that costs its requests, and trending and search.

`python -m benchmarks.live_catalog WORKSPACE` prints the table for an existing city workspace and its champion. It runs
in one process, and posts its places to a temporary journal.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from threadpoolctl import threadpool_limits

from dujour.core.answers import PlaceQuery, RecommendationQuery, RequestSubject
from dujour.core.catalog_messages import PlaceSearchQuery
from dujour.core.workspace import Workspace
from dujour.data.journal.base import Journal
from dujour.data.journal.sqlite_journal import SqliteJournal
from dujour.features.offline_store import open_offline_day
from dujour.recommend import catalog_lists
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.live_updates import LiveUpdates
from dujour.recommend.posted_row_cache import PostedRowCache
from dujour.recommend.service import recommend_places
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.trending import PostedVisitorCounter

REQUEST_COUNT = 300
CATALOG_REQUEST_COUNT = 10
BULK_PLACE_COUNT = 1000


def _measure_milliseconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def _format_latencies(milliseconds: list[float]) -> str:
    return f"median {np.median(milliseconds):.1f} ms, maximum {max(milliseconds):.0f} ms"


class _Worker:
    """The champion's context of `workspace`, which follows the posted rows of `journal`."""

    def __init__(self, workspace: Workspace, journal: Journal) -> None:
        loader = ContextLoader(workspace, lambda state: ["champion"])
        loader.refresh_context()
        self.context: ServingContext = replace(loader.context, state=loader.context.state.replace(experiment=None))
        self.context.catalog.warm_up()
        self._journal = journal
        self._posted_rows = PostedRowCache(journal)
        self._user_ids = open_offline_day(workspace, "users", self.context.day).read_table(["user_id"])[0]
        self._rng = Random(0)

    def post_places(self, count: int, id_prefix: str, **values: object) -> None:
        """Post copies of `count` random places, with `id_prefix` before their ids and with `values`."""
        features = self.context.catalog.features.select(
            ["place_id", "name", "category", "region", "kind", "lat", "lon"]
        )
        for place in features.take(self._rng.sample(range(len(features)), count)).to_pylist():
            self._journal.append_row("places", place | {"place_id": id_prefix + place["place_id"]} | values)

    def apply_places(self) -> None:
        self.context = LiveUpdates(self._posted_rows, warm_up=True).update_context(self.context)

    def time_list(self) -> float:
        subject = RequestSubject.from_user_id(self._user_ids[self._rng.randrange(len(self._user_ids))].as_py())
        return _measure_milliseconds(partial(recommend_places, self.context, subject, RecommendationQuery()))

    def time_lists(self) -> str:
        return _format_latencies([self.time_list() for _ in range(REQUEST_COUNT)])


def measure_live_catalog(workspace: Workspace, journal: Journal) -> dict[str, str]:
    """Return the formatted wall-clock time of each operation."""
    worker = _Worker(workspace, journal)
    worker.time_lists()  # The first requests load the inference backend.
    results = {"A list, before any update": worker.time_lists()}
    for name, post_places in {
        "Apply a closure": partial(worker.post_places, 1, "", closed_at=0),
        "Apply a new place": partial(worker.post_places, 1, "new "),
        f"Apply {BULK_PLACE_COUNT:,} new places": partial(worker.post_places, BULK_PLACE_COUNT, "bulk "),
    }.items():
        post_places()
        results[name] = f"{_measure_milliseconds(worker.apply_places) / 1000:.2f} s"
    results["A list, after those"] = worker.time_lists()
    worker.post_places(1, "concurrent ")
    with ThreadPoolExecutor(1) as executor:
        update = executor.submit(worker.apply_places)
        milliseconds = [worker.time_list()]
        while not update.done():
            milliseconds.append(worker.time_list())
        update.result()
    results["A list, during an update"] = _format_latencies(milliseconds)
    context = worker.context
    search_query = PlaceSearchQuery(q=context.catalog.get_place_summaries([0])[0]["name"])
    for name, list_places in {
        "Trending": partial(catalog_lists.list_trending_places, context, PostedVisitorCounter(journal), PlaceQuery()),
        "Search by name": partial(catalog_lists.search_places, context, search_query),
    }.items():
        results[name] = _format_latencies([_measure_milliseconds(list_places) for _ in range(CATALOG_REQUEST_COUNT)])
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        scratch_journal = SqliteJournal(Path(directory) / "journal.db", durable=False, timeout_seconds=10)
        with closing(scratch_journal):
            for operation, text in measure_live_catalog(Workspace.open(Path(sys.argv[1])), scratch_journal).items():
                print(f"| {operation} | {text} |")
