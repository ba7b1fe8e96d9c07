"""Builds a batch's quarantine entries. Each read of a file replaces the entries of the read before it."""

from collections.abc import Sequence
from datetime import date, timedelta

import duckdb

from dujour.data.batch_manifest import JOURNAL_SOURCE_KEY, FileRead
from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog, count_user_events
from dujour.data.validation.quarantine_codes import QuarantineCode


def find_moved_files(db: duckdb.DuckDBPyConnection, log: EventLog) -> dict[str, FileRead]:
    """Return a record of deletion for each file of format 1 whose entries another path has now repeated."""
    paths = db.sql("SELECT DISTINCT file FROM stored_quarantine SEMI JOIN new_quarantine USING (row, text)").fetchall()
    return {
        path: FileRead(fingerprint="", path=path)
        for (path,) in paths
        if path in log.files and not log.files[path].has_provenance
    }


def add_event_entries(
    engine: QueryEngine, log: EventLog, part_paths: Sequence[str], earlier_paths: Sequence[str]
) -> None:
    """Insert the invalid rows of `incoming` into `new_quarantine`, each with the day that it counts against.

    A row with no usable time keeps the day that it had under one of `earlier_paths`, or else is spread over the days
    of its file's new events in `event_counts`. If there are none it counts against the day that was due next, so that a
    faulty clock is detected.
    """
    newest_day = max((day for day, counts in log.days.items() if count_user_events(counts)), default=None)
    engine.collect_table(
        "_invalid", "SELECT part, `row`, code, reason, text, day, seq FROM incoming WHERE code IS NOT NULL"
    )
    engine.db.execute(
        """INSERT INTO new_quarantine BY NAME
        WITH with_paths AS (
                SELECT _invalid.*, file, row_number() OVER (PARTITION BY file, text ORDER BY seq) AS occurrence
                FROM _invalid JOIN unnest($2::VARCHAR[]) WITH ORDINALITY paths (file, number) ON number = part + 1),
            earlier AS (
                SELECT text, occurrence, max(day) AS day FROM (
                    SELECT text, day, row_number() OVER (PARTITION BY file, text ORDER BY row) AS occurrence
                    FROM stored_quarantine WHERE file IN (SELECT unnest($3::VARCHAR[])))
                GROUP BY ALL),
            dated AS (
                SELECT with_paths.* REPLACE (coalesce(with_paths.day, earlier.day) AS day)
                FROM with_paths LEFT JOIN earlier USING (text, occurrence)),
            invalid_rows AS (SELECT *, cume_dist() OVER (PARTITION BY part, day ORDER BY seq) AS fraction FROM dated),
            valid_days AS (
                SELECT DISTINCT part, day,
                    sum(event_count) OVER (PARTITION BY part ORDER BY day)
                        / sum(event_count) OVER (PARTITION BY part) AS fraction
                FROM event_counts)
        SELECT 'events' AS source, file, row, code, reason, text, coalesce(invalid_rows.day, valid_days.day, $1) AS day
        FROM invalid_rows ASOF LEFT JOIN valid_days
            ON valid_days.part = invalid_rows.part AND valid_days.fraction >= invalid_rows.fraction""",
        [newest_day + timedelta(days=1) if newest_day else None, part_paths, earlier_paths],
    )


def add_attribute_entries(engine: QueryEngine, part_paths: Sequence[str]) -> None:
    """Insert the valid rows of `incoming` that have an unparsable attribute. They count against no day."""
    engine.collect_table(
        "_invalid",
        "SELECT part, `row`, attribute_reason, text FROM incoming WHERE code IS NULL AND attribute_reason IS NOT NULL",
    )
    engine.db.execute(
        """INSERT INTO new_quarantine BY NAME
        SELECT 'events' AS source, ($1::VARCHAR[])[part + 1] AS file, row, $2 AS code, attribute_reason AS reason, text
        FROM _invalid""",
        [part_paths, QuarantineCode.INVALID_ATTRIBUTE.value],
    )


def count_entries_by_day(db: duckdb.DuckDBPyConnection, superseded_paths: Sequence[str]) -> dict[date, int]:
    """Count the entries that count against each day, once those of `superseded_paths` are replaced.

    Copies of a file count once. The journal's rows never count: dujour wrote them, or validated them on arrival.
    """
    return dict(
        db.execute(
            """SELECT day, count(DISTINCT (row, text)) FROM (
                FROM stored_quarantine WHERE file NOT IN (SELECT unnest($1::VARCHAR[]))
                UNION ALL BY NAME FROM new_quarantine)
            WHERE day IS NOT NULL AND file <> $2 GROUP BY day""",
            [superseded_paths, JOURNAL_SOURCE_KEY],
        ).fetchall()
    )
