"""Writes a training snapshot, for the daily run, `evaluate` and tuning alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import pyarrow.parquet as pq

from dujour.core.workspace import Workspace
from dujour.evaluation.past_features import compute_past_features
from dujour.evaluation.splits import HoldoutSplit
from dujour.evaluation.windows import UserEventTable, Window
from dujour.features.compute import FeatureSource, FeatureTables, convert_from_micros
from dujour.features.training_examples import ClickExampleBuilder
from dujour.registry.recipes import Recipe
from dujour.snapshot.layout import EVENTS_FILE, PROBE_DIRECTORY, get_window_directory


@dataclass(frozen=True)
class SnapshotWriter:
    """Writes the files of `snapshot.layout` that `recipes` read, from the events that meet `event_filter` (SQL)."""

    source: FeatureSource
    workspace: Workspace
    recipes: Sequence[Recipe]
    example_cache_directory: Path
    event_filter: str = "true"

    def write_snapshot(
        self,
        output_directory: Path,
        features: FeatureTables,
        last_impression_day: date,
        window_days: int | None,
        probe: HoldoutSplit | None = None,
    ) -> None:
        """Write a snapshot whose top-level tables are `features`.

        Args:
            output_directory: The snapshot's directory.
            features: The features at the end of the training data.
            last_impression_day: The last day whose impressions become training examples.
            window_days: The length of a ranker's windows, or None to divide the log by event count.
            probe: The offline gate's split, if there is one.
        """
        windows = self.write_current_files(output_directory, features, last_impression_day, window_days, probe)
        self.write_window_features(output_directory, windows)

    def write_current_files(
        self,
        output_directory: Path,
        features: FeatureTables,
        last_impression_day: date,
        window_days: int | None,
        probe: HoldoutSplit | None,
    ) -> list[Window]:
        """Do the first part of `write_snapshot`, and return the windows, whose features are then still missing.

        To lower the peak memory, the caller can release `probe` before it calls `write_window_features`.
        """
        features.write_tables(output_directory)
        has_ranker = any(recipe.sources for recipe in self.recipes)
        windows: list[Window] = []
        if probe or has_ranker:
            events = UserEventTable.from_source(
                self.source, self.workspace.clock, features.end_micros, self.event_filter
            )
            if probe:
                _write_probe(output_directory / PROBE_DIRECTORY, probe, events, features.end_micros)
            windows_end = probe.train_features.end_micros if probe else features.end_micros
            windows = events.choose_windows(windows_end, window_days) if has_ranker else []
            for index, window in enumerate(windows):
                directory = get_window_directory(output_directory, index)
                directory.mkdir(parents=True, exist_ok=True)
                pq.write_table(events.read_events(*window), directory / EVENTS_FILE)
            events.drop_table()
        self._write_examples(output_directory, last_impression_day, probe)
        return windows

    def write_window_features(self, snapshot_directory: Path, windows: Sequence[Window]) -> None:
        for index, window in enumerate(windows):
            compute_past_features(
                self.source,
                convert_from_micros(window.start_micros),
                self.event_filter,
                include_training_tables=index == 0,
            ).write_tables(get_window_directory(snapshot_directory, index))

    def _write_examples(self, snapshot_directory: Path, last_day: date, probe: HoldoutSplit | None) -> None:
        builder = ClickExampleBuilder(self.source, self.workspace, self.example_cache_directory, self.event_filter)
        day_count = max((recipe.impression_days for recipe in self.recipes), default=0)
        if day_count:
            builder.add_to_snapshot(snapshot_directory, last_day, day_count)
        if day_count and probe:
            builder.add_to_snapshot(snapshot_directory / PROBE_DIRECTORY, probe.last_day, day_count)
        builder.evict_unused_files()


def _write_probe(output_directory: Path, probe: HoldoutSplit, events: UserEventTable, end_micros: int) -> None:
    probe.write_tables(output_directory)
    held_out_events = events.read_events(probe.train_features.end_micros, end_micros, probe.held_out)
    pq.write_table(held_out_events, output_directory / EVENTS_FILE)
