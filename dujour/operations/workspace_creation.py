"""Creates a workspace, after a preview has shown that its sources can be read."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dujour.core.settings import parse_settings
from dujour.core.workspace import Workspace
from dujour.data.ingest.preview import EventsPreview, TablePreview, preview_sources
from dujour.data.stored_frames import store_frames

logger = logging.getLogger(__name__)

_LITERAL_PASSWORD = re.compile(r"://[^:/]*:(?!\$\{).+@|password=(?!\$\{)")


def _make_sources_relative(log_values: dict[str, Any], root: Path) -> dict[str, Any]:
    """Return `log_values` with each source inside `root` as a relative path, which stays valid if `root` is moved."""
    source_paths = {name: Path(log_values[name]) for name in ("events", "places", "users") if name in log_values}
    return log_values | {
        name: str(path.relative_to(root)) for name, path in source_paths.items() if path.is_relative_to(root)
    }


def create_workspace(
    root: Path, values: dict[str, Any], origin: str, frame_paths: Mapping[str, Path] | None = None
) -> dict[str, TablePreview]:
    """Create a workspace in the resolved path `root`, and return the preview of each table, with the events first.

    Args:
        root: The directory of the new workspace.
        values: The unvalidated settings, by section.
        origin: The source of `values`, for error messages.
        frame_paths: By table, a Parquet file to copy into the store, in place of a source in `values`.

    Raises:
        UsageError: If a setting is invalid, a source does not exist, or `root` is a workspace already.
        DataValidationError: If a source cannot be read, or has no valid event.
    """
    frame_paths = frame_paths or {}
    settings = parse_settings(values | {"logs": _make_sources_relative(values["logs"], root)}, origin)
    frame_sources = {name: str(path) for name, path in frame_paths.items()}
    preview_settings = settings.replace(logs=settings.logs.replace(**frame_sources))
    previews = preview_sources(preview_settings, root)
    events_preview = previews.get("events")
    if isinstance(events_preview, EventsPreview) and events_preview.date_order:
        # The inferred order is stored, because the dates in a later file may be ambiguous.
        settings = settings.replace(logs=settings.logs.replace(date_order=events_preview.date_order))
    store_frames(Workspace.create(root, settings), frame_paths)
    if _LITERAL_PASSWORD.search(settings.database.url):
        logger.warning("dujour.toml holds the database's password. Replace it with ${VARIABLE}, and export that.")
    return previews
