"""Separates the incoming rows that are new events from those that duplicate another row.

Each function defines tables on the engine, in Spark SQL. An event is identified by the `seq` of its first row.
"""

from dujour.data.engines.base import QueryEngine

RETRY_WINDOW_SECONDS = 3600
MIN_UNIQUE_ID_LENGTH = 16  # A shorter event_id may be a counter that restarts.
_RETRY_VALUE_COLUMNS = ("user_id", "place_id", "event", "rating", "target_user_id")
RETRY_COLUMNS = (*_RETRY_VALUE_COLUMNS, "event_id", "session_id", "timestamp", "seq")
# Such a row repeats an earlier one however far apart their timestamps are.
HAS_UNBOUNDED_RETRY_SQL = f"(event_id IS NOT NULL AND (is_stamped OR length(event_id) >= {MIN_UNIQUE_ID_LENGTH}))"


def match_copies(engine: QueryEngine, *, has_date_only_rows: bool) -> None:
    """Match the rows of `incoming` with equal ones among themselves and in `stored_events`.

    Defines `matches` (part, seq, event_seq) for the rows that equal a stored event, and `copies` (seq, event_seq) for
    those and for the rows that equal an earlier incoming one. Equal rows of one file or request that have a date, no
    time of day and no event_id are separate events, so the nth of them matches only the nth of another source.
    """
    incoming_occurrence = stored_occurrence = "1"
    if has_date_only_rows:
        incoming_occurrence = """CASE WHEN is_date_only AND event_id IS NULL
            THEN row_number() OVER (PARTITION BY part, entry, content_hash ORDER BY seq) ELSE 1 END"""
        stored_occurrence = "row_number() OVER (PARTITION BY content_hash ORDER BY seq)"
    engine.define_table(
        "valid_rows",
        f"SELECT part, seq, content_hash, {incoming_occurrence} AS occurrence FROM incoming WHERE code IS NULL",
        as_view=not has_date_only_rows,
    )
    engine.define_table(
        "matches",
        f"""SELECT part, valid_rows.seq, event_seq FROM valid_rows JOIN (
            SELECT content_hash, occurrence, min(seq) AS event_seq
            FROM (SELECT seq, content_hash, {stored_occurrence} AS occurrence FROM stored_events) numbered
            GROUP BY content_hash, occurrence
        ) stored USING (content_hash, occurrence)""",
    )
    engine.define_table(
        "copies",
        """WITH unmatched AS (SELECT * FROM valid_rows ANTI JOIN matches USING (seq))
        SELECT seq, event_seq FROM matches
        UNION ALL
        SELECT seq, event_seq FROM unmatched JOIN (
            SELECT content_hash, occurrence, min(seq) AS event_seq FROM unmatched
            GROUP BY content_hash, occurrence HAVING count(*) > 1
        ) repeated USING (content_hash, occurrence)
        WHERE seq > event_seq""",
    )


def match_retries(engine: QueryEngine, *, has_event_ids: bool) -> None:
    """Define `new_events`, and `resolved_rows`: each valid row of `incoming` with the `event_seq` that it stands for.

    A retry has the event_id, user, place, kind, rating and target of an earlier event that is not in `retractions`.
    """
    engine.define_table(
        "distinct_rows", "SELECT * FROM incoming ANTI JOIN copies USING (seq) WHERE code IS NULL", as_view=True
    )
    retries_query = "SELECT seq, event_seq AS original_seq FROM copies WHERE false"
    if has_event_ids:
        columns = ", ".join(RETRY_COLUMNS)
        same_values = " AND ".join(f"retry.{name} <=> original.{name}" for name in _RETRY_VALUE_COLUMNS)
        gap_micros = "abs(unix_micros(retry.timestamp) - unix_micros(original.timestamp))"
        retries_query = f"""
            SELECT retry.seq, min(original.seq) AS original_seq
            FROM (SELECT *, {HAS_UNBOUNDED_RETRY_SQL} AS is_unbounded FROM distinct_rows) retry
            JOIN (
                SELECT {columns} FROM distinct_rows
                UNION ALL SELECT {columns} FROM identified_events ANTI JOIN retractions USING (seq)
            ) original ON retry.event_id = original.event_id AND {same_values}
                AND coalesce(retry.user_id, retry.session_id) = coalesce(original.user_id, original.session_id)
            WHERE original.seq < retry.seq AND (is_unbounded OR {gap_micros} <= {RETRY_WINDOW_SECONDS * 10**6})
            GROUP BY retry.seq"""
    engine.define_table("retries", retries_query)
    engine.define_table("new_events", "SELECT * FROM distinct_rows ANTI JOIN retries USING (seq)", as_view=True)
    engine.define_table(
        "resolved_rows",
        """SELECT part, place_id, day, timestamp, attributes, original_seq IS NOT NULL AS is_retry,
            coalesce(original_seq, copies.event_seq, incoming.seq) AS event_seq
        FROM incoming LEFT JOIN copies ON copies.seq = incoming.seq
        LEFT JOIN retries ON retries.seq = coalesce(copies.event_seq, incoming.seq)
        WHERE code IS NULL""",
        as_view=True,
    )
