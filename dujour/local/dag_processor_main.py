"""Preloads what the DAG files import, then runs Airflow's CLI. The DAG processor forks for every parse of a file."""

import gc
import importlib
import runpy

if __name__ == "__main__":
    for name in ("dujour.operations.maintenance", "dujour.operations.status", "dujour.pipeline.daily_run"):
        importlib.import_module(name)
    gc.freeze()
    runpy.run_module("airflow", run_name="__main__")
