"""The timeout and the error text of a query that a user wrote, for both engines."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MAX_MESSAGE_LENGTH = 500


def describe_query_error(error: Exception) -> str:
    """Return an engine's message for a failed query on one line, without the SQL that it quotes."""
    message = " ".join(str(error).strip().partition("\n\n")[0].split())[:_MAX_MESSAGE_LENGTH]
    return message if message.endswith((".", "!", "?")) else f"{message}."


@contextmanager
def cancel_on_timeout(timeout_seconds: float, cancel_query: Callable[[], object]) -> Iterator[None]:
    """Call `cancel_query` from another thread if the block runs for `timeout_seconds`.

    Raises:
        TimeoutError: In place of the error with which the block then fails.
    """
    timed_out = threading.Event()

    def handle_timeout() -> None:
        timed_out.set()
        cancel_query()

    timer = threading.Timer(timeout_seconds, handle_timeout)
    timer.start()
    try:
        yield
    except Exception:
        if timed_out.is_set():
            raise TimeoutError from None
        raise
    finally:
        timer.cancel()
        timer.join()
