"""Attributes responses to impressions. Training labels, experiment metrics and the offline gate share this rule.

A response belongs to the impression of its item that has its `request_id`. If there is none, it belongs to the latest
preceding impression of that item to the same subject. Both have a time limit, the attribution window.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from dujour.core.schema import MAX_DWELL_SECONDS

ATTRIBUTION_WINDOW_SECONDS = 86_400
CLICK_EVENTS = ("click", "visit", "like", "conversion")
UNLINKED_CLICK_EVENTS = ("click", "conversion")  # A visit or a like without a `request_id` is organic.
MAX_SUBJECTS_PER_DAY = 20_000
MAX_IMPRESSIONS_PER_SUBJECT = 500  # The limit applies to each day.

# An anonymous user is identified by the session id, with a NUL prefix so that it cannot collide with a user id.
SUBJECT_SQL = "coalesce(user_id, chr(0) || session_id)"

# Whether the event `r` refers to the impression `i` by its `request_id`. A served list's id is unique, so it also links
# events across a login or a logout. It never links two different users.
LINK_CONDITION_SQL = """r.request_id = i.request_id AND r.item = i.item
    AND (r.subject = i.subject OR (i.is_served AND coalesce(r.user_id = i.user_id, true)))"""


@dataclass(frozen=True)
class AttributionRule:
    """The parameters in which the uses of attribution differ.

    Attributes:
        response_events: The event kinds that are responses.
        unlinked_events: The subset that counts for a served list without its `request_id`. If it is empty, every
            response needs a `request_id`. Otherwise any response counts for an impression that only the app logged.
        window_seconds: The maximum delay between an impression and its response.
        links_expire: Whether `window_seconds` also limits a response that has the impression's `request_id`.
    """

    response_events: tuple[str, ...]
    unlinked_events: tuple[str, ...]
    window_seconds: float = ATTRIBUTION_WINDOW_SECONDS
    links_expire: bool = True

    def build_common_tables(self) -> str:
        """Return the common table expressions that define `attributions`, in SQL that both DuckDB and Spark accept.

        They read two relations with the columns `seq`, `subject`, `user_id`, `request_id`, `item` and `epoch_seconds`:
        `impressions`, which also has `is_served`, and `feedback`, which also has `event`. `attributions` has the rows
        of `feedback` that are attributed, each with the `impression_seq` of its impression.
        """
        # The window is two-sided: with client clock skew, a linked event may have an earlier timestamp than its list.
        is_in_window = f"abs(r.epoch_seconds - i.epoch_seconds) <= {self.window_seconds}"
        linked_tables = f"""
            responses AS (SELECT * FROM feedback WHERE event IN ({_format_literals(self.response_events)})),
            linked AS (
                SELECT r.*, i.seq AS impression_seq FROM responses r JOIN impressions i ON {LINK_CONDITION_SQL}
                WHERE {is_in_window if self.links_expire else "true"})"""
        if not self.unlinked_events:
            return f"{linked_tables}, attributions AS (SELECT * FROM linked)"
        return f"""{linked_tables},
            unlinked AS (SELECT r.* FROM responses r ANTI JOIN linked ON linked.seq = r.seq),
            candidate_impressions AS (
                SELECT i.seq, i.subject, i.item, i.epoch_seconds, i.is_served,
                    lead(i.epoch_seconds) OVER (PARTITION BY i.subject, i.item ORDER BY i.epoch_seconds, i.seq)
                        AS next_epoch_seconds
                FROM impressions i SEMI JOIN unlinked r ON r.subject = i.subject AND r.item = i.item),
            attributions AS (
                SELECT * FROM linked
                UNION ALL
                SELECT r.*, i.seq AS impression_seq
                FROM unlinked r JOIN candidate_impressions i ON r.subject = i.subject AND r.item = i.item
                WHERE r.epoch_seconds >= i.epoch_seconds AND coalesce(r.epoch_seconds < i.next_epoch_seconds, true)
                    AND {is_in_window}
                    AND (NOT i.is_served OR r.event IN ({_format_literals(self.unlinked_events)})))"""


def _format_literals(event_kinds: tuple[str, ...]) -> str:
    return ", ".join(f"'{kind}'" for kind in event_kinds)


_CLICK_LABEL_RULE = AttributionRule(CLICK_EVENTS, UNLINKED_CLICK_EVENTS)


def _format_context(context_columns: Collection[str]) -> str:
    """Return SQL for a JSON object of an event's `context_columns`, which is NULL if they all are."""
    if not context_columns:
        return "NULL::VARCHAR"
    has_value = " OR ".join(f'e."{name}" IS NOT NULL' for name in context_columns)
    fields = ", ".join(f"'{name}', e.\"{name}\"" for name in context_columns)
    return f"CASE WHEN {has_value} THEN json_object({fields})::VARCHAR END"


def build_attribution_query(
    start: datetime, end: datetime, horizon: datetime, event_filter: str, context_columns: Collection[str]
) -> str:
    """Return DuckDB SQL over `stored_events` for each subject's impressions and clicks from `start` to `end`.

    If an app reports which items of a served list it displayed, only those and the clicked ones count. The columns have
    the names of the stored example fields: `asker` is the subject, `shown` the impression count and `seconds` the dwell
    time.

    Args:
        start: The inclusive start of the impressions' time range.
        end: The exclusive end of that range.
        horizon: Events at or after this time are ignored.
        event_filter: A SQL condition that selects the events to use.
        context_columns: The event attributes in the column `context`, which is a JSON object. If dujour served a list
            with a context, that is preferred to the context that the app reports for it.
    """
    start_seconds = start.timestamp()
    end_seconds = end.timestamp()
    return f"""
        WITH window_events AS (
            SELECT {SUBJECT_SQL} AS subject, place_id AS item, epoch(timestamp) AS epoch_seconds, seq, user_id,
                request_id, event, position, arm, dwell_seconds, {_format_context(context_columns)} AS context
            FROM stored_events e
            WHERE timestamp >= to_timestamp({start_seconds - ATTRIBUTION_WINDOW_SECONDS})
                AND timestamp < to_timestamp({min(end_seconds + ATTRIBUTION_WINDOW_SECONDS, horizon.timestamp())})
                AND place_id IS NOT NULL AND ({event_filter})),
        impressions AS (
            SELECT subject, user_id, request_id, item, min(seq) AS seq, min(epoch_seconds) AS epoch_seconds,
                coalesce(min(position) FILTER (arm IS NULL), min(position)) AS position,
                coalesce(max(context) FILTER (arm IS NOT NULL), max(context), '{{}}') AS context,
                bool_or(arm IS NOT NULL) AS is_served, bool_or(arm IS NULL) AS is_reported
            FROM window_events WHERE event = 'impression'
            GROUP BY subject, user_id, request_id, item, CASE WHEN request_id IS NULL THEN seq END),
        feedback AS (
            SELECT seq, subject, user_id, request_id, item, epoch_seconds, event, dwell_seconds FROM window_events),
        {_CLICK_LABEL_RULE.build_common_tables()},
        clicked AS (SELECT impression_seq AS seq, max(dwell_seconds) AS dwell_seconds FROM attributions GROUP BY ALL),
        labeled AS (
            SELECT impressions.*, clicked.seq IS NOT NULL AS is_clicked, dwell_seconds
            FROM impressions LEFT JOIN clicked USING (seq)
            WHERE epoch_seconds >= {start_seconds} AND epoch_seconds < {end_seconds}
            QUALIFY is_reported OR is_clicked
                OR NOT bool_or(is_reported AND is_served) OVER (PARTITION BY subject, request_id)),
        sampled_subjects AS (
            SELECT subject FROM labeled GROUP BY subject ORDER BY md5(subject) LIMIT {MAX_SUBJECTS_PER_DAY}),
        sampled AS (
            FROM labeled SEMI JOIN sampled_subjects USING (subject)
            QUALIFY row_number() OVER (PARTITION BY subject ORDER BY epoch_seconds, seq)
                <= {MAX_IMPRESSIONS_PER_SUBJECT})
        SELECT subject AS asker, user_id, item AS place_id, local_hour(to_timestamp(epoch_seconds)) AS hour,
            coalesce(position, -1) AS position, context, count(*) AS shown, count(*) FILTER (is_clicked) AS clicks,
            sum(least(coalesce(dwell_seconds, 0), {MAX_DWELL_SECONDS})) AS seconds
        FROM sampled GROUP BY ALL"""
