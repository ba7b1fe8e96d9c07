"""Tests the tables and the progress reports of the command line, on a terminal and in a pipe."""

import io
import logging
import re
import sys

import pytest

from dujour.cli.output import format_table
from dujour.core import progress

MARKUP_TEXT = "[bold]a[/b] :smile:"


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def attach_terminal(monkeypatch):
    """Return a function that replaces the named stream of `sys` with a terminal of 40 columns, and returns that."""
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")

    def attach_stream(stream_name):
        monkeypatch.setattr(sys, stream_name, TerminalStream())
        return getattr(sys, stream_name)

    return attach_stream


def strip_styles(lines):
    return [re.sub(r"\x1b\[\d+m", "", line).rstrip() for line in lines]


def test_format_table_prints_one_plain_line_for_each_row_in_a_pipe():
    lines = format_table([("a\nb", 0.5), (None, "x" * 200)], "name", "score")
    assert lines == ["name  score", "a\\nb  0.5000", "      " + "x" * 200]


def test_format_table_escapes_markup_and_control_characters_on_a_terminal(attach_terminal):
    attach_terminal("stdout")
    lines = format_table([(MARKUP_TEXT, "\x1b[2J")], "[/name]", "text")
    assert strip_styles(lines) == ["[/name]              text", f"{MARKUP_TEXT}  \\x1b[2J"]


def test_format_table_aligns_wide_characters_and_wraps_long_cells_on_a_terminal(attach_terminal):
    attach_terminal("stdout")
    lines = format_table([("국수", "a"), ("abcd", "x" * 40)])
    assert strip_styles(lines) == ["국수  a", "abcd  " + "x" * 34, "      " + "x" * 6]


def test_track_progress_shows_a_bar_on_a_terminal(attach_terminal):
    terminal = attach_terminal("stderr")
    assert list(progress.track_progress("abc", 3, "[/x]")) == ["a", "b", "c"]
    assert "[/x]" in terminal.getvalue()
    assert "100%" in terminal.getvalue()


def test_track_progress_logs_percentages_in_a_pipe(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(progress.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(progress.logger, "propagate", False)
    caplog.set_level(logging.INFO, progress.logger.name)
    assert list(progress.track_progress("ab", 2, "Reading")) == ["a", "b"]
    assert caplog.messages == ["Reading: 0%", "Reading: 50%"]
