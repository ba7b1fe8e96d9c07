"""Buffers impressions and writes them to the journal in batches, so that no response waits for the disk."""

from collections import deque
from contextlib import suppress
from typing import Any

from dujour.core.errors import UnavailableError
from dujour.core.workspace import Workspace
from dujour.data.journal.factory import open_journal
from dujour.data.journal.shown_lists import MAX_SHOWN_PLACES, ShownList
from dujour.recommend.service import ServiceResult
from dujour_serving.metrics import ServerMetrics

FLUSH_INTERVAL_SECONDS = 0.02
MAX_BUFFERED_ROWS = 500_000
MAX_ROWS_PER_ENTRY = 500


class ImpressionBuffer:
    """An in-memory queue of impression rows for the journal."""

    def __init__(self, workspace: Workspace, metrics: ServerMetrics) -> None:
        self._journal = open_journal(workspace, durable=False)
        # A request waits for this connection, so it has the request's timeout, and never queues behind a flush.
        timeout_seconds = workspace.settings.serving.deadline_ms / 1000
        self._fatigue_journal = open_journal(workspace, durable=False, timeout_seconds=timeout_seconds)
        self._clock = workspace.clock
        self._metrics = metrics
        self._pending_rows: deque[dict[str, Any]] = deque()

    def close(self) -> None:
        self.flush_rows()
        self._journal.close()
        self._fatigue_journal.close()

    def write_shown_list(self, result: ServiceResult[Any]) -> None:
        """Store `result` for fatigue without buffering, so that the next request counts it on any worker.

        In a journal outage the list is served, and does not count.
        """
        assert result.fatigue_key
        place_ids = [row["place_id"] for row in result.impressions[:MAX_SHOWN_PLACES]]
        shown_list = ShownList(result.scenario, self._clock.now().timestamp(), place_ids)
        with suppress(UnavailableError):
            self._fatigue_journal.add_shown_list(result.fatigue_key, shown_list)

    def add_rows(self, rows: list[dict[str, Any]]) -> None:
        """Set the `timestamp` of one list's `rows` and queue them. Above MAX_BUFFERED_ROWS, drop and count the list."""
        if len(self._pending_rows) > MAX_BUFFERED_ROWS:
            self._metrics.unlogged_list_counter.inc()
            return
        timestamp = self._clock.now().isoformat()
        for row in rows:
            row["timestamp"] = timestamp
        self._pending_rows.extend(rows)

    def flush_rows(self) -> None:
        """Write the queued rows to the journal. If a write fails, its rows stay queued for the next call.

        Only one thread at a time may call this.
        """
        remaining_count = len(self._pending_rows)
        while remaining_count:
            rows = [self._pending_rows.popleft() for _ in range(min(remaining_count, MAX_ROWS_PER_ENTRY))]
            try:
                self._journal.append(rows)
            except BaseException:
                self._pending_rows.extendleft(reversed(rows))
                raise
            remaining_count -= len(rows)
