"""Run each measurement in a new process on dedicated cores, and save its result."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Queue
from typing import Any, TypeVar

from dujour.core.base_model import compute_digest
from dujour.storage.atomic_files import write_text

Key = TypeVar("Key")
Function = TypeVar("Function", bound=Callable[..., Any])


def pin_saved_names(saved_name: str, **saved_keywords: str) -> Callable[[Function], Function]:
    """Return a decorator that fixes the names under which a measurement function's results are saved.

    Args:
        saved_name: The prefix of the result files, in place of the function's name.
        saved_keywords: The saved name of each keyword argument whose parameter has a different name.
    """

    def set_saved_names(function: Function) -> Function:
        vars(function).update(saved_name=saved_name, saved_keywords=saved_keywords)
        return function

    return set_saved_names


def _get_saved_name(measurement: partial) -> str:
    return getattr(measurement.func, "saved_name", measurement.func.__name__)


def _get_saved_keywords(measurement: partial) -> dict[str, Any]:
    saved_keywords = getattr(measurement.func, "saved_keywords", {})
    return {saved_keywords.get(name, name): value for name, value in measurement.keywords.items()}


def _run_on_cores(cores: set[int], function: Callable[[], Any]) -> Any:
    """Call `function` in a new process that is restricted to `cores`.

    A process inherits the CPU affinity of the thread that starts it, and its libraries size their thread pools by that
    affinity.
    """
    os.sched_setaffinity(0, cores)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function).result()


@dataclass(frozen=True)
class BenchmarkRunner:
    """Runs measurements on the data sets in `data_directory`, and saves their results in `results_directory`."""

    data_directory: Path
    results_directory: Path

    def _get_result_path(self, measurement: partial) -> Path:
        digest = compute_digest([measurement.args, sorted(_get_saved_keywords(measurement).items())])
        return self.results_directory / f"{_get_saved_name(measurement)}-{digest}.json"

    def run_measurements(self, measurements: Mapping[Key, partial], cores_per_process: int = 1) -> dict[Key, Any]:
        """Run the measurements that have no saved result, and return every result under its key.

        A measurement is a function bound to its arguments. It also receives the keyword argument `runner`, and must
        return a JSON-serializable value.
        """
        cores = sorted(os.sched_getaffinity(0))
        free_core_sets = Queue()
        for start in range(0, max(1, len(cores) - cores_per_process + 1), cores_per_process):
            free_core_sets.put(set(cores[start : start + cores_per_process]))

        def run_and_save(measurement: partial) -> None:
            core_set = free_core_sets.get()
            try:
                result = _run_on_cores(core_set, partial(measurement, runner=self))
            finally:
                free_core_sets.put(core_set)
            record = json.dumps({"arguments": [measurement.args, _get_saved_keywords(measurement)], "found": result})
            write_text(self._get_result_path(measurement), record)
            print(_get_saved_name(measurement), record, file=sys.stderr, flush=True)

        missing = {
            self._get_result_path(measurement): measurement
            for measurement in measurements.values()
            if not self._get_result_path(measurement).exists()
        }
        with ThreadPoolExecutor(free_core_sets.qsize()) as pool:
            list(pool.map(run_and_save, missing.values()))
        return {
            key: json.loads(self._get_result_path(measurement).read_text())["found"]
            for key, measurement in measurements.items()
        }
