"""Describes the preview of a table, for `dujour init` and the Python API."""

from dujour.core.privacy import describe_private_places
from dujour.core.settings import FeatureSettings
from dujour.data.ingest.preview import EventsPreview, TablePreview
from dujour.data.readers.column_mapping import format_mapping_options


def describe_preview(preview: TablePreview) -> list[str]:
    """Return the lines that describe `preview`."""
    lines = [f"{preview.rows:,} rows in {preview.file}"]
    if isinstance(preview, EventsPreview):
        if preview.files != 1:
            prefix = f"the last {preview.files_read:,} of " if preview.files_read < preview.files else ""
            lines = [f"{preview.rows:,} rows in {prefix}{preview.files:,} files"]
        if preview.first_day:
            lines.append(
                f"{preview.users:,} users and {preview.places:,} places, from {preview.first_day} to {preview.last_day}"
            )
        lines += [f"{row_count:,} rows will be quarantined: {reason}" for reason, row_count in preview.reasons.items()]
        if preview.private_places:
            lines.append(describe_private_places(preview.private_places, FeatureSettings().min_unlisted_users))
        if preview.unknown_words:
            unknown_words = ", ".join(preview.unknown_words)
            lines.append(f"Unknown event types: {unknown_words}. Map each with `--event OURS=THEIRS`.")
    column_mappings = [
        canonical_name if canonical_name == source_name else f"{canonical_name}={source_name}"
        for canonical_name, source_name in preview.columns.items()
    ]
    lines.append("Columns: " + ", ".join(column_mappings))
    lines += [
        f"{row_count:,} rows will be kept without a value: {reason}"
        for reason, row_count in preview.invalid_attributes.items()
    ]
    if preview.suggested:
        lines.append(f"Suggested for unused columns: {format_mapping_options(preview.suggested)}")
    if preview.unused:
        lines.append("Columns that are not read, each with the options that declare it as an attribute:")
        lines += [f"  {column.header}: {column.options}" for column in preview.unused]
        if isinstance(preview, EventsPreview):
            lines.append(
                "Models read the events' categories and booleans as request context. "
                "List any that is known only after its event in `attributes.outcomes`."
            )
    return lines
