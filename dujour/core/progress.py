"""Reports the progress of long loops on standard error."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
LOG_INTERVAL_SECONDS = 3


def _show_progress_bar(items: Iterable[T], item_count: int, description: str) -> Iterator[T]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield from progress.track(items, total=item_count, description=escape(description))


def _log_progress(items: Iterable[T], item_count: int, description: str) -> Iterator[T]:
    last_logged_at = time.monotonic()
    for completed_count, item in enumerate(items):
        if time.monotonic() - last_logged_at > LOG_INTERVAL_SECONDS:
            logger.info("%s: %d%%", description, 100 * completed_count // max(1, item_count))
            last_logged_at = time.monotonic()
        yield item


def track_progress(items: Iterable[T], item_count: int, description: str) -> Iterator[T]:
    """Yield `items`, and report the completed fraction of `item_count`.

    A terminal shows a progress bar. A log, such as an Airflow task's, gets at most one line in LOG_INTERVAL_SECONDS.
    """
    report_progress = _show_progress_bar if sys.stderr.isatty() else _log_progress
    return report_progress(items, item_count, description)
