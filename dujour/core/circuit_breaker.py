"""A circuit breaker, which keeps an unresponsive service from blocking every request."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dujour.core.errors import UnavailableError


@contextmanager
def acquire_with_timeout(lock: threading.Lock, timeout_seconds: float) -> Iterator[None]:
    """Hold `lock` for the block.

    Raises:
        TimeoutError: If `lock` is not acquired within `timeout_seconds`.
    """
    if not lock.acquire(timeout=timeout_seconds):
        raise TimeoutError(f"lock not acquired within {timeout_seconds:g} s")
    try:
        yield
    finally:
        lock.release()


class CircuitBreaker:
    """Opens after one of `error_types` is raised, and closes after a successful call.

    While it is open, one caller at a time probes the service, and the others fail immediately.
    """

    last_failure = -math.inf  # `time.monotonic()` at the latest failure of any breaker in this process

    def __init__(self, service_name: str, *error_types: type[Exception]) -> None:
        self._service_name = service_name
        self._error_types = error_types
        self._is_open = False
        self._probe_lock = threading.Lock()

    @contextmanager
    def guard_call(self) -> Iterator[None]:
        """Run the block as one call to the service.

        Raises:
            UnavailableError: If the breaker is open and another caller is probing the service.
        """
        is_half_open_probe = self._is_open
        if is_half_open_probe and not self._probe_lock.acquire(blocking=False):
            raise UnavailableError(f"{self._service_name} is not responding.", "Retry shortly.")
        try:
            yield
            self._is_open = False
        except self._error_types:
            self._is_open = True
            CircuitBreaker.last_failure = time.monotonic()
            raise
        finally:
            if is_half_open_probe:
                self._probe_lock.release()
