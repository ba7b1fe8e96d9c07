"""Opens a Redis connection from a connection string in Feast's format."""

import json
import os
from contextlib import suppress
from typing import Any

from redis import Redis

from dujour.core.errors import UsageError


def connect_redis(connection_string: str, timeout_seconds: float, *, decode_responses: bool = True) -> Any:
    """Return a client for `connection_string`, which has the form `HOST:PORT,OPTION=VALUE,...`.

    It is parsed here because Feast's parser would require the slow import of Feast.

    Raises:
        UsageError: If it has another form. The message omits it, because it may contain a password.
    """
    try:
        return _create_client(os.path.expandvars(connection_string), timeout_seconds, decode_responses)
    except (TypeError, ValueError):
        raise UsageError(
            "`features.redis` is not of the form HOST:PORT,OPTION=VALUE,... with the options of redis-py.",
            'A value cannot contain a comma. Write such a password as a JSON string: password="one\\u002ctwo".',
        ) from None


def _create_client(connection_string: str, timeout_seconds: float, decode_responses: bool) -> Any:
    address, *option_texts = connection_string.split(",")
    options: dict[str, Any] = dict(option_text.split("=", 1) for option_text in option_texts)
    for name, text in options.items():
        with suppress(ValueError):
            options[name] = json.loads(text)
    host, port = address.split(":")
    options |= {
        "socket_timeout": timeout_seconds,
        "socket_connect_timeout": timeout_seconds,
        "retry": None,
        "decode_responses": decode_responses,
    }
    return Redis(host, int(port), **options)
