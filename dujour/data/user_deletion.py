"""Erases deleted users from the log. This is the only operation that modifies a stored batch."""

from collections.abc import Callable
from pathlib import Path

import duckdb

from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.stored_tables import OBSERVATIONS
from dujour.data.validation.quarantine_codes import FORMAT_1_CODE_SQL, QuarantineCode
from dujour.storage.factory import get_store

_USER_ID_COLUMNS = ("user_id", "target_user_id")


def format_deleted_user_condition(deleted_users: DeletedUsers) -> str:
    """Return the SQL condition that an event has a deleted user's id. Served impressions may have untrimmed ids."""
    return deleted_users.format_sql_condition(*(rf"trim({column}, E' \t\n\r')" for column in _USER_ID_COLUMNS))


def _format_tokens(text: str) -> str:
    """Return SQL for the list of `text` and each of its substrings between separators."""
    return rf"""[{text}]
        || flatten([string_split({text}, separator) FOR separator IN [',', ';', chr(9), '|', '"', ':']])
        || regexp_split_to_array({text}, '[,;\t|:{{}}\s]+')"""


def _format_token_condition(deleted_users: DeletedUsers, tokens: str) -> str:
    """Return the SQL condition that the list `tokens` has the id of a deleted user."""
    is_deleted = deleted_users.format_sql_condition("token")
    return f"""EXISTS (FROM (SELECT trim(unnest({tokens}), ' "') AS token) WHERE {is_deleted})"""


def erase_from_entries(db: duckdb.DuckDBPyConnection, table: str, deleted_users: DeletedUsers) -> int:
    """Delete the quarantine entries of deleted users from `table`, and return the number of entries changed.

    An entry that has such an id in another column, as after a shift of columns, loses only its text.
    """
    if not deleted_users.marks:
        return 0
    user_ids = ", ".join(f"text ->> '{column}'" for column in _USER_ID_COLUMNS)
    is_malformed = f"code = '{QuarantineCode.MALFORMED_ROW}'"
    user_tokens = f"CASE WHEN {is_malformed} THEN {_format_tokens('text')} ELSE [{user_ids}] END"
    value_tokens = (
        f"CASE WHEN NOT ({is_malformed}) THEN flatten([{_format_tokens('value')} FOR value IN text ->> '$.*']) END"
    )
    statements = (
        f"DELETE FROM {table} WHERE {_format_token_condition(deleted_users, user_tokens)}",
        f"UPDATE {table} SET text = NULL WHERE {_format_token_condition(deleted_users, value_tokens)}",
    )
    return sum(db.execute(statement).fetchall()[0][0] for statement in statements)


def _erase_from_quarantine(
    db: duckdb.DuckDBPyConnection, workspace: Workspace, path: Path, deleted_users: DeletedUsers
) -> None:
    entries = db.read_parquet(str(path), hive_partitioning=False)
    db.execute("DROP TABLE IF EXISTS entries")
    entries.project("*" if "code" in entries.columns else f"*, {FORMAT_1_CODE_SQL} AS code").create("entries")
    if erase_from_entries(db, "entries", deleted_users):
        with get_store(workspace).write_atomically(path) as staging_path:
            db.table("entries").select(*entries.columns).to_parquet(str(staging_path), compression="zstd")


def delete_parquet_rows(db: duckdb.DuckDBPyConnection, workspace: Workspace, files: list[Path], condition: str) -> int:
    """Rewrite the Parquet `files` without the rows that meet `condition`, and return the number of deleted rows."""
    if not files:
        return 0
    rows = "read_parquet($files, filename = true, hive_partitioning = false, union_by_name = true)"
    query = f"SELECT filename, count(*) FROM {rows} WHERE {condition} GROUP BY 1"
    match_counts = db.execute(query, {"files": list(map(str, files))}).fetchall()
    for filename, _ in match_counts:
        with get_store(workspace).write_atomically(Path(filename)) as staging_path:
            remaining_rows = db.sql(
                f"FROM read_parquet(?, hive_partitioning = false) WHERE NOT {condition}", params=[filename]
            )
            remaining_rows.to_parquet(str(staging_path), compression="zstd")
    return sum(row_count for _, row_count in match_counts)


def erase_from_log(
    workspace: Workspace, deleted_users: DeletedUsers, erase_sessions: Callable[[list[str]], None] = lambda ids: None
) -> int:
    """Delete the rows of `deleted_users` from every batch, and return their event count.

    The events are deleted last, because they identify the rows to delete from the other tables, and the session ids
    that are passed to `erase_sessions`.
    """
    store = get_store(workspace)
    directory = workspace.paths.log_batches
    with store.acquire_lock(directory), open_duckdb(limit_memory=True) as db:

        def fetch_files(pattern: str) -> list[Path]:
            return store.fetch_files(store.list_files(directory, f"*/{pattern}.parquet"))

        has_deleted_user = format_deleted_user_condition(deleted_users)
        for path in fetch_files("quarantine"):
            _erase_from_quarantine(db, workspace, path, deleted_users)
        delete_parquet_rows(db, workspace, fetch_files("users*"), deleted_users.format_sql_condition("user_id"))
        delete_parquet_rows(db, workspace, fetch_files("retracted"), has_deleted_user)
        event_files = fetch_files("events/*/*")
        if not event_files:
            return 0
        db.execute(
            f"""CREATE TABLE deleted_events AS SELECT filename, seq, session_id
            FROM read_parquet(?, filename = true, hive_partitioning = false) WHERE {has_deleted_user}""",
            [list(map(str, event_files))],
        )
        [(event_count, filenames, session_ids)] = db.sql(
            "SELECT count(DISTINCT seq), list(DISTINCT filename), list(DISTINCT session_id) FROM deleted_events"
        ).fetchall()
        erase_sessions(list(filter(None, session_ids or ())))
        for paths in (fetch_files(OBSERVATIONS.name), list(map(Path, filenames or ()))):
            delete_parquet_rows(db, workspace, paths, "(seq IN (SELECT seq FROM deleted_events))")
    return int(event_count)
