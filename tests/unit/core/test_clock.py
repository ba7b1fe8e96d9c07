"""Tests the file that overrides the current time."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from dujour.core.clock import Clock
from dujour.core.errors import UsageError


def create_clock(directory, override_text):
    (directory / "simulated-time").write_text(override_text)
    return Clock(ZoneInfo("Asia/Seoul"), directory / "simulated-time")


@pytest.mark.parametrize("override_text", ["2026-03-20T03:00:00Z", "2026-03-20T03:00:00+00:00\n", "2026-03-20 12:00\n"])
def test_now_returns_override_in_the_log_time_zone_by_default(tmp_path, override_text):
    assert create_clock(tmp_path, override_text).now() == datetime(2026, 3, 20, 3, tzinfo=UTC)


def test_now_raises_usage_error_for_invalid_override(tmp_path):
    with pytest.raises(UsageError, match="simulated-time contains 'noon'"):
        create_clock(tmp_path, "noon\n").now()
