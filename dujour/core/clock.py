"""The single source of the current time and of calendar days."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from dujour.core.errors import UsageError


@dataclass(frozen=True)
class Clock:
    """Gives the system time, or the ISO 8601 timestamp in `override_path` if that file exists.

    The override is a file so that every process reads the same time. A timestamp without an offset is in `zone`.
    """

    zone: ZoneInfo
    override_path: Path

    def now(self) -> datetime:
        if os.access(self.override_path, os.F_OK):  # The cheapest existence check, since every request calls this.
            with suppress(FileNotFoundError):
                return self._read_override()
        return datetime.now(UTC)

    def _read_override(self) -> datetime:
        text = self.override_path.read_text(errors="replace").strip()
        try:
            timestamp = datetime.fromisoformat(text)
        except ValueError:
            raise UsageError(
                f"{self.override_path} contains {text[:40]!r}, which is not an ISO 8601 timestamp.",
                "Write one such as 2026-03-31T12:00:00Z, or delete the file to use the system time.",
            ) from None
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=self.zone)

    def get_previous_day(self, timestamp: datetime) -> date:
        """Return the day before that of `timestamp`, in `zone`."""
        return timestamp.astimezone(self.zone).date() - timedelta(days=1)

    def get_yesterday(self) -> date:
        """Return the latest day that has ended in `zone`."""
        return self.get_previous_day(self.now())

    def get_day_end(self, day: date) -> datetime:
        """Return the exclusive end of `day` in `zone`, as a UTC timestamp."""
        return datetime.combine(day + timedelta(days=1), time(), self.zone).astimezone(UTC)
