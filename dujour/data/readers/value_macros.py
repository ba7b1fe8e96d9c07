"""SQL macros that parse text into times, numbers, event kinds and categories."""

import re

import duckdb
from sqlglot import exp

from dujour.core.columns import Column, DataType, TextFormat
from dujour.core.errors import UsageError
from dujour.core.ids import CORRUPTED_ID_PATTERN, NULL_MARKERS
from dujour.core.schema import EVENT_KINDS, VECTOR_PATTERN
from dujour.core.settings import LogSettings

_TWELVE_HOUR_FORMATS = ["%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p"]
# As Excel and Google Sheets write times in the Korean locale, once 오전 and 오후 are replaced by AM and PM.
_KOREAN_FORMATS = ["%Y-%m-%d %p %I:%M", "%Y-%m-%d %p %I:%M:%S", "%Y-%m-%d %p %I:%M:%S.%f", *_TWELVE_HOUR_FORMATS]
_LOCAL_TIME_PATTERN = r"\d+[-/]\d+[-/]\d+(?:[ T]+[\d:.]+(?: *[AaPp][Mm])?)?"
_YEAR_PATTERN = r"(19(7[1-9]|[89]\d)|[2-9]\d\d\d)"
_KOREAN_DATE_PATTERN = r"^(\d{4})[-/.년] *(\d\d?)[-/.월] *(\d\d?)[.일]? *"
_ZONED_TIME_PATTERN = rf"^({_LOCAL_TIME_PATTERN}) +(\S+)$"
_ZONE_ABBREVIATION_PATTERN = "[A-Za-z]{3,5}|[CEMP]T"


def quote_literal(text: str) -> str:
    """Return `text` as a DuckDB string literal."""
    return exp.Literal.string(text).sql("duckdb")


def _build_zone_pattern(time_format: str) -> str:
    """Return a regular expression whose groups are the text before `%Z`, the zone, and the text after it."""

    def translate_token(token: str) -> str:
        if re.fullmatch("%[aAbBhp]", token):
            return "[A-Za-z]+"
        if token.startswith("%"):
            return r"[-+\d:. ]+?"
        return r"\s+" if token.isspace() else re.escape(token)

    prefix, _, suffix = time_format.partition("%Z")
    prefix, suffix = ("".join(map(translate_token, re.findall(r"%-?.|\s+|.", part))) for part in (prefix, suffix))
    return rf"^({prefix})([A-Za-z][\w/+:-]*)({suffix})$"


def _translate_time_format(db: duckdb.DuckDBPyConnection, time_format: str) -> tuple[str, str]:
    """Return SQL for the instant that `text` gives in `time_format`, and for the zone that `%Z` matches in it."""
    if not time_format:
        return "NULL", "''"
    try:
        db.sql(f"SELECT try_strptime(text, {quote_literal(time_format)}) FROM (SELECT '' AS text)").fetchall()
    except duckdb.Error as error:
        raise UsageError(f"`logs.time_format` is invalid: {str(error).splitlines()[0]}.") from None
    if re.search("%-?I", time_format) and "%p" not in time_format:
        raise UsageError("`logs.time_format` has the 12-hour %I without %p.", "Add %p for AM and PM, or use %H.")
    if re.search("오전|오후", time_format):
        raise UsageError("`logs.time_format` has a literal 오전 or 오후.", "Use %p, which matches both, with %I.")
    text = "_translate_meridiem(text)" if "%p" in time_format else "text"
    parsed_time = f"try_strptime({text}, {quote_literal(time_format)})"
    if "%z" in time_format:
        return f"{parsed_time}::TIMESTAMPTZ", "''"
    if "%Z" not in time_format:
        return f"_from_source_time({parsed_time}, {bool(re.search('%-?[HIcXT]', time_format))})", "''"
    pattern = quote_literal(_build_zone_pattern(time_format))
    zone = f"regexp_extract(text, {pattern}, 2)"
    local_time = (
        rf"try_strptime(regexp_replace(text, {pattern}, '\1@\3'), {quote_literal(time_format.replace('%Z', '@'))})"
    )
    return f"from_zoned_time({local_time}, {zone})", zone


def _format_source_time(source_timezone: str) -> str:
    """Return SQL for the instant of `local_time`. A date with no time is a calendar day, so it is never shifted."""
    if not source_timezone:
        return "from_local_time(local_time)"
    return f"""CASE WHEN has_time_of_day THEN from_zoned_time(local_time, {quote_literal(source_timezone)})
        ELSE from_local_time(local_time) END"""


def _install_time_macros(db: duckdb.DuckDBPyConnection, time_format: str, source_timezone: str) -> None:
    """Define `parse_timestamp(text)` and `has_ambiguous_zone(text)`. DuckDB's cast reads only numeric offsets."""
    # Seconds, milliseconds, microseconds and nanoseconds do not overlap from 1973 to 5138. Smaller numbers are
    # compact dates or spreadsheet serials, and years before 1971 are two-digit years or a zero that means "none".
    epoch_time = """CASE WHEN text::DOUBLE < 1e8 THEN NULL
        WHEN text::DOUBLE < 1e11 THEN make_timestamptz((text::DOUBLE * 1e6)::BIGINT)
        WHEN text::DOUBLE < 1e14 THEN make_timestamptz((text::DOUBLE * 1e3)::BIGINT)
        WHEN text::DOUBLE < 1e17 THEN make_timestamptz(text::DOUBLE::BIGINT)
        ELSE make_timestamptz(try_cast(text AS BIGINT) // 1000) END"""
    formatted_time, formatted_zone = _translate_time_format(db, time_format)
    suffix_zone = f"regexp_extract(text, '{_ZONED_TIME_PATTERN}', 2)"
    db.execute(rf"""
        CREATE OR REPLACE MACRO _from_source_time(local_time, has_time_of_day) AS
            {_format_source_time(source_timezone)};
        CREATE OR REPLACE MACRO _translate_meridiem(text) AS replace(replace(text, '오전', 'AM'), '오후', 'PM');
        CREATE OR REPLACE MACRO _parse_korean_time(text) AS try_strptime(
            regexp_replace(_translate_meridiem(text), '{_KOREAN_DATE_PATTERN}', '\1-\2-\3 '), {_KOREAN_FORMATS});
        CREATE OR REPLACE MACRO _parse_local_time(text) AS CASE
            WHEN ends_with(upper(text), 'M') THEN try_strptime(replace(text, '/', '-'), {_TWELVE_HOUR_FORMATS})
            ELSE try_cast(text AS TIMESTAMP) END;
        CREATE OR REPLACE MACRO parse_timestamp(text) AS coalesce({formatted_time}, CASE
            WHEN regexp_full_match(text, '\d+(\.\d+)?') THEN {epoch_time}
            WHEN regexp_matches(text, '^{_YEAR_PATTERN}\D.*오[전후]')
                THEN _from_source_time(_parse_korean_time(text), true)
            WHEN NOT regexp_matches(text, '^{_YEAR_PATTERN}[-/]') THEN NULL
            WHEN regexp_matches(text, ':\d\d(\.\d+)?(Z|[+-][\d:]+)$') THEN try_cast(text AS TIMESTAMPTZ)
            WHEN regexp_full_match(text, '{_LOCAL_TIME_PATTERN}')
                THEN _from_source_time(_parse_local_time(text), contains(text, ':'))
            ELSE from_zoned_time(_parse_local_time(regexp_extract(text, '{_ZONED_TIME_PATTERN}', 1)), {suffix_zone})
            END);
        CREATE OR REPLACE MACRO _is_ambiguous_zone(zone) AS CASE
            WHEN regexp_full_match(zone, '{_ZONE_ABBREVIATION_PATTERN}')
                THEN from_zoned_time(make_timestamp(0), zone) IS NULL
            ELSE false END;
        CREATE OR REPLACE MACRO has_ambiguous_zone(text) AS
            _is_ambiguous_zone(coalesce(nullif({formatted_zone}, ''), {suffix_zone}))""")


def install_macros(db: duckdb.DuckDBPyConnection, settings: LogSettings) -> None:
    """Define the macros that test and parse text. Each `parse_` macro gives NULL for invalid text."""
    _install_time_macros(db, settings.time_format, settings.source_timezone)
    kind_by_word = {
        word.strip().lower(): kind for kind, source_words in settings.event_words.items() for word in source_words
    }
    word_cases = "".join(f"WHEN word = {quote_literal(word)} THEN '{kind}' " for word, kind in kind_by_word.items())
    null_markers = ", ".join(quote_literal(word.lower()) for word in (*NULL_MARKERS, "NaT"))
    db.execute(rf"""
        CREATE OR REPLACE MACRO is_corrupted_id(id) AS
            (contains(id, '+') OR id LIKE '#%')
            AND regexp_full_match(id, {quote_literal(CORRUPTED_ID_PATTERN)});
        CREATE OR REPLACE MACRO is_present(text) AS lower(text) NOT IN ({null_markers});
        CREATE OR REPLACE MACRO parse_double(text) AS
            try_cast(replace(replace(text, ',', '.'), chr(8722), '-') AS DOUBLE);
        CREATE OR REPLACE MACRO parse_number(text, low, high) AS CASE
            WHEN high >= 1000 AND regexp_matches(text, ',\d\d\d$') THEN NULL  -- The comma in 1,234 is ambiguous.
            WHEN parse_double(text) BETWEEN low AND high THEN parse_double(text) END;
        CREATE OR REPLACE MACRO parse_event_kind(word) AS
            CASE {word_cases} WHEN word IN {EVENT_KINDS} THEN word END;
        CREATE OR REPLACE MACRO parse_categories(text) AS
            nullif(trim(regexp_replace(text, '(\s*\|\s*)+', '|', 'g'), '|'), '')""")


def format_file_aggregate(aggregate: str, source: str, file_key: str) -> str:
    """Return SQL for the value of `aggregate` over the rows of `source` that are in the current row's file.

    `file_key` is the column that identifies a row's file, or is empty if `source` is one file. The subquery is not
    correlated, because DuckDB would then buffer all the rows of the outer query.
    """
    if not file_key:
        return f"(SELECT {aggregate} FROM {source})"
    return f"""(SELECT map(list({file_key}), list(file_value))
        FROM (SELECT {file_key}, {aggregate} AS file_value FROM {source} GROUP BY {file_key}))[{file_key}]"""


def _format_float_sql(column: Column, source: str, file_key: str) -> str:
    """If any value of a column that can reach 1000 has a decimal comma, 1.200 may mean 1200, so a point gives NULL."""
    name = column.name
    min_value, max_value = column.value_range
    number = f"parse_number({name}, {min_value}, {max_value})"
    if max_value < 1000:
        return number
    has_decimal_commas = format_file_aggregate(
        f"bool_or(regexp_full_match({name}, '[0-9.]+,[0-9]{{1,2}}'))", source, file_key
    )
    return f"CASE WHEN NOT (contains({name}, '.') AND {has_decimal_commas}) THEN {number} END"


def format_value_sql(column: Column, source: str, file_key: str) -> str:
    """Return SQL that parses the text `column` of the table `source`, or gives NULL if it is invalid."""
    name = column.name
    match column.data_type, column.text_format:
        case DataType.TIMESTAMP, _:
            return f"parse_timestamp({name})"
        case DataType.FLOAT64, _:
            return _format_float_sql(column, source, file_key)
        case DataType.INT32 | DataType.INT64, _:
            number = "parse_number({}, {}, {})".format(name, *column.value_range)
            return f"CASE WHEN {number} % 1 = 0 THEN try_cast({number} AS {column.data_type}) END"
        case DataType.STRING, TextFormat.NORMALIZED:
            return f"nfc_normalize({name})"
        case DataType.STRING, TextFormat.CATEGORIES:
            return f"parse_categories(nfc_normalize({name}))"
        case DataType.STRING, TextFormat.VECTOR:
            return f"CASE WHEN regexp_matches({name}, {quote_literal(VECTOR_PATTERN)}) THEN {name} END"
        case DataType.STRING, _:
            return name
        case _:
            return f"try_cast({name} AS {column.data_type})"
