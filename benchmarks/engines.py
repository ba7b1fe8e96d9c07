"""Time ingest, daily validation and features on DuckDB and on Spark, and compare the two engines' features."""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner, pin_saved_names
from benchmarks.scale import StepProfiler
from benchmarks.training import write_simulated_logs
from dujour.core.settings import LogSettings, Settings, SparkSettings
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.validation.results import validate_days
from dujour.features.compute import FeatureSource, FeatureTables

CLUSTER = SparkSettings(
    master="local-cluster[2,1,5120]", config={"spark.executor.memory": "5g", "spark.sql.shuffle.partitions": 8}
)
LOG_SIZES = {
    "`foursquare-nyc`": (),
    "The smaller city": (69_620, 80_209, 1_400_000),
    "The larger city": (696_197, 802_088, 14_000_000),
}
STEP_LABELS = {"ingest": "Ingest", "checks": "Validation", "features": "Features"}
_CHECK_IN_COLUMNS = {
    "user_id": "user",
    "place_id": "venue_id",
    "category": "category_name",
    "timestamp": "utc_date_time",
}


def _are_columns_equal(expected: pa.ChunkedArray, actual: pa.ChunkedArray) -> bool:
    """Compare two columns. Floats get a tolerance, because the last bit of a mean depends on summation order."""
    if pa.types.is_floating(expected.type):
        return np.allclose(expected.to_numpy(), actual.to_numpy(), rtol=1e-12, atol=0, equal_nan=True)
    return expected.equals(actual)


def find_feature_differences(expected: FeatureTables, actual: FeatureTables) -> list[str]:
    """Return the names of the tables whose schema or row count differs, and of the columns whose values differ."""
    differences = []
    expected_tables, actual_tables = (
        {"users": features.users, "places": features.places, "first_likes": features.first_likes, **features.extras}
        for features in (expected, actual)
    )
    for name, table in expected_tables.items():
        if (table.schema, len(table)) != (actual_tables[name].schema, len(actual_tables[name])):
            differences.append(name)
        else:
            differences += [
                f"{name}.{column}"
                for column in table.column_names
                if not _are_columns_equal(table[column], actual_tables[name][column])
            ]
    return differences


def _profile_pipeline(workspace: Workspace) -> tuple[dict[str, Any], FeatureTables]:
    profiler = StepProfiler()
    results = []
    profiler.profile_step("ingest", ingest_batch, workspace)
    log = EventLog.open(workspace)
    day = max(log.days)
    profiler.profile_step("checks", partial(validate_days, workspace, log, day, waive_failures=True))

    def compute_features() -> None:
        with open_engine(workspace.settings) as engine:
            source = FeatureSource(engine, log, list(log.days), workspace.settings)
            results.append(source.compute_features(workspace.clock.get_day_end(day)))

    profiler.profile_step("features", compute_features)
    return profiler.steps, results[0]


@pin_saved_names("on_both")
def compare_engines(*size: int, runner: BenchmarkRunner) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as directory,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        check_ins = LogSettings(
            events=str(runner.data_directory / "foursquare-nyc" / "checkins.csv.gz"), columns=_CHECK_IN_COLUMNS
        )
        settings = Settings(logs=pool.apply(write_simulated_logs, (Path(directory), *size)) if size else check_ins)
        duckdb_steps, duckdb_features = pool.apply(_profile_pipeline, [Workspace(Path(directory) / "duckdb", settings)])
        spark_steps, spark_features = pool.apply(
            _profile_pipeline, [Workspace(Path(directory) / "spark", settings.replace(spark=CLUSTER))]
        )
    event_count = int(duckdb_features.users["event_count"].to_numpy().sum())
    sizes = {"events": event_count, "feature_gb": (duckdb_features.users.nbytes + duckdb_features.places.nbytes) / 1e9}
    return {
        "DuckDB": duckdb_steps,
        "Spark": spark_steps,
        "differences": find_feature_differences(duckdb_features, spark_features),
        **sizes,
    }


def build_engines_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements(
        {name: partial(compare_engines, *size) for name, size in LOG_SIZES.items()}, cores_per_process=2
    )
    return [
        ["Log", "Events", "Engine", *STEP_LABELS.values(), "Features that differ"],
        *(
            [
                name,
                f"{run['events']:,}",
                engine,
                *("{seconds:.0f} s, {gb:.1f} GB".format(**run[engine][step]) for step in STEP_LABELS),
                (", ".join(run["differences"]) or "none") if engine == "Spark" else "",
            ]
            for name, run in results.items()
            for engine in ("DuckDB", "Spark")
        ),
    ]
