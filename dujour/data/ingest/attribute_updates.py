"""Updates the attributes of stored events from the incoming rows that equal them.

Attributes are no part of an event's identity. So a file that is read again, after an attribute was declared or a value
was corrected, changes values and neither adds nor retracts an event. The queries are in Spark SQL.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dujour.data.engines.base import QueryEngine


@dataclass(frozen=True)
class AttributeUpdates:
    """The new values of the event attributes `names`, which are stored names.

    Among equal rows, the last value wins. An empty cell clears a stored value only if its file is being read again.
    """

    engine: QueryEngine
    names: Sequence[str]

    def define_values(self, reread_columns: Mapping[int, Sequence[str]]) -> None:
        """Define `attribute_values`, with a row for each event in `copies`.

        `reread_columns` has the columns of each part whose file has been read before.
        """
        if not self.names:
            return
        aggregates = []
        for name in self.names:
            parts = ", ".join(str(part) for part, columns in reread_columns.items() if name in columns) or "-1"
            aggregates.append(
                f"""max_by({name}, CASE WHEN {name} IS NOT NULL THEN seq END) AS new_{name},
                bool_or({name} IS NOT NULL OR part IN ({parts})) AS sets_{name}"""
            )
        self.engine.define_table(
            "attribute_values",
            f"""SELECT event_seq AS seq, {", ".join(aggregates)} FROM (
                SELECT incoming.seq, part, {", ".join(self.names)}, coalesce(event_seq, incoming.seq) AS event_seq
                FROM incoming LEFT JOIN copies ON copies.seq = incoming.seq WHERE code IS NULL
            ) equal_rows SEMI JOIN (SELECT event_seq FROM copies) copied USING (event_seq) GROUP BY event_seq""",
        )

    def build_changed_days_query(self) -> str:
        """Return a query for each `day` of `stored_events` on which a value changes."""
        if not self.names:
            return "SELECT day FROM retractions WHERE false"
        is_changed = " OR ".join(f"(sets_{name} AND NOT (new_{name} <=> {name}))" for name in self.names)
        return f"SELECT DISTINCT day FROM stored_events JOIN attribute_values USING (seq) WHERE {is_changed}"

    def build_updated_query(self, events_query: str, columns: Sequence[str]) -> str:
        """Return a query for the `columns` of `events_query`, with the new values."""
        if not self.names:
            return events_query
        values = (
            f"CASE WHEN sets_{name} THEN new_{name} ELSE {name} END AS {name}" if name in self.names else f"`{name}`"
            for name in columns
        )
        return f"SELECT {', '.join(values)} FROM ({events_query}) given LEFT JOIN attribute_values USING (seq)"
