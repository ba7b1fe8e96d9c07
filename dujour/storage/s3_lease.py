"""A distributed lock: an S3 object that its holder renews periodically. It needs no synchronized clocks."""

import threading
import time
import uuid
from contextlib import suppress

from tenacity import Retrying, retry_if_not_result, wait_fixed

from dujour.core.errors import UnavailableError
from dujour.storage import aws
from dujour.storage.s3_object import ObjectVersion, S3Object


class Lease:
    """A lease on `lock_object`.

    A waiter takes it over after observing no change for `lease_seconds`. The holder relies on it for half that time.
    """

    def __init__(self, lock_object: S3Object, lease_seconds: float) -> None:
        self._lock_object = lock_object
        self._lease_seconds = lease_seconds
        self._held_version: ObjectVersion | None = None
        self._renewed_at = 0.0
        self._observed_version: ObjectVersion | None = None
        self._observed_at = 0.0
        self._renewal_lock = threading.RLock()
        self._release_event = threading.Event()

    def _try_acquire(self, expected_version: ObjectVersion | None) -> bool:
        """Replace `expected_version` with a new token, and return whether this process holds the lease."""
        requested_at = time.monotonic()
        token = uuid.uuid4().hex.encode()
        new_version = self._lock_object.compare_and_swap(expected_version, token)
        self._held_version = new_version if new_version and new_version.body == token else None
        self._renewed_at = requested_at
        return self._held_version is not None

    def _renew_if_older(self, min_age_seconds: float) -> None:
        with self._renewal_lock:
            if self._held_version and time.monotonic() - self._renewed_at >= min_age_seconds:
                self._try_acquire(self._held_version)

    def _run_heartbeat(self) -> None:
        while not self._release_event.wait(self._lease_seconds / 4):
            with suppress(*aws.AWS_ERRORS):  # `verify_held` reports a persistent outage.
                self._renew_if_older(0)

    def _acquire_if_available(self) -> bool:
        """Take the lease if it is free or has expired, and return whether this process holds it."""
        current_version = self._lock_object.get()
        if current_version != self._observed_version:
            self._observed_version = current_version
            self._observed_at = time.monotonic()
        is_available = current_version is None or time.monotonic() - self._observed_at > self._lease_seconds
        return is_available and self._try_acquire(current_version)

    def acquire(self) -> None:
        """Block until the lease is free or has expired, then take it and renew it in a background thread."""
        retrying = Retrying(retry=retry_if_not_result(bool), wait=wait_fixed(min(1, self._lease_seconds / 10)))
        retrying(self._acquire_if_available)
        threading.Thread(target=self._run_heartbeat, daemon=True).start()

    def verify_held(self) -> None:
        """Check that this process still holds the lease. Call it before each write.

        Raises:
            UnavailableError: If another process has taken the lease over.
        """
        self._renew_if_older(self._lease_seconds / 2)
        if self._held_version is None:
            raise UnavailableError(
                f"This process stalled for over {self._lease_seconds:g} s, and another has acquired its lease.",
                "Retry the command. If this recurs, increase `storage.lease_seconds`.",
            )

    def release(self) -> None:
        self._release_event.set()
        with self._renewal_lock, suppress(*aws.AWS_ERRORS):  # If the deletion fails, the lease expires.
            held_version = self._held_version
            if held_version:
                self._held_version = None
                self._lock_object.delete_object(held_version)
