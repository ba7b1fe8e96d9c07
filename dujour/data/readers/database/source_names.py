"""The syntax of a SQL source, and the label that stands for it in manifests and messages."""

from dujour.core.base_model import compute_digest
from dujour.core.settings import LogSettings

SQL_PREFIX = "sql:"
LABEL_PREFIX = "database:"


def is_sql_source(source: str) -> bool:
    return source.startswith(SQL_PREFIX)


def get_source_label(source: str, table: str, logs: LogSettings) -> str:
    """Return the label of `source`. That of a configured source survives edits, so that they count as rewrites."""
    suffix = "" if source == getattr(logs, table) else f"-{compute_digest(source)}"
    return f"{LABEL_PREFIX}{table}{suffix}"


def resolve_label(source: str, table: str, logs: LogSettings) -> str:
    """Return the configured source of `table` if `source` is its label, and otherwise `source`."""
    return (
        getattr(logs, table) if source == f"{LABEL_PREFIX}{table}" and is_sql_source(getattr(logs, table)) else source
    )
