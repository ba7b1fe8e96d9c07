"""Validates posted events with the same row rules as files, before they are acknowledged."""

import json
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from itertools import islice
from typing import Any

import duckdb
from duckdb.sqltypes import BIGINT, VARCHAR

from dujour.core.answers import Event
from dujour.core.attributes import MAX_NAME_LENGTH
from dujour.core.columns import AttributeType, DataType
from dujour.core.errors import DataValidationError
from dujour.core.schema import SERVED_COLUMNS, Schema
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.journal.base import JournalEntry
from dujour.data.journal.interactions import Interaction
from dujour.data.journal.sessions import build_journal_records
from dujour.data.readers.value_macros import install_macros
from dujour.data.validation import row_rules

TextRow = dict[str, str]

_REJECTION_HINT = "Nothing was stored. Correct those, and send all the events again."


def _format_value(value: object) -> str:
    return "|".join(map(str, value)) if isinstance(value, list) else str(value)


def _build_row(event: Event, now: datetime) -> TextRow:
    """Return `event` as text. `stamped` tells ingest that a retry of this row would get another timestamp."""
    row = {name: _format_value(value) for name, value in event if value not in (None, "")}
    return row if "timestamp" in row else {"timestamp": now.isoformat(), "stamped": "true"} | row


def _build_source_query(schema: Schema) -> str:
    """Return SQL for the text rows of `get_posted_json()`. The columns that no request can have are NULL."""
    keys = [column.public_name for column in schema.events]
    structure = [{"row": "INTEGER", "request_index": "INTEGER", "fields": dict.fromkeys(keys, "VARCHAR")}]
    values = ", ".join(
        f"posted.fields['{column.public_name}'] AS {column.name}"
        if column.public_name in keys
        else f"NULL::VARCHAR AS {column.name}"
        for column in schema.event_file.add_columns(*SERVED_COLUMNS)
    )
    return f"""(
        SELECT posted.row AS row, posted.request_index AS request_index, now_micros, {values},
            NULL::VARCHAR AS malformed_text, NULL::VARCHAR AS stamped, 0 AS entry
        FROM (SELECT unnest(from_json(rows, '{json.dumps(structure)}')) AS posted, now_micros
            FROM (SELECT get_posted_json() AS rows, get_now_micros() AS now_micros)))"""


class PostedEventValidator(ExitStack):
    """Validates posted events in a DuckDB connection, which stays open until the context exits.

    Planning the rules takes ten times as long as running them on a few rows, so they are prepared once. DuckDB plans
    this statement again at each execution if it has a parameter or scans a table. Two Python functions therefore supply
    its input, and the optimizer that turns an IN list into a table is disabled.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        logs = workspace.settings.logs
        schema = workspace.settings.schema.use_stored_names()
        self._number_columns = schema.events.filter_columns(
            lambda column: column.data_type is DataType.FLOAT64 and column.name != "rating"
        )
        self._lock = threading.Lock()  # guards the connection and the statement's two inputs
        self._posted_json = "[]"
        self._now_micros = 0
        self._db = self.enter_context(open_duckdb(logs.timezone))
        install_macros(self._db, logs)
        self._db.execute("SET threads = 1; SET disabled_optimizers = 'in_clause'")
        self._db.create_function("get_posted_json", lambda: self._posted_json, [], VARCHAR, side_effects=True)
        self._db.create_function("get_now_micros", lambda: self._now_micros, [], BIGINT, side_effects=True)
        validation_query = row_rules.build_event_validation_query(
            _build_source_query(schema), schema, logs, "now_micros", file_key="request_index"
        )
        self._db.execute(
            f"""PREPARE validate_rows AS
            SELECT row, coalesce(reason, attribute_reason), [{", ".join(self._number_columns.names)}],
                user_id, session_id, place_id, event, rating, epoch(timestamp)
            FROM ({validation_query})"""
        )

    def _check_attribute_keys(self, events: Sequence[Event]) -> None:
        """Raise DataValidationError at the first extra key that is undeclared, or has a list and takes one value."""
        types = self._workspace.settings.attributes.events
        for index, event in enumerate(events):
            for name, value in (event.model_extra or {}).items():
                if name not in types:
                    raise DataValidationError(
                        f"events.{index}.{name[:MAX_NAME_LENGTH]}: unknown key.",
                        f"Remove it, or declare it under [attributes.events]. {_REJECTION_HINT}",
                    )
                if isinstance(value, list) and types[name] is not AttributeType.CATEGORIES:
                    raise DataValidationError(
                        f"events.{index}: {name} is a list, and its type is {types[name]}.", _REJECTION_HINT
                    )

    def _parse_rows(self, rows_by_request: Sequence[Sequence[TextRow]], now: datetime) -> list[list[Any]]:
        """Return the statement's result for each row, by request. No request affects how another's numbers parse."""
        records: list[dict[str, object]] = []
        for request_index, rows in enumerate(rows_by_request):
            for row in rows:
                records.append({"row": len(records), "request_index": request_index, "fields": row})
        posted_json = json.dumps(records)
        with self._lock:
            self._posted_json = posted_json
            self._now_micros = round(now.timestamp() * 1e6)
            try:
                results = self._db.execute("EXECUTE validate_rows").fetchall()
            finally:
                self._posted_json = "[]"
        parsed_rows = (result[1:] for result in sorted(results))
        return [list(islice(parsed_rows, len(rows))) for rows in rows_by_request]

    def _build_entry(
        self, rows: Sequence[TextRow], parsed_rows: Sequence[Any], deleted_users: DeletedUsers
    ) -> JournalEntry:
        errors = [f"events.{index}: {reason}" for index, (reason, *_) in enumerate(parsed_rows) if reason]
        if errors:
            raise DataValidationError(f"{'; '.join(errors[:10])}.", _REJECTION_HINT)
        kept_rows = []
        records = []
        for row, (_, numbers, user_id, session_id, *interaction_fields) in zip(rows, parsed_rows, strict=True):
            if deleted_users.filter_ids([user_id, row.get("target_user_id")]):
                continue
            # Ingest reads many requests as one column, in which one decimal comma would change how the others parse.
            for column, number in zip(self._number_columns, numbers, strict=True):
                if number is not None:
                    row[column.public_name] = repr(number)
            kept_rows.append(row)
            interaction = Interaction(*interaction_fields)
            if interaction.event not in ("impression", "follow"):
                records += build_journal_records(interaction, user_id, session_id)
        return JournalEntry(kept_rows, records)

    def validate_requests(
        self, requests: Sequence[Sequence[Event]], deleted_users: DeletedUsers
    ) -> list[JournalEntry | Exception]:
        """Return what `validate_events` would return or raise for each of `requests`, from one query."""
        now = self._workspace.clock.now()
        rows_by_request = [[_build_row(event, now) for event in events] for events in requests]
        try:
            parsed_rows_by_request = self._parse_rows(rows_by_request, now)
        except duckdb.Error as error:
            if len(requests) == 1:
                return [error]
            return [result for events in requests for result in self.validate_requests([events], deleted_users)]
        results: list[JournalEntry | Exception] = []
        for events, rows, parsed_rows in zip(requests, rows_by_request, parsed_rows_by_request, strict=True):
            try:
                self._check_attribute_keys(events)
                results.append(self._build_entry(rows, parsed_rows, deleted_users))
            except DataValidationError as error:
                results.append(error)
        return results

    def validate_events(self, events: Sequence[Event], deleted_users: DeletedUsers) -> JournalEntry:
        """Return the journal entry of `events`, without those of `deleted_users`.

        Raises:
            DataValidationError: If any event is invalid. All are rejected, so that the caller can correct and resend
                the whole request.
        """
        [result] = self.validate_requests([events], deleted_users)
        if isinstance(result, Exception):
            raise result
        return result
