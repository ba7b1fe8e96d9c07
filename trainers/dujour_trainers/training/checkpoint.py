"""Stores the training state on disk, so that an interrupted job can resume."""

import glob
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dujour.storage.atomic_files import write_atomically


@dataclass
class Checkpoint:
    """The latest checkpoint of the job that the name of `base_path` identifies.

    Each save has a new, numbered filename, because SageMaker may not upload a file that is renamed over another.
    """

    base_path: Path
    interval_seconds: float
    _last_saved_at: float = field(default_factory=time.monotonic)

    def create_sibling(self, index: int) -> "Checkpoint":
        """Return a separate checkpoint of the same job, for its further network `index`."""
        return Checkpoint(self.base_path.with_stem(f"{self.base_path.stem}-{index}"), self.interval_seconds)

    def _get_numbered_path(self, number: int) -> Path:
        return self.base_path.with_suffix(f".{number}{self.base_path.suffix}")

    def _list_numbers(self) -> list[int]:
        pattern = f"{glob.escape(self.base_path.stem)}.[0-9]*{self.base_path.suffix}"
        return [int(path.stem.rpartition(".")[2]) for path in self.base_path.parent.glob(pattern)]

    @property
    def path(self) -> Path:
        """The file of the latest save. It does not exist if there has been none."""
        return self._get_numbered_path(max(self._list_numbers(), default=0))

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_saved_at >= self.interval_seconds

    def save_variables(self, variables: Sequence, schedule_json: str, elapsed_seconds: float) -> None:
        """Write a new file atomically, and remove the earlier ones. `variables` are stored by position."""
        earlier_numbers = self._list_numbers()
        new_path = self._get_numbered_path(max(earlier_numbers, default=0) + 1)
        with write_atomically(new_path) as temp_path, temp_path.open("wb") as file:
            np.savez(file, *variables, progress=schedule_json, seconds=elapsed_seconds)
        for number in earlier_numbers:
            self._get_numbered_path(number).unlink()
        self._last_saved_at = time.monotonic()

    def restore_variables(self, variables: Sequence) -> tuple[str, float]:
        """Assign the saved values to `variables`, and return the saved `schedule_json` and `elapsed_seconds`."""
        with np.load(self.path) as arrays:
            for index, variable in enumerate(variables):
                variable.assign(arrays[f"arr_{index}"])
            return str(arrays["progress"]), float(arrays["seconds"])
