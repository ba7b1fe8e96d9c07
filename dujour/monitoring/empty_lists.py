"""Counts the empty lists of each day and scenario. They have no impression, so the event log does not have them."""

from collections import Counter, deque
from datetime import date

from dujour.core.base_model import FrozenModel
from dujour.core.workspace import Workspace
from dujour.monitoring.metrics import RETAINED_DAY_COUNT
from dujour.storage.factory import get_store

MAX_PENDING_COUNT = 1_000_000  # It bounds the memory during an outage of the store.


class _EmptyListCounts(FrozenModel):
    days: dict[date, dict[str, int]] = {}  # By day, and then by scenario.


def read_empty_list_counts(workspace: Workspace) -> dict[date, dict[str, int]]:
    return (
        get_store(workspace).read_record(workspace.paths.empty_list_counts, _EmptyListCounts, _EmptyListCounts()).days
    )


class EmptyListCounter:
    """Counts one API worker's empty lists in memory, and adds them to the stored counts."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._pending_lists: deque[tuple[date, str]] = deque(maxlen=MAX_PENDING_COUNT)
        self._unstored_counts: Counter[tuple[date, str]] = Counter()

    def count_list(self, scenario: str) -> None:
        clock = self._workspace.clock
        self._pending_lists.append((clock.now().astimezone(clock.zone).date(), scenario))

    def _add_counts(self, stored: _EmptyListCounts) -> _EmptyListCounts:
        days = {day: Counter(counts) for day, counts in stored.days.items()}
        for (day, scenario), list_count in self._unstored_counts.items():
            days.setdefault(day, Counter())[scenario] += list_count
        return _EmptyListCounts(days={day: dict(days[day]) for day in sorted(days)[-RETAINED_DAY_COUNT:]})

    def flush_counts(self) -> None:
        """Store the new counts, or keep them for the next call if that fails. Only one thread at a time may call it."""
        self._unstored_counts.update(self._pending_lists.popleft() for _ in range(len(self._pending_lists)))
        if self._unstored_counts:
            path = self._workspace.paths.empty_list_counts
            get_store(self._workspace).update_record(path, _EmptyListCounts(), self._add_counts)
            self._unstored_counts.clear()
