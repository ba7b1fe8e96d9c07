"""SQL that parses the text of declared attributes, in the forms that spreadsheets and data frames write."""

from dujour.core.attributes import INTEGRAL_FLOAT_PATTERN, NULL_LABELS
from dujour.core.columns import AttributeType, Column
from dujour.data.readers.value_macros import format_file_aggregate, format_value_sql, quote_literal

# These include the words that Excel writes in German, French and Spanish.
_TRUE_WORDS = ("true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero")
_FALSE_WORDS = ("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso")

_NULL_LABELS_SQL = ", ".join(map(quote_literal, NULL_LABELS))

_SIGN = "[-+\N{MINUS SIGN}]?"
_SPACE = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPACED_PATTERN = _SIGN + rf"[1-9]\d{{0,2}}({_SPACE}\d{{3}})+([,.]\d+)?"  # 1 234,5
_AMBIGUOUS_PATTERN = _SIGN + r"[1-9]\d{0,2}[,.]\d{3}"  # 1,234 and 1.234
# The numbers whose separators have only one interpretation, by their decimal separator.
_GROUPED_POINT_PATTERN = _SIGN + r"[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})"  # 1,234.5 and 1,234,567
_GROUPED_COMMA_PATTERN = _SIGN + r"[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})"  # 1.234,5 and 1.234.567
_DECIMAL_COMMA_PATTERN = _SIGN + r"(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)"  # 1,5 and 0,125


def _format_number(column: Column, source: str, file_key: str) -> str:
    """The other values of the column determine the meaning of 1,234 and 1.234. Without evidence, only 1.234 is read."""
    name = column.name
    has_decimal_commas = format_file_aggregate(
        f"bool_or(regexp_full_match({name}, '{_DECIMAL_COMMA_PATTERN}|{_GROUPED_COMMA_PATTERN}'))", source, file_key
    )
    has_comma_groups = f"bool_or(regexp_full_match({name}, '{_GROUPED_POINT_PATTERN}'))"
    has_point_groups = f"bool_or(regexp_full_match({name}, '{_GROUPED_COMMA_PATTERN}'))"
    group_separator = format_file_aggregate(
        f"CASE WHEN {has_comma_groups} <> {has_point_groups} THEN if({has_comma_groups}, ',', '.') END",
        source,
        file_key,
    )
    text = f"""CASE WHEN regexp_full_match({name}, '{_SPACED_PATTERN}') THEN regexp_replace({name}, '{_SPACE}', '', 'g')
        WHEN NOT regexp_matches({name}, '[,.]') THEN {name}
        WHEN regexp_full_match({name}, '{_GROUPED_POINT_PATTERN}') THEN replace({name}, ',', '')
        WHEN regexp_full_match({name}, '{_GROUPED_COMMA_PATTERN}') THEN replace({name}, '.', '')
        WHEN NOT regexp_full_match({name}, '{_AMBIGUOUS_PATTERN}') THEN {name}
        WHEN contains({name}, {group_separator}) THEN regexp_replace({name}, '[,.]', '')
        WHEN contains({name}, ',') = {has_decimal_commas} THEN {name} END"""
    _, max_value = column.value_range
    return f"list_filter([parse_double({text})], lambda number: abs(number) <= {max_value})[1]"


def _format_label(text: str) -> str:
    """Return the SQL equivalent of `dujour.core.attributes.normalize_label`."""
    return rf"""CASE WHEN {text} IN ({_NULL_LABELS_SQL}) THEN NULL
        WHEN lower({text}) IN ('true', 'false') THEN lower({text})
        ELSE regexp_replace(nfc_normalize({text}), '{INTEGRAL_FLOAT_PATTERN}', '\1') END"""


def _format_timestamp(name: str) -> str:
    """Unlike the time of an event, an attribute such as a date of birth may be before 1971."""
    early_time = rf"CASE WHEN regexp_matches({name}, '^1\d{{3}}[-/]') THEN try_cast({name} AS TIMESTAMPTZ) END"
    return f"coalesce(parse_timestamp({name}), {early_time})"


def format_column_sql(column: Column, source: str, file_key: str = "") -> str:
    """Return SQL that parses the text `column` of the table `source`, or gives NULL if it is invalid.

    If `source` has the rows of several files, `file_key` is the column that identifies each row's file. A number's
    separators are inferred from its own file only.
    """
    name = column.name
    match column.attribute_type:
        case AttributeType.NUMBER:
            return _format_number(column, source, file_key)
        case AttributeType.BOOLEAN:
            return f"""CASE WHEN lower({name}) IN {_TRUE_WORDS} THEN true
                WHEN lower({name}) IN {_FALSE_WORDS} THEN false END"""
        case AttributeType.CATEGORY:
            return _format_label(name)
        case AttributeType.CATEGORIES:
            labels = f"[{_format_label('label')} FOR label IN string_split(parse_categories({name}), '|')]"
            return f"nullif(array_to_string({labels}, '|'), '')"
        case AttributeType.TEXT:
            return f"CASE WHEN {name} NOT IN ({_NULL_LABELS_SQL}) THEN {name} END"
        case AttributeType.TIMESTAMP:
            return _format_timestamp(name)
        case _:
            return format_value_sql(column, source, file_key)
