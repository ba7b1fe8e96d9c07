"""Preloads the pipeline's libraries, then runs Airflow's CLI. Tasks are forks of the scheduler, and inherit them."""

import gc
import importlib
import runpy

from dujour.core.process import import_tensorflow, reduce_gc_frequency
from dujour.data.validation.suite_runner import import_great_expectations
from dujour.pipeline.launchers.fork_server import share_fork_server

_PRELOADED_MODULES = (
    "dujour.features.feast.repository",
    "dujour.inference.tf_serving_client",
    "dujour.operations.manual_actions",
    "dujour.pipeline.daily_run",
)

if __name__ == "__main__":
    reduce_gc_frequency()
    with share_fork_server():
        import_tensorflow()
        import_great_expectations()
        for name in _PRELOADED_MODULES:
            importlib.import_module(name)
        gc.freeze()  # A collection in a task would otherwise copy every page of these libraries.
        runpy.run_module("airflow", run_name="__main__")
