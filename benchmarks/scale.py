"""Measure the time and peak memory of each step of a first `dujour run` on a simulated city."""

import contextlib
import logging
import multiprocessing
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from benchmarks.runner import BenchmarkRunner, pin_saved_names
from benchmarks.training import LAST_DAY, write_simulated_logs
from dujour.core.process import log_to_stderr
from dujour.core.settings import LogSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.pipeline.graph import build_steps, run_steps
from dujour.pipeline.launchers.fork_server import share_fork_server
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.registry.releases import ReleaseRegistry

logger = logging.getLogger("dujour.benchmarks")

NAVER_SIZE = (696_197, 802_088, 14_000_000)  # users, places and events
BUDGET_SECONDS = 60  # for each recipe
GRID_SIZE = 82  # regions along each side of the map


class StepProfiler:
    """Times steps, and samples the resident memory of this process and its children every 0.1 seconds."""

    def __init__(self, include_children: bool = True) -> None:
        self._include_children = include_children
        self.steps: dict[str, dict[str, float]] = {}
        self._rss_samples = [0]
        threading.Thread(target=self._sample_memory, daemon=True).start()

    def _sample_memory(self) -> None:
        current_process = psutil.Process()
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                # A child that has not yet called exec shares this process's memory.
                descendants = current_process.children(recursive=True) if self._include_children else []
                children = [process for process in descendants if process.cmdline() != current_process.cmdline()]
                usages = [process.memory_info() for process in (current_process, *children)]
                private_bytes = sum(usage.rss - usage.shared for usage in usages)
                # The processes map the same libraries, so their file-backed pages count once.
                self._rss_samples.append(private_bytes + max(usage.shared for usage in usages))
            time.sleep(0.1)

    def profile_step(self, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        start_time = time.monotonic()
        first_sample_index = len(self._rss_samples) - 1
        function(*arguments)
        self.steps[name] = {
            "seconds": time.monotonic() - start_time,
            "gb": max(self._rss_samples[first_sample_index:]) / 1e9,
        }
        logger.info("%s: %.0f s, %.1f GB", name, *self.steps[name].values())


def _write_located_logs(directory: Path, user_count: int, place_count: int, event_count: int) -> LogSettings:
    """Write the simulated city's logs. Its places get a kind, and a position on a map that is 60 km wide."""
    logs = write_simulated_logs(directory, user_count, place_count, event_count)
    places = pd.read_csv(logs.places)
    rng = np.random.default_rng(0)
    grid_cells = np.array(np.divmod(pd.factorize(places.region)[0], GRID_SIZE))
    unit_positions = (grid_cells + rng.random(grid_cells.shape)) / GRID_SIZE
    lat, lon = np.array([[37.3], [126.7]]) + unit_positions * [[0.54], [0.68]]
    kinds = rng.choice(["venue", "delivery"], place_count)
    places.assign(lat=lat, lon=lon, kind=kinds).to_csv(logs.places, index=False)
    return logs


def get_city_root(runner: BenchmarkRunner, user_count: int) -> Path:
    """Return the workspace of `profile_daily_run`, which is kept for the serving benchmarks."""
    return runner.results_directory / f"city-{user_count}"


@pin_saved_names("daily_run")
def profile_daily_run(
    user_count: int, place_count: int, event_count: int, *, runner: BenchmarkRunner
) -> dict[str, Any]:
    log_to_stderr()
    root = get_city_root(runner, user_count)
    if root.exists():  # An earlier run was interrupted.
        shutil.rmtree(root)
    (root / "logs").mkdir(parents=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        logs = pool.apply(_write_located_logs, (root / "logs", user_count, place_count, event_count))
    workspace = Workspace.create(root, Settings(logs=logs, training=TrainingSettings(budget=BUDGET_SECONDS)))
    profiler = StepProfiler()

    def run_pipeline() -> None:
        profiler.profile_step("ingest", ingest_sources, workspace)
        graph = [
            replace(step, action=partial(profiler.profile_step, step.name, step.action))
            for step in build_steps(workspace)
        ]
        run_steps(workspace, plan_run(workspace, EventLog.open(workspace), LAST_DAY), graph)

    with share_fork_server():
        profiler.profile_step("the whole run", run_pipeline)
    manifests = ReleaseRegistry(workspace).list_manifests()
    return {
        "steps": profiler.steps,
        "ndcg": {manifest.recipe.name: manifest.offline.scores["ndcg@10"] for manifest in manifests},
    }
