"""Read timeouts and a connection limit for uvicorn, which by default waits for a stalled client forever."""

import asyncio
import json
import resource
from collections import OrderedDict
from http import HTTPStatus
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

READ_TIMEOUT_SECONDS = 10
MIN_BYTES_PER_SECOND = 8 << 10
SHUTDOWN_TIMEOUT_SECONDS = 5
MAX_HEADER_BYTES = 1 << 20
# The remaining file descriptors are for releases, SQLite and Redis.
MAX_CONNECTIONS = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4


class TimeoutHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose client stalls while sending a request or receiving a response.

    Received bytes extend the deadline at MIN_BYTES_PER_SECOND, to at most READ_TIMEOUT_SECONDS from now.
    """

    # The connections of this worker that are waiting for their client, oldest first.
    _timers: ClassVar[OrderedDict["TimeoutHttpProtocol", asyncio.TimerHandle]] = OrderedDict()
    _client_deadline = 0.0
    _header_byte_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()
        if len(self.connections) > MAX_CONNECTIONS:
            oldest_connection = next(iter(self._timers))
            oldest_connection._close_connection(
                HTTPStatus.SERVICE_UNAVAILABLE, "The server has too many connections. Retry."
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_timer(len(data))
        is_reading_headers = self.cycle is None or self.cycle.scope is not self.scope
        self._header_byte_count = self._header_byte_count + len(data) if is_reading_headers else 0
        if self._header_byte_count > MAX_HEADER_BYTES:
            message = f"The request line and headers are over {MAX_HEADER_BYTES >> 20} MiB. Send the options in a body."
            self._close_connection(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_timer()

    def shutdown(self) -> None:
        """Disconnect a stalled client before uvicorn would cancel its request and log a traceback."""
        super().shutdown()
        self.loop.call_later(SHUTDOWN_TIMEOUT_SECONDS - 1, self._close_for_shutdown)

    def _close_for_shutdown(self) -> None:
        if self in self._timers:
            self._close_connection(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down. Retry.")

    def _update_timer(self, received_byte_count: int = 0) -> None:
        cycle = self.cycle
        is_handling_request = cycle is not None and not cycle.more_body and not cycle.response_complete
        if is_handling_request and not self.flow.write_paused:
            self._cancel_timer()
            return
        latest_deadline = self.loop.time() + READ_TIMEOUT_SECONDS
        if self in self._timers:
            extension_seconds = received_byte_count / MIN_BYTES_PER_SECOND
            self._client_deadline = min(latest_deadline, self._client_deadline + extension_seconds)
        else:
            self._client_deadline = latest_deadline
            self._timers[self] = self.loop.call_later(READ_TIMEOUT_SECONDS, self._check_deadline)

    def _cancel_timer(self) -> None:
        timer = self._timers.pop(self, None)
        if timer is not None:
            timer.cancel()

    def _check_deadline(self) -> None:
        remaining_seconds = self._client_deadline - self.loop.time()
        if remaining_seconds > 0:
            self._timers[self] = self.loop.call_later(remaining_seconds, self._check_deadline)
        else:
            message = f"The request stalled for {READ_TIMEOUT_SECONDS} seconds. Send it again."
            self._close_connection(HTTPStatus.REQUEST_TIMEOUT, message)

    def _close_connection(self, status: HTTPStatus, message: str) -> None:
        """Close the connection, with an error response unless one has been started on it."""
        self._cancel_timer()
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.transport.abort()  # close() would wait for the client to read the buffer
            return
        if self.cycle is None or not self.cycle.response_started:
            body = json.dumps({"error": message}).encode()
            headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + body)
        self.transport.close()
