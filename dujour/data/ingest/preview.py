"""Reads the configured files as a dry run, so that a wrong mapping is rejected before a workspace is created."""

import logging
from datetime import UTC, date, datetime
from itertools import accumulate
from pathlib import Path

import duckdb

from dujour.core.base_model import FrozenModel
from dujour.core.columns import TableSchema, get_public_name
from dujour.core.errors import DataValidationError, UsageError
from dujour.core.privacy import count_private_places
from dujour.core.schema import Schema
from dujour.core.settings import FeatureSettings, LogSettings, Settings
from dujour.data.deleted_users import DeletedUsers
from dujour.data.engines.base import QueryEngine
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.engines.duckdb_engine import DuckDBEngine
from dujour.data.ingest.attribute_checks import SourceColumns, count_invalid_values, describe_missing_attributes
from dujour.data.ingest.staging import load_incoming
from dujour.data.ingest.unused_columns import UnusedColumn, describe_unused_columns
from dujour.data.readers.column_mapping import ColumnMapping, normalize_header, suggest_columns
from dujour.data.readers.database.source_names import is_sql_source
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.input_files import FORMAT_HINT, InputFile, get_file_version
from dujour.data.readers.sources import find_configured_inputs
from dujour.data.validation.quarantine_codes import QuarantineCode

logger = logging.getLogger(__name__)

MAX_PREVIEW_BYTES = 100 << 20  # The total size of the event files to read, counted from the last file.


class TablePreview(FrozenModel):
    """The preview of one table. `file` is its last file, which `columns`, `suggested` and `unused` describe."""

    file: str
    rows: int
    columns: dict[str, str]
    suggested: dict[str, str]
    unused: list[UnusedColumn]  # Without the columns in `suggested`.
    invalid_attributes: dict[str, int] = {}  # The number of unparsable values of attributes for each reason.


class EventsPreview(TablePreview):
    """The preview of the events, with statistics of the last `files_read` of the `files`."""

    files_read: int
    files: int
    users: int
    places: int
    first_day: date | None
    last_day: date | None
    reasons: dict[str, int]  # The number of invalid rows for each quarantine reason.
    unknown_words: list[str]
    date_order: str
    private_places: int = 0


def _build_table_preview(
    db: duckdb.DuckDBPyConnection,
    file: InputFile,
    column_mapping: ColumnMapping,
    schema: TableSchema,
    settings: LogSettings,
    row_count: int,
) -> TablePreview:
    suggested = suggest_columns(
        (column for column in schema if column.name not in column_mapping.mapping), column_mapping.unused
    )
    unused_headers = [header for header in column_mapping.unused if header not in suggested.values()]
    is_small = int(get_file_version(file)[0]) <= MAX_PREVIEW_BYTES
    return TablePreview(
        file=str(file),
        rows=row_count,
        columns={get_public_name(name): header for name, header in column_mapping.mapping.items()},
        suggested=suggested,
        unused=describe_unused_columns(db, file, schema, settings, unused_headers, suggest_types=is_small),
    )


def _preview_events(
    engine: QueryEngine, files: list[InputFile], schema: Schema, settings: LogSettings
) -> EventsPreview:
    cumulative_sizes = accumulate(int(get_file_version(file)[0]) for file in reversed(files))
    sampled_files = files[-max(1, sum(size <= MAX_PREVIEW_BYTES for size in cumulative_sizes)) :]
    column_mappings = load_incoming(engine, sampled_files, (), schema, settings, datetime.now(UTC), 0, DeletedUsers())
    db = engine.db
    reason_counts = dict(db.sql("SELECT reason, count(*) FROM incoming GROUP BY 1 ORDER BY 2 DESC").fetchall())
    [(user_count, place_count, first_day, last_day)] = db.sql(
        "SELECT count(DISTINCT user_id), count(DISTINCT place_id), min(day), max(day) FROM incoming WHERE reason ISNULL"
    ).fetchall()
    unknown_words = db.execute(
        "SELECT DISTINCT text ->> 'event' FROM incoming WHERE code = ? ORDER BY 1 LIMIT 10",
        [QuarantineCode.UNKNOWN_EVENT.value],
    ).fetchall()
    invalid_attributes = db.sql(
        "SELECT attribute_reason, count(*) FROM incoming WHERE attribute_reason IS NOT NULL GROUP BY 1 ORDER BY 1"
    ).fetchall()
    table_preview = _build_table_preview(
        db, sampled_files[-1], column_mappings[-1], schema.event_file, settings, sum(reason_counts.values())
    )
    date_orders = {column_mapping.date_order for column_mapping in column_mappings} - {""}
    return EventsPreview(
        **dict(table_preview.replace(invalid_attributes=dict(invalid_attributes))),
        files_read=len(sampled_files),
        files=len(files),
        users=user_count,
        places=place_count,
        first_day=first_day,
        last_day=last_day,
        reasons={reason: count for reason, count in reason_counts.items() if reason},
        unknown_words=[word for (word,) in unknown_words],
        date_order=date_orders.pop() if len(date_orders) == 1 else "",
    )


def _require_usable_rows(events: EventsPreview, source: str) -> None:
    if events.first_day:
        return
    causes = "; ".join(f"in {count:,} rows, {reason}" for reason, count in events.reasons.items())
    hint = "Correct the file, or pass the option for that setting."
    if events.unknown_words:
        hint = f"Map each of {', '.join(events.unknown_words)} with `--event OURS=THEIRS`."
    raise DataValidationError(
        f"{source} has no usable row: {causes or 'it is empty'}.",
        hint if causes else "Export at least one event first.",
    )


def _require_attributes(schema: Schema, previews: dict[str, TablePreview], file_counts: dict[str, int]) -> None:
    """Raise UsageError for an attribute that the previews lack, or log a warning if another source may have it."""
    sources = [
        SourceColumns(
            table.name,
            previews[table.name].file,
            [column.name for column in table if column.public_name in previews[table.name].columns],
        )
        for table in schema.input_tables
        if table.name in previews
    ]
    for (table_name, _), message in describe_missing_attributes(schema, sources).items():
        if table_name != "events" and file_counts[table_name] <= 1:
            raise UsageError(message, "With `dujour init`, those are `--attribute` and `--column`.")
        logger.warning("%s", message)


def preview_sources(all_settings: Settings, root: Path) -> dict[str, TablePreview]:
    """Read the sources in `all_settings`, relative to `root`, and return each table's preview with the events first.

    Raises:
        DataValidationError: If a file cannot be read, or there is no valid event.
        UsageError: If a source does not exist, or no file has a column that `logs.columns` or `attributes` names.
    """
    settings = all_settings.logs
    full_schema = all_settings.schema.use_stored_names()
    previews: dict[str, TablePreview] = {}
    file_counts = {}
    with open_duckdb(settings.timezone, limit_memory=True) as db:
        files = find_configured_inputs(all_settings, full_schema.event_file, root)
        if not files and is_sql_source(settings.events):
            raise DataValidationError(
                f"{settings.events} has no rows.", "Correct `--events`, or insert an event first."
            )
        if not files:
            raise DataValidationError(
                f"{settings.events} has no CSV, TSV, JSON Lines, Parquet or .xlsx file.",
                f"Correct `--events`, or put the first file there. {FORMAT_HINT}",
            )
        events = _preview_events(DuckDBEngine(db), files, full_schema, settings)
        tables = {}
        for schema in (full_schema.places, full_schema.users):
            files = find_configured_inputs(all_settings, schema, root)
            file_counts[schema.name] = len(files)
            if files:
                tables[schema], column_mapping = read_rows(db, files[-1], schema, settings)
                preview = _build_table_preview(db, files[-1], column_mapping, schema, settings, len(tables[schema]))
                invalid_counts = count_invalid_values(db, tables[schema], schema)
                previews[schema.name] = preview.replace(
                    invalid_attributes={reason: count for reason, (count, _) in invalid_counts.items()}
                )
        private_count = count_private_places(db, tables.get(full_schema.places), FeatureSettings().min_unlisted_users)
        previews["events"] = events.replace(private_places=private_count)
    used_mappings = {
        (key, normalize_header(header))
        for table_name, preview in previews.items()
        for column, header in preview.columns.items()
        for key in (column, f"{table_name}.{column}")
    }
    for column, names in settings.columns.items():
        if events.columns and not any((column, normalize_header(name)) in used_mappings for name in names):
            raise UsageError(f"No file has a column {names[0]!r} to read {column} from.", "Correct that `--column`.")
    _require_usable_rows(events, settings.events)
    _require_attributes(full_schema, previews, file_counts)
    return {"events": previews.pop("events"), **previews}
