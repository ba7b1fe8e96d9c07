"""Runs a server's periodic tasks on background threads."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dujour.core.errors import DujourError

logger = logging.getLogger(__name__)

DEFAULT_INTERVAL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 3  # A task that waits for S3 or reloads the online store must not block shutdown.


class PeriodicTask(NamedTuple):
    function: Callable[[], None]
    failure_message: str  # logged with the error, to state the effect of the failure
    interval_seconds: float = DEFAULT_INTERVAL_SECONDS
    blocks_startup: bool = True  # If it is False, the task's first run is on its own thread too.


def _run_task_once(task: PeriodicTask, previous_error: str = "") -> str:
    """Run `task`, and return the text of its error or an empty string. An error is logged unless it is a repeat."""
    try:
        task.function()
    except Exception as error:
        if str(error) != previous_error:
            logger.error("%s %s", task.failure_message, error, exc_info=not isinstance(error, DujourError))
        return str(error)
    return ""


@contextmanager
def run_periodic_tasks(*tasks: PeriodicTask) -> Iterator[None]:
    """Run each task once before entering the block, and then repeatedly on its own thread until the block exits."""
    stop_event = threading.Event()

    def repeat_task(task: PeriodicTask, previous_error: str) -> None:
        if not task.blocks_startup:
            previous_error = _run_task_once(task)
        while not stop_event.wait(task.interval_seconds):
            previous_error = _run_task_once(task, previous_error)

    threads = []
    for task in tasks:
        first_error = _run_task_once(task) if task.blocks_startup else ""
        threads.append(threading.Thread(target=repeat_task, args=[task, first_error], daemon=True))
    for thread in threads:
        thread.start()
    yield
    stop_event.set()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
