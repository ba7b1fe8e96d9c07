"""Parses a view's DuckDB SQL, and confines it to the input tables, which end at the cutoff.

Every table name and CTE name gets TABLE_PREFIX, and only the input tables have that prefix in an engine. So a view
cannot read another table, however the engine resolves its names.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.tokens import TokenType

from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.features.sql_views.files import SqlViewFile

DIALECT = "duckdb"
TABLE_PREFIX = "sql_input_"
INPUT_TABLES = ("events", "places", "users")
CUTOFF_PARAMETER = "as_of"

# DuckDB evaluates these names as functions even without parentheses.
_CLOCK_KEYWORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_CLOCK_FUNCTIONS = re.compile(r"now|today|ago|transaction_timestamp|get_current_time.*|current_local.*")
# Functions that read the session or the catalog, and that DuckDB does not declare as volatile.
_SESSION_FUNCTIONS = re.compile(r"(current|pg|txid|json_serialize)_.*|get(variable|env|_block_size)|in_search_path")
_TABLES_REMEDY = "Select from `events`, `places`, `users` or a CTE."
_CLOCK_REMEDY = f"Use :{CUTOFF_PARAMETER}, the time as of which the features are computed."
_RANDOM_REMEDY = "A feature must depend only on the input tables and :as_of. To sample, filter on `hash(user_id)`."


@dataclass(frozen=True)
class ParsedQuery:
    """A view's query, with prefixed table names. `input_tables` are those of INPUT_TABLES that it names."""

    expression: exp.Query
    input_tables: tuple[str, ...]

    def format_sql(self, as_of: datetime) -> str:
        """Return the query in DuckDB SQL, with the timezone-aware `as_of` as the value of its parameter."""
        cutoff = exp.cast(exp.Literal.string(as_of.astimezone(UTC).isoformat(" ")), "TIMESTAMPTZ")
        query = exp.replace_placeholders(self.expression, **{CUTOFF_PARAMETER: cutoff})
        return query.sql(DIALECT, comments=False)


@cache
def _list_volatile_functions() -> frozenset[str]:
    with open_duckdb() as db:
        rows = db.sql("SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'").fetchall()
    return frozenset(name for (name,) in rows) - {"error"}


def _rewrite_parameters(text: str) -> str:
    """Spell `:as_of` as DuckDB's `$as_of`, because DuckDB reads `SELECT :as_of` as a prefix alias."""
    for colon, name in pairwise(sqlglot.tokenize(text, DIALECT)):
        is_adjacent = colon.token_type is TokenType.COLON and name.start == colon.end + 1
        if is_adjacent and name.token_type is TokenType.VAR and name.text.lower() == CUTOFF_PARAMETER:
            text = f"{text[: colon.start]}${CUTOFF_PARAMETER}{text[name.end + 1 :]}"
    return text


def _parse_statement(file: SqlViewFile) -> exp.Query:
    remedy = "Correct it: a view is one SELECT statement in DuckDB's SQL dialect."
    try:
        statements = sqlglot.parse(_rewrite_parameters(file.text), DIALECT)
    except SqlglotError as error:
        if not isinstance(error, ParseError) or not error.errors:
            raise file.create_error("has a syntax error, such as an unclosed quote or comment.", remedy) from None
        detail = error.errors[0]
        location = f"line {detail['line']}, column {detail['col']}, near `{detail['highlight']}`"
        # A description with angle brackets names SQLGlot's own classes.
        description = "" if "<" in detail["description"] else f": {detail['description'].rstrip('.')}"
        raise file.create_error(f"has a syntax error at {location}{description}.", remedy) from None
    queries = [statement for statement in statements if statement and not isinstance(statement, exp.Semicolon)]
    if len(queries) != 1:
        raise file.create_error(f"has {len(queries)} statements.", remedy)
    [query] = queries
    if not isinstance(query, exp.Query) or query.find(exp.DML, exp.DDL, exp.Into, exp.Describe, exp.Summarize):
        raise file.create_error("is not a SELECT statement.", remedy)
    return query


def _check_functions(file: SqlViewFile, query: exp.Query) -> None:
    """Refuse what reads the clock, a random source or the session. This reads the SQL that the engine will get."""
    tokens = sqlglot.tokenize(query.sql(DIALECT, comments=False), DIALECT)
    for token, next_token in zip(tokens, [*tokens[1:], None], strict=True):
        name = token.text.lower()
        is_call = next_token is not None and next_token.token_type is TokenType.L_PAREN
        if token.token_type is TokenType.STRING:
            continue
        if name in _CLOCK_KEYWORDS or (is_call and _CLOCK_FUNCTIONS.fullmatch(name)):
            raise file.create_error(f"uses `{name}`, which reads the clock.", _CLOCK_REMEDY)
        if is_call and (name in _list_volatile_functions() or _SESSION_FUNCTIONS.fullmatch(name)):
            raise file.create_error(f"uses `{name}`, whose result differs between runs.", _RANDOM_REMEDY)
    for function in query.find_all(exp.Anonymous):
        if function.name.lower() == "age" and len(function.expressions) < 2:
            raise file.create_error("uses `age` with one argument, which reads the clock.", _CLOCK_REMEDY)
    if query.find(exp.TableSample):
        raise file.create_error("samples rows at random.", _RANDOM_REMEDY)


def _check_structure(file: SqlViewFile, query: exp.Query) -> None:
    for parameter in query.find_all(exp.Placeholder, exp.Parameter):
        if not isinstance(parameter, exp.Placeholder) or parameter.name != CUTOFF_PARAMETER:
            raise file.create_error(
                f"has the unknown parameter `{parameter.name}`.", f"The only parameter is :{CUTOFF_PARAMETER}."
            )
    if any(clause.recursive for clause in query.find_all(exp.With)):
        raise file.create_error("has a recursive CTE, which may never end.", "Use joins or window functions.")
    for source in query.find_all(exp.Table, exp.Lateral):
        allowed_types = exp.Identifier if isinstance(source, exp.Table) else (exp.Subquery, exp.Unnest)
        if not isinstance(source.this, allowed_types):
            raise file.create_error(f"reads the table function `{source.sql(DIALECT)[:100]}`.", _TABLES_REMEDY)


def _add_table_prefix(file: SqlViewFile, query: exp.Query) -> tuple[str, ...]:
    """Rename the tables and CTEs of `query` in place, and return the input tables that it names."""
    ctes = list(query.find_all(exp.CTE))
    known_names = {*INPUT_TABLES, *(cte.alias.lower() for cte in ctes)}
    used_names = set()
    for table in list(query.find_all(exp.Table)):
        name = table.name.lower()
        if table.db or name not in known_names:
            raise file.create_error(f"reads the unknown table `{exp.table_name(table, DIALECT)}`.", _TABLES_REMEDY)
        used_names.add(name)
        if not table.alias:
            table.set("alias", exp.TableAlias(this=table.this.copy()))
        table.set("this", exp.to_identifier(TABLE_PREFIX + name))
    for cte in ctes:
        cte.args["alias"].set("this", exp.to_identifier(TABLE_PREFIX + cte.alias.lower()))
    return tuple(name for name in INPUT_TABLES if name in used_names)


def parse_view(file: SqlViewFile) -> ParsedQuery:
    """Parse the text of `file`.

    Raises:
        UsageError: If it is not one SELECT whose result is a function of the input tables and the cutoff.
    """
    try:
        query = _parse_statement(file)
        _check_structure(file, query)
        _check_functions(file, query)
    except RecursionError:
        raise file.create_error("is nested too deeply.", "Move subqueries and long expressions into CTEs.") from None
    return ParsedQuery(query, _add_table_prefix(file, query))
