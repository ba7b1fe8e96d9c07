"""Dynamic batching of the requests that are ready in one iteration of the event loop. It never waits for more."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from dujour.inference.loaded_model import MAX_SEPARATE_USERS

MAX_BATCH_SIZE = MAX_SEPARATE_USERS  # A request's scores therefore do not depend on its batch.

RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT")


class RequestBatcher(Generic[RequestT, ResultT]):
    """Calls `process_batch`, which returns one result per request, on the event loop."""

    def __init__(self, process_batch: Callable[[Sequence[RequestT]], Sequence[ResultT]]) -> None:
        self._process_batch = process_batch
        self._pending: list[tuple[RequestT, asyncio.Future[ResultT]]] = []

    def submit_request(self, request: RequestT) -> "asyncio.Future[ResultT]":
        loop = asyncio.get_running_loop()
        if not self._pending:
            loop.call_soon(self._run_batch)
        future: asyncio.Future[ResultT] = loop.create_future()
        self._pending.append((request, future))
        return future

    def _run_batch(self) -> None:
        batch = [(request, future) for request, future in self._pending[:MAX_BATCH_SIZE] if not future.cancelled()]
        del self._pending[:MAX_BATCH_SIZE]
        try:
            results = self._process_batch([request for request, _ in batch])
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
        if self._pending:  # This batch's responses are sent first.
            asyncio.get_running_loop().call_soon(self._run_batch)
