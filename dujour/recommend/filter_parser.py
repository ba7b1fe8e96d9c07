"""Parses a `filter` expression with SQLGlot, and refuses whatever is not on its allowlists.

There are two allowlists. The one of tokens runs before the parser, which backtracks exponentially on parts of SQL's
grammar. The one of nodes runs on the syntax tree. DuckDB then gets the expression rebuilt from its tokens, never the
caller's text, and never a transpiled tree, so that operators keep DuckDB's precedence.
"""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokens import Token, TokenType

from dujour.core.errors import UsageError
from dujour.core.schema import SCHEMA

MAX_FILTER_LENGTH = 10_000
MAX_DEPTH = 20  # of parentheses, CASE expressions and prefix operators
MAX_OPERATIONS = 500  # An IN list is one operation.
_MAX_QUOTED_LENGTH = 80
_MAX_LISTED_COLUMNS = 50

# Each is deterministic and reads only its arguments, and its result is never much longer than they are.
FUNCTION_NODES: dict[str, type[exp.Expr]] = {
    "abs": exp.Abs,
    "cast": exp.Cast,
    "ceil": exp.Ceil,
    "coalesce": exp.Coalesce,
    "contains": exp.Contains,
    "ends_with": exp.EndsWith,
    "floor": exp.Floor,
    "greatest": exp.Greatest,
    "least": exp.Least,
    "length": exp.Length,
    "list_contains": exp.ArrayContains,
    "lower": exp.Lower,
    "round": exp.Round,
    "starts_with": exp.StartsWith,
    "trim": exp.Trim,
    "try_cast": exp.TryCast,
    "upper": exp.Upper,
}
_OPERATION_NODES = {
    *(exp.And, exp.Or, exp.Not, exp.Is, exp.In, exp.Between, exp.Like, exp.ILike, exp.Escape, exp.Case, exp.If),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod),
    *FUNCTION_NODES.values(),
}
_OPERAND_NODES = {exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null, exp.DataType, exp.Paren, exp.Neg}

_SYMBOLS = {"(", ")", ",", "=", "==", "<>", "!=", "<", "<=", ">", ">=", "+", "-", "*", "/", "%", "::"}
_KEYWORDS = {
    *("and", "or", "not", "in", "between", "like", "ilike", "escape", "is", "distinct", "from"),
    *("null", "true", "false", "case", "when", "then", "else", "end", "as"),
}
_TYPE_NAMES = ("boolean", "int", "integer", "bigint", "double", "varchar", "text", "date", "timestamp", "timestamptz")
_CLOCK_WORDS = {"now", "today", "current_date", "current_timestamp", "interval"}
_WORD_PATTERN = re.compile(r"[^\W\d]\w*(?:[:.]\w+)?")  # with the column of a SQL feature view, if there is one
_NUMBER_PATTERN = re.compile(r"(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d+)?", re.ASCII)

_SYNTAX_HINT = "Write one boolean SQL expression, such as `price_level <= 2 AND category = 'Sushi'`."

# A column of type categories is text, so the function is replaced with a macro that splits it.
LABEL_MACRO_NAME = "has_label"


class ParsedFilter(NamedTuple):
    """A filter that passed the allowlists."""

    sql: str  # in DuckDB's dialect
    column_names: list[str]


class _Lexeme(NamedTuple):
    text: str  # without the quotes of a string or of a quoted identifier
    token_type: TokenType


def _shorten_text(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."


def _build_construct_error(construct: str, hint: str = _SYNTAX_HINT) -> UsageError:
    return UsageError(f"`filter` has {construct}, which is not allowed.", hint)


def _build_syntax_error(location: str) -> UsageError:
    return UsageError(f"`filter` has a syntax error near `{_shorten_text(location)}`.", _SYNTAX_HINT)


def _build_depth_error() -> UsageError:
    return UsageError(
        f"`filter` is nested more than {MAX_DEPTH} levels deep.", "Remove parentheses, or flatten the expression."
    )


def _build_column_error(name: str, column_names: Collection[str]) -> UsageError:
    if name in ("open", "private"):
        return _build_construct_error(f"the column `{name}`", "Remove it: a list has only open and public places.")
    listed_names = list(column_names)
    hint = f"The columns are {', '.join(listed_names[:_MAX_LISTED_COLUMNS])}"
    hint += ", and others." if len(listed_names) > _MAX_LISTED_COLUMNS else "."
    if name in (*SCHEMA.places.names, *SCHEMA.place_features.names):
        return _build_construct_error(f"the column `{name}`", hint)
    similar_names = difflib.get_close_matches(name[:_MAX_QUOTED_LENGTH].lower(), listed_names, 1, cutoff=0.75)
    if similar_names:
        hint = f"Did you mean `{similar_names[0]}`?"
    else:
        remedy = "Write text in 'single quotes'. Declare a new column under [attributes.places], and run `dujour run`."
        hint = f"{remedy} {hint}"
    return UsageError(f"`filter` has the unknown column `{_shorten_text(name)}`.", hint)


def _tokenize_filter(text: str) -> list[Token]:
    if len(text) > MAX_FILTER_LENGTH:
        raise UsageError(
            f"`filter` has {len(text):,} characters, and the limit is {MAX_FILTER_LENGTH:,}.",
            "Shorten it. Pass a long list of place ids as `allow` or `deny`.",
        )
    if re.search("[\0\ud800-\udfff]", text):
        raise _build_construct_error("a null character or invalid Unicode")
    try:
        tokens = sqlglot.tokenize(text, "duckdb")
    except TokenError:
        raise UsageError("`filter` has a quote or a comment that is not closed.", _SYNTAX_HINT) from None
    if not tokens or any(token.comments for token in tokens):
        raise _build_construct_error("a comment")
    return tokens


def _merge_tokens(text: str, tokens: Sequence[Token]) -> Iterator[_Lexeme]:
    """Yield `tokens`, with one lexeme for each `NAME:column`, `NAME.column` and `.5`, which SQLGlot splits."""
    end_index = 0
    for token in tokens:
        if token.start < end_index:
            continue
        is_quoted = token.token_type in (TokenType.STRING, TokenType.IDENTIFIER)
        word_match = _WORD_PATTERN.match(text, token.start)
        number_match = _NUMBER_PATTERN.match(text, token.start)
        if is_quoted and text[token.start] in "'\"":
            yield _Lexeme(token.text, token.token_type)
        elif word_match and word_match.end() > token.end:
            end_index = word_match.end()
            yield _Lexeme(word_match[0], TokenType.VAR)
        elif number_match and number_match.end() > token.end:
            end_index = number_match.end()
            yield _Lexeme(number_match[0], TokenType.NUMBER)
        elif text[token.start : token.end + 1] in _SYMBOLS:
            yield _Lexeme(token.text, token.token_type)
        else:
            raise _build_construct_error(f"`{_shorten_text(text[token.start : token.end + 1])}`")


def _format_column(lexeme: _Lexeme, column_names: Collection[str]) -> str:
    name = lexeme.text.lower().replace(".", ":")
    if name not in column_names:
        raise _build_column_error(name if name.isidentifier() else lexeme.text, column_names)
    return exp.to_identifier(name, quoted=True).sql("duckdb")


def _format_word(lexeme: _Lexeme, previous_sql: str, following: _Lexeme, column_names: Collection[str]) -> str:
    """Return the SQL of an unquoted word, which is a keyword, a type, a function or a column."""
    word = lexeme.text.lower()
    if word == "select" or (word == "from" and previous_sql != "distinct"):
        raise _build_construct_error("a subquery", "Compute the value in a SQL feature view, and filter on that.")
    if word in _KEYWORDS:
        return word
    if word in _CLOCK_WORDS and word not in column_names:
        raise _build_construct_error(f"`{word}`", "Pass a literal time, such as '2026-03-20 09:00'.")
    is_cast_target = previous_sql in ("as", "::")
    if word in _TYPE_NAMES and (is_cast_target or following.token_type is TokenType.STRING):
        return word
    if is_cast_target:
        raise _build_construct_error(f"the type `{_shorten_text(word)}`", f"The types are {', '.join(_TYPE_NAMES)}.")
    if following.token_type is not TokenType.L_PAREN:
        return _format_column(lexeme, column_names)
    if word not in FUNCTION_NODES:
        hint = f"The functions are {', '.join(FUNCTION_NODES)}. Compute anything else in a SQL feature view."
        raise _build_construct_error(f"the function `{_shorten_text(word)}`", hint)
    return word


def _format_lexemes(lexemes: Sequence[_Lexeme], column_names: Collection[str]) -> list[str]:
    """Return the SQL of each of `lexemes`, with keywords in lower case and with every column quoted."""
    parts: list[str] = []
    depth = 0
    prefix_count = 0
    for lexeme, following in zip(lexemes, [*lexemes[1:], _Lexeme("", TokenType.UNKNOWN)], strict=True):
        match lexeme.token_type:
            case TokenType.STRING:
                part = "'" + lexeme.text.replace("'", "''") + "'"
            case TokenType.IDENTIFIER:
                part = _format_column(lexeme, column_names)
            case TokenType.VAR:
                part = _format_word(lexeme, parts[-1] if parts else "", following, column_names)
            case _:
                part = lexeme.text
        depth += (part in ("(", "case")) - (part in (")", "end"))
        prefix_count = prefix_count + 1 if part in ("not", "-", "+") else 0
        if depth + prefix_count > MAX_DEPTH:
            raise _build_depth_error()
        parts.append(part)
    return parts


def _parse_tree(sql: str) -> exp.Expr:
    try:
        return sqlglot.parse_one(sql, "duckdb")
    except RecursionError:  # Each level may have its own prefix operators.
        raise _build_depth_error() from None
    except ParseError as error:
        raise _build_syntax_error(str(error.errors[0]["highlight"]) if error.errors else sql) from None


def _repeats_subject(node: exp.Expr) -> bool:
    """Return whether DuckDB may copy `node.this` for each comparison, so that nesting would grow exponentially."""
    return isinstance(node, exp.Between | exp.In | exp.Case) and node.this is not None


def _check_tree(tree: exp.Expr) -> None:
    """Raise UsageError if `tree` has too many operations, or a node that is not allowed."""
    nodes = list(tree.walk())
    operation_count = sum(type(node) in _OPERATION_NODES for node in nodes)
    if operation_count > MAX_OPERATIONS:
        raise UsageError(
            f"`filter` has {operation_count:,} operations, and the limit is {MAX_OPERATIONS}.",
            "Replace repeated comparisons with an IN list, which counts as one.",
        )
    for node in nodes:
        if type(node) not in _OPERATION_NODES and type(node) not in _OPERAND_NODES:
            raise _build_construct_error(f"the construct {type(node).__name__.upper()}")
        if isinstance(node, exp.In) and not node.expressions:
            raise _build_construct_error(
                "IN without a list of values",
                "Write `column IN ('a', 'b')`, or `list_contains(column, 'a')` for a column with several categories.",
            )
        if isinstance(node, exp.Column) and not node.this.quoted:  # a keyword, since every column is quoted
            raise _build_syntax_error(node.name)
        if _repeats_subject(node) and any(map(_repeats_subject, node.this.walk())):
            raise _build_construct_error("BETWEEN, IN or CASE on the result of another", "Combine them with AND.")


def parse_filter(text: str, column_names: Collection[str]) -> ParsedFilter:
    """Return the SQL that DuckDB may evaluate for the filter `text`, which may read the lower-case `column_names`.

    Raises:
        UsageError: If `text` is malformed, exceeds a limit, or has a column or construct that is not allowed.
    """
    lexemes = list(_merge_tokens(text, _tokenize_filter(text)))
    parts = _format_lexemes(lexemes, column_names)
    tree = _parse_tree(" ".join(parts))
    _check_tree(tree)
    sql = " ".join(LABEL_MACRO_NAME if part == "list_contains" else part for part in parts)
    return ParsedFilter(sql, sorted({column.name for column in tree.find_all(exp.Column)}))
