"""Infers the provenance of the events in batches of format 1, which recorded none.

It runs once for each file, at the first ingest that reads the file again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog
from dujour.data.ingest.source_file import SourceFile
from dujour.data.ingest.staging import SEQ_BITS

EXTRA_EVENT_COLUMNS = ("user_id", "place_id", "arm")  # Read from `stored_events` in addition to the usual columns.
_BUCKET_SIZE = 1 << 22  # The rows of one file have consecutive `seq`, and two files are further apart than this.
_QUARTER_HOUR_MICROS = 900 * 10**6
_MAX_OFFSET_MICROS = 15 * 3600 * 10**6


class InferredClaims(NamedTuple):
    """Queries for the stored events of each part, and for those among them that the file now gives differently."""

    adopted: str | None = None
    superseded: str | None = None


def list_parts(sources: Mapping[int, SourceFile]) -> list[int]:
    """Return the parts whose file was last read into a batch of format 1."""
    return [
        part for part, source in sources.items() if source.previous_read and not source.previous_read.has_provenance
    ]


def infer_claims(engine: QueryEngine, log: EventLog, sources: Mapping[int, SourceFile]) -> InferredClaims:
    """Give each file the runs of `seq`, in the batches that read it, of whose events it still has at least half.

    A row also counts if it differs from a stored event in other columns than user and place, or by a time zone offset.
    """
    seq_ranges = [
        {"part": part, "low": (batch.first or batch.number) << SEQ_BITS, "high": (batch.number + 1) << SEQ_BITS}
        for part in list_parts(sources)
        for batch in log.batches
        if sources[part].read.path in batch.files
    ]
    if not seq_ranges:
        return InferredClaims()
    engine.register_table("seq_ranges", pa.Table.from_pylist(seq_ranges))
    offset = "unix_micros(unmatched.timestamp) - unix_micros(stored.timestamp)"
    engine.define_table(
        "near_matches",
        f"""SELECT DISTINCT unmatched.part, stored.seq, stored.day
        FROM (SELECT * FROM incoming ANTI JOIN matches USING (seq) WHERE code IS NULL) unmatched
        JOIN (SELECT * FROM stored_events ANTI JOIN matches ON event_seq = stored_events.seq WHERE arm IS NULL) stored
            ON unmatched.user_id <=> stored.user_id AND unmatched.place_id <=> stored.place_id
            AND unix_micros(unmatched.timestamp) % {_QUARTER_HOUR_MICROS}
                = unix_micros(stored.timestamp) % {_QUARTER_HOUR_MICROS}
        WHERE abs({offset}) <= {_MAX_OFFSET_MICROS}""",
    )
    engine.define_table(
        "adopted_claims",
        f"""WITH bucketed AS (SELECT seq, seq DIV {_BUCKET_SIZE} AS bucket FROM stored_events WHERE arm IS NULL)
        SELECT part, seq FROM bucketed JOIN (
            SELECT matched_events.part, seq DIV {_BUCKET_SIZE} AS bucket, count(*) AS matched_count
            FROM (SELECT part, event_seq AS seq FROM matches UNION SELECT part, seq FROM near_matches) matched_events
            JOIN seq_ranges ON seq_ranges.part = matched_events.part AND seq >= low AND seq < high
            GROUP BY matched_events.part, seq DIV {_BUCKET_SIZE}
        ) matched_counts USING (bucket)
        JOIN (SELECT bucket, count(*) AS event_count FROM bucketed GROUP BY bucket) sizes USING (bucket)
        WHERE 2 * matched_count >= event_count""",
    )
    return InferredClaims(
        "SELECT part, seq FROM adopted_claims",
        "SELECT part, seq, day FROM near_matches SEMI JOIN adopted_claims USING (part, seq)",
    )
