"""Prints a command's result as a table or as JSON."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python


def _format_cell(value: object) -> str:
    """Return `value` as text, with control characters escaped so that user data cannot control the terminal."""
    if value is None:
        return ""
    text = f"{value:.4f}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _render_for_terminal(rows: list[list[str]], header: Sequence[str]) -> list[str]:
    """Return the lines of a table that fits the terminal's width, with long cells wrapped inside their columns."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # Rich interprets markup and emoji codes in a `str`, but not in a `Text`.
    columns = [Column(Text(title), overflow="fold") for title in header or [""] * len(rows[0])]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    with console.capture() as capture:
        console.print(table)
    return capture.get().splitlines()


def _render_for_pipe(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one unstyled line for each of `rows`. Rich would take over a minute for 100,000 of them."""
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, column_widths)).rstrip() for row in rows]


def format_table(rows: Iterable[Sequence[object]], *header: str) -> list[str]:
    """Return `rows` as lines with aligned columns for standard output, below `header` if it is provided."""
    cells = [list(map(_format_cell, row)) for row in rows]
    if cells and sys.stdout.isatty():
        return _render_for_terminal(cells, header)
    return _render_for_pipe([header, *cells] if header else cells)


def print_result(value: Any, as_json: bool, lines: Iterable[str]) -> None:
    """Print `value` as JSON if `as_json` is set, and otherwise `lines`."""
    print(json.dumps(to_jsonable_python(value)) if as_json else "\n".join(lines), flush=True)
