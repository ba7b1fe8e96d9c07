"""Group commit of posted events: the requests that arrive during one commit share the next query and disk sync."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from dujour.core.answers import MAX_EVENTS, Event
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.base import Journal, JournalEntry
from dujour.recommend.context_loader import ContextLoader

# If requests arrived during a commit, the next group waits this long for the clients that the commit has released.
COMMIT_DELAY_SECONDS = 0.002


class _PendingRequest(NamedTuple):
    events: Sequence[Event]
    future: asyncio.Future[None]


class EventCommitter:
    """Validates and stores one group of requests at a time, on a thread. When idle, it starts a group at once."""

    def __init__(self, validator: PostedEventValidator, journal: Journal, loader: ContextLoader) -> None:
        self._validator = validator
        self._journal = journal
        self._loader = loader
        self._pending_requests: deque[_PendingRequest] = deque()
        self._commit_task: asyncio.Task[None] | None = None

    async def store_events(self, events: Sequence[Event]) -> None:
        """Return once the journal has committed `events`.

        Raises:
            DataValidationError: If any of `events` is invalid. The other requests of its group are stored.
            UnavailableError: If the journal cannot be written.
        """
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pending_requests.append(_PendingRequest(events, future))
        if self._commit_task is None or self._commit_task.done():
            self._commit_task = asyncio.create_task(self._commit_pending_requests())
        await future

    def _pop_group(self) -> list[_PendingRequest]:
        """Return the oldest requests, with no more events in total than one request may have."""
        group = [self._pending_requests.popleft()]
        event_count = len(group[0].events)
        while self._pending_requests and event_count + len(self._pending_requests[0].events) <= MAX_EVENTS:
            group.append(self._pending_requests.popleft())
            event_count += len(group[-1].events)
        return group

    def _commit_group(self, requests: Sequence[Sequence[Event]]) -> list[Exception | None]:
        """Store the valid `requests` in one transaction, and return each request's error or None."""
        results: Sequence[JournalEntry | Exception | None] = [None] * len(requests)
        commit_error = None
        try:
            results = self._validator.validate_requests(requests, self._loader.deleted_users)
            entries = [result for result in results if isinstance(result, JournalEntry)]
            if entries:
                self._journal.append_entries(entries)
        except Exception as error:
            commit_error = error
        return [result if isinstance(result, Exception) else commit_error for result in results]

    async def _commit_pending_requests(self) -> None:
        while self._pending_requests:
            group = self._pop_group()
            errors = await asyncio.to_thread(self._commit_group, [request.events for request in group])
            for request, error in zip(group, errors, strict=True):
                if request.future.cancelled():
                    continue
                if error:
                    request.future.set_exception(error)
                else:
                    request.future.set_result(None)
            if self._pending_requests:
                await asyncio.sleep(COMMIT_DELAY_SECONDS)
