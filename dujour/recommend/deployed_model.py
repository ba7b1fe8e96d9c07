"""A loaded release in one serving role, with a record of its most recent calls."""

import copy
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from dujour.core.errors import UnavailableError
from dujour.deployment.arm import Arm
from dujour.recommend.recommender import Recommender
from dujour.recommend.user_embeddings import UserEmbeddingIndex

logger = logging.getLogger(__name__)

MAX_RECORDED_CALLS = 100

T = TypeVar("T")
RequestT = TypeVar("RequestT")


class ModelCall(NamedTuple):
    subject: str  # identifies the user, session, history or place of the request
    operation: Callable[["DeployedModel"], object]  # The watchdog replays it, on this model and on another.
    duration_seconds: float
    failed: bool


@dataclass(frozen=True)
class DeployedModel:
    """The recommender and user index of one role. If `arm` is None, there is no model, and lists are by popularity."""

    arm: Arm | None
    recommender: Recommender
    user_index: UserEmbeddingIndex | None
    calls: deque[ModelCall] = field(default_factory=lambda: deque(maxlen=MAX_RECORDED_CALLS))

    @property
    def release(self) -> int | None:
        return self.arm.release if self.arm else None

    def copy_without_cache(self) -> "DeployedModel":
        """Return a copy that ignores precomputed embeddings, so that two releases do the same work when compared."""
        recommender = copy.copy(self.recommender)
        recommender.bypass_cache = True
        user_index = self.user_index and self.user_index.copy_without_cache()
        return replace(self, recommender=recommender, user_index=user_index)

    def try_call(self, subject: str, operation: Callable[["DeployedModel"], T]) -> T | None:
        """Run `operation` on this model, and record the call.

        Returns None if it raises, because a request must get a response whatever the model does.
        """
        start_time = time.perf_counter()
        result = None
        try:
            result = operation(self)
        except UnavailableError:  # An outage does not count against the release.
            return None
        except Exception as error:
            if not any(call.failed for call in self.calls.copy()):
                # Log only the type, because the message may contain a user's history.
                logger.error(
                    "%s, failed (%s), so the popularity fallback serves the request.", self.arm, type(error).__name__
                )
        self.calls.append(ModelCall(subject, operation, time.perf_counter() - start_time, result is None))
        return result

    def try_batch(
        self,
        subjects: Sequence[str],
        requests: Sequence[RequestT],
        operation: Callable[[Sequence[RequestT], "DeployedModel"], list[T]],
    ) -> list[T]:
        """Run `operation` on all of `requests`, and record a call for each, with an equal share of the duration.

        Returns an empty list if it raises. That is not recorded, because the caller then passes each to `try_call`.
        """
        start_time = time.perf_counter()
        try:
            results = operation(requests, self)
        except Exception:
            return []
        duration_seconds = (time.perf_counter() - start_time) / len(requests)
        for subject, request in zip(subjects, requests, strict=True):
            self.calls.append(ModelCall(subject, partial(operation, [request]), duration_seconds, failed=False))
        return results
