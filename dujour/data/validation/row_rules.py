"""The rules that determine whether a row is quarantined. They apply to both files and the API."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from dujour.core.columns import Column, DataType, TextFormat, get_public_name
from dujour.core.ids import CORRUPTED_ID_MESSAGE, NULL_MARKERS, NULL_SESSION_IDS
from dujour.core.schema import MAX_ID_LENGTH, SCHEMA, SERVED_COLUMNS, Schema
from dujour.core.settings import LogSettings
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.value_macros import quote_literal
from dujour.data.validation.quarantine_codes import QuarantineCode

ID_COLUMNS = SCHEMA.events.filter_columns(lambda column: column.text_format is TextFormat.ID).names
# The event columns that their declaration alone parses. The rules of the rest depend on the `logs` settings.
_OTHER_COLUMNS = SCHEMA.events.filter_columns(
    lambda column: column.name not in (*ID_COLUMNS, "timestamp", "event", "rating")
)
# An invalid value in one of these place columns is dropped, and its event is kept.
TYPED_PLACE_COLUMNS = SCHEMA.observed_place_columns.filter_columns(
    lambda column: column.data_type is not DataType.STRING
).names
CORRUPTED_ID_REASON = CORRUPTED_ID_MESSAGE
INVALID_ATTRIBUTE_HINT = (
    "The rows are kept without it. Correct the values, or its type under [attributes] in dujour.toml."
)
MALFORMED_ROW_REASON = "the row cannot be split into the file's columns"


class RowRule(NamedTuple):
    """A row that meets the SQL `condition` is quarantined with `code` and `reason`."""

    condition: str
    code: QuarantineCode
    reason: str


MALFORMED_ROW_RULE = RowRule("malformed_text IS NOT NULL", QuarantineCode.MALFORMED_ROW, MALFORMED_ROW_REASON)


def format_rule_index(rules: Sequence[RowRule]) -> str:
    """Return SQL for the column `rule_index`: the first rule that a row meets, counted from 1, or NULL."""
    cases = " ".join(f"WHEN {rule.condition} THEN {index}" for index, rule in enumerate(rules, 1))
    return f"CASE {cases} END AS rule_index"


def format_rule_columns(rules: Sequence[RowRule]) -> str:
    """Return SQL for the columns `code` and `reason` of the rule at `rule_index`."""
    codes = " ".join(f"WHEN {index} THEN '{rule.code}'" for index, rule in enumerate(rules, 1))
    reasons = " ".join(f"WHEN {index} THEN {quote_literal(rule.reason)}" for index, rule in enumerate(rules, 1))
    return f"CASE rule_index {codes} END AS code, CASE rule_index {reasons} END AS reason"


def _build_value_rule(column: Column) -> RowRule:
    name = column.name
    min_value, _ = column.value_range
    reasons = {
        DataType.FLOAT64: f"{name} is not a plain number from {min_value:g} up",
        DataType.INT32: f"{name} is not a whole number from {min_value:g} up",
    }
    reason = reasons.get(column.data_type, f"{name} cannot be read")
    return RowRule(_format_parse_failure(name), QuarantineCode.INVALID_VALUE, reason)


def describe_invalid_attribute(column: Column) -> str:
    return f"{column.public_name} cannot be read as a {column.attribute_type}"


def build_attribute_rule(column: Column, condition: str) -> RowRule:
    """Return the rule for an unparsable value of the declared `column`, which `condition` detects."""
    return RowRule(condition, QuarantineCode.INVALID_ATTRIBUTE, describe_invalid_attribute(column))


def _format_parse_failure(name: str) -> str:
    return f"(is_present(typed.{name}) AND parsed_{name} IS NULL)"


def _format_attribute_reason(schema: Schema) -> str:
    """Return SQL for the reason of the first declared attribute in a row that cannot be parsed, or NULL."""
    rules = [
        build_attribute_rule(column, _format_parse_failure(column.name))
        for column in schema.event_file.declared_columns
        if column.data_type is not DataType.STRING
    ]
    cases = " ".join(f"WHEN {rule.condition} THEN {quote_literal(rule.reason)}" for rule in rules)
    return f"CASE {cases} END" if rules else "NULL::VARCHAR"


def _list_event_rules(settings: LogSettings, now: datetime | str) -> list[RowRule]:
    now_micros = now if isinstance(now, str) else round(now.timestamp() * 1e6)
    min_rating, max_rating = settings.rating_scale
    return [
        MALFORMED_ROW_RULE,
        RowRule("typed.timestamp IS NULL", QuarantineCode.MISSING_TIMESTAMP, "timestamp is empty"),
        RowRule(
            "parsed_timestamp IS NULL AND has_ambiguous_zone(typed.timestamp)",
            QuarantineCode.AMBIGUOUS_TIME_ZONE,
            "timestamp has an ambiguous zone abbreviation (write an offset or a name such as Europe/London)",
        ),
        RowRule(
            "parsed_timestamp IS NULL",
            QuarantineCode.INVALID_TIMESTAMP,
            "timestamp is neither ISO 8601 nor an epoch number (see logs.time_format)",
        ),
        RowRule(
            f"epoch_us(parsed_timestamp) > {now_micros} + {SECONDS_PER_DAY * 1_000_000}",
            QuarantineCode.FUTURE_TIMESTAMP,
            "timestamp is in the future",
        ),
        RowRule("event_kind IS NULL", QuarantineCode.UNKNOWN_EVENT, "event is an unknown word (see logs.event_words)"),
        RowRule(
            "user_id IS NULL AND session_id IS NULL",
            QuarantineCode.MISSING_ID,
            "user_id is empty, and there is no session_id",
        ),
        RowRule(
            "event_kind = 'follow' AND target_user_id IS NULL",
            QuarantineCode.MISSING_ID,
            "a follow has no target_user_id",
        ),
        RowRule(
            "place_id IS NULL AND NOT (event_kind IN ('follow', 'impression') AND target_user_id IS NOT NULL)",
            QuarantineCode.MISSING_ID,
            "place_id is empty",
        ),
        RowRule(
            f"greatest({', '.join(f'length({name})' for name in ID_COLUMNS)}) > {MAX_ID_LENGTH}",
            QuarantineCode.INVALID_ID,
            f"an id is over {MAX_ID_LENGTH} characters long",
        ),
        RowRule(
            " OR ".join(f"is_corrupted_id({name})" for name in ID_COLUMNS),
            QuarantineCode.INVALID_ID,
            CORRUPTED_ID_REASON,
        ),
        RowRule(
            "is_present(typed.rating) AND parsed_rating IS NULL",
            QuarantineCode.INVALID_VALUE,
            f"rating is not a number from {min_rating:g} to {max_rating:g} (see logs.rating_scale)",
        ),
        *map(_build_value_rule, _OTHER_COLUMNS),
    ]


def build_event_validation_query(
    source: str, schema: Schema, settings: LogSettings, now: datetime | str, *, file_key: str = ""
) -> str:
    """Return SQL that parses the text rows of `source`, with a `code` and a `reason` that are NULL for a valid row.

    `is_date_only` marks a timestamp with no time of day, and `has_invalid_attribute` an invalid value in
    TYPED_PLACE_COLUMNS. `stamped` and `entry` are passed through from the journal. `attribute_reason` is set for an
    invalid value of a declared attribute, which leaves the row valid. `schema` must have the stored names.
    `file_key` is as in `format_column_sql`, and that column is passed through. For a prepared statement, `now` is the
    name of a column of `source` with the current time in epoch microseconds.
    """
    min_rating, max_rating = settings.rating_scale
    rules = _list_event_rules(settings, now)
    null_markers = ", ".join(map(quote_literal, NULL_MARKERS))
    nullable_columns = ("user_id", "event", "request_id", "event_id", "target_user_id")
    has_session = f"session_id NOT IN ({', '.join(map(quote_literal, NULL_SESSION_IDS))})"
    nullable_values = ", ".join(
        f"CASE WHEN {name} NOT IN ({null_markers}) THEN {name} END AS {name}" for name in nullable_columns
    )
    columns = _OTHER_COLUMNS.add_columns(*schema.events.declared_columns, *schema.observed_place_columns)
    parsed_values = ", ".join(
        f"{format_column_sql(column, source, file_key)} AS parsed_{column.name}" for column in columns
    )
    other_values = ", ".join(f"parsed_{name} AS {name}" for name in columns.names)
    passed_columns = ", ".join(filter(None, ("stamped", "entry", file_key)))
    has_invalid_attribute = " OR ".join(map(_format_parse_failure, TYPED_PLACE_COLUMNS))
    # The text of a quarantined row identifies it in a later read, so it must not depend on the declared attributes.
    row_text = format_row_text(SCHEMA.events.names)
    attribute_text = format_row_text(SCHEMA.events.names + schema.event_file.declared_columns.names)
    return rf"""
        WITH nullified AS (
            SELECT * REPLACE (
                CASE WHEN {has_session} THEN session_id END AS session_id,
                {nullable_values})
            FROM {source}),
        typed AS (
            SELECT *, parse_event_kind(coalesce(lower(event), 'visit')) AS event_kind,
                parse_timestamp(timestamp) AS parsed_timestamp,
                parse_number(rating, {min_rating}, {max_rating}) AS parsed_rating,
                {parsed_values}
            FROM nullified),
        checked AS (
            SELECT *, {format_rule_index(rules)}, {_format_attribute_reason(schema)} AS attribute_reason FROM typed)
        SELECT row, {", ".join(ID_COLUMNS + SERVED_COLUMNS.names)}, parsed_timestamp AS timestamp, event_kind AS event,
            parsed_rating AS rating, {other_values}, {passed_columns},
            {has_invalid_attribute} AS has_invalid_attribute, attribute_reason,
            NOT (contains(typed.timestamp, ':') OR regexp_matches(typed.timestamp, '^\d{{9}}|\dT\d')) AS is_date_only,
            {format_rule_columns(rules)},
            CASE WHEN rule_index IS NOT NULL THEN {row_text} WHEN attribute_reason IS NOT NULL THEN {attribute_text} END
                AS text
        FROM checked typed"""


def format_row_text(columns: tuple[str, ...]) -> str:
    """Return SQL for a row's quarantine text: a JSON object of its non-null `columns`, or the unsplit line."""
    pairs = ", ".join(f"'{get_public_name(column)}', {column}" for column in columns)
    return f"coalesce(malformed_text, json_merge_patch('{{}}', json_object({pairs}))::VARCHAR)"
