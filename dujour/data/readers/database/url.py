"""Parses `database.url`, and keeps its credentials out of messages."""

import os
import re
from urllib.parse import quote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from dujour.core.errors import UsageError

_VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")
_URL_HINT = (
    "Write it as postgresql://USER:${VARIABLE}@HOST/DATABASE. Percent-encode special characters outside a variable."
)


def _expand_variables(template: str) -> str:
    """Replace each `${NAME}` in `template`. A value in the user name or the password is percent-encoded."""

    def get_value(reference: re.Match[str]) -> str:
        name = reference[1]
        if name not in os.environ:
            raise UsageError(f"`database.url` refers to the variable {name}, which is not set.", "Export it.")
        return quote(os.environ[name], safe="") if "@" in template[reference.end() :] else os.environ[name]

    return _VARIABLE_REFERENCE.sub(get_value, template)


def parse_database_url(template: str) -> URL:
    """Return the URL that `template` gives in this process's environment.

    Raises:
        UsageError: If it is empty or invalid, or a variable is not set. The message never quotes the URL.
    """
    if not template:
        raise UsageError("A `sql:` source needs a database.", "Pass `--database URL`, or set `database.url`.")
    text = _expand_variables(template)
    if text.count("@") > 1:  # The rest of the password would be parsed as the host, which drivers print.
        raise UsageError("`database.url` has more than one @.", _URL_HINT)
    try:
        return make_url(text)
    except (ArgumentError, ValueError):
        raise UsageError("`database.url` is not a valid URL.", _URL_HINT) from None


def redact_credentials(message: str, template: str) -> str:
    """Return `message` without the passwords in the URL `template`, or the values of its variables."""
    url = parse_database_url(template)
    secrets = [
        url.password,
        *(value for name, values in url.normalized_query.items() if "password" in name for value in values),
        *(os.environ[name] for name in _VARIABLE_REFERENCE.findall(template)),
    ]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        message = message.replace(secret, "***")
    return message
