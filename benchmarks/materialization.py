"""Compare the materialization of the online store by dujour's batch engine and by Feast's default engine."""

import contextlib
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from feast import FeatureStore

from benchmarks.runner import pin_saved_names
from benchmarks.scale import StepProfiler
from benchmarks.servers import run_redis_server
from benchmarks.training import LAST_DAY
from dujour.core.columns import Column, DataType
from dujour.core.schema import SCHEMA
from dujour.core.settings import FeatureSettings, Settings
from dujour.core.workspace import Workspace
from dujour.features.feast.repository import materialize_views, publish_day
from dujour.features.offline_writer import write_offline_table

VIEWS = ("users", "user_vectors")
HISTORY_LENGTH = 20
LIST_LENGTHS = {"favourite_categories": 3, "favourite_regions": 3, "disliked": 1}  # of lists that are not histories


def write_user_features(root: Path, user_count: int) -> None:
    """Write offline features with HISTORY_LENGTH places in each user's history, and a 64-dimensional vector."""
    rng = np.random.default_rng(0)
    workspace = Workspace.open(root)

    def to_list_array(values: np.ndarray) -> pa.Array:
        return pa.array(values.tolist(), pa.list_(pa.array(values[0]).type))

    def sample_id_lists(prefix: str, count: int) -> pa.Array:
        return to_list_array(np.char.add(prefix, rng.integers(800_000, size=(user_count, count)).astype(str)))

    ids = {"user_id": np.sort(np.char.add("u", np.arange(user_count).astype(str)))}
    counts = rng.integers(50, size=user_count)

    def sample_column(column: Column) -> pa.Array:
        length = LIST_LENGTHS.get(column.name, HISTORY_LENGTH)
        match column.data_type:
            case DataType.STRING_LIST:
                return sample_id_lists("p", length)
            case DataType.INT64_LIST:
                return to_list_array(rng.integers(2**30, 2**31, (user_count, length)))
            case DataType.FLOAT64:
                return pa.array(rng.uniform(1, 5, user_count))
            case DataType.STRING:
                return pa.array(counts.astype(str))
            case _:
                return pa.array(counts)

    features = {column.name: sample_column(column) for column in SCHEMA.user_features if column.name not in ids}
    write_offline_table(workspace, "users", LAST_DAY, pa.table(ids | features))
    vectors = {
        "vector": to_list_array(rng.standard_normal((user_count, 64), np.float32)),
        "release": np.ones(user_count, int),
    }
    write_offline_table(workspace, "user_vectors", LAST_DAY, pa.table(ids | vectors))


@pin_saved_names("loading")
def measure_materialization(store: str, user_count: int, use_feast_engine: bool, *, runner: object) -> dict[str, float]:
    """Return the materialization time in seconds, and this process's memory growth in GB."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        address = stack.enter_context(run_redis_server())[0] if store == "Redis" else ""
        workspace = Workspace.create(Path(directory), Settings(features=FeatureSettings(redis=address)))
        code = f"from benchmarks.materialization import *; write_user_features(Path({directory!r}), {user_count})"
        subprocess.run([sys.executable, "-c", code], check=True)
        publish_day(workspace, {}, LAST_DAY, 0, "", online=False)  # applies the definitions
        day_end = workspace.clock.get_day_end(LAST_DAY)
        profiler = StepProfiler(include_children=False)
        initial_rss = psutil.Process().memory_info().rss
        time.sleep(0.2)
        if use_feast_engine:
            with contextlib.redirect_stdout(sys.stderr):
                feast = FeatureStore(str(workspace.paths.feature_repo))
                profiler.profile_step(
                    "load", feast.materialize, day_end - timedelta(days=1), day_end + timedelta(days=1), list(VIEWS)
                )
        else:
            profiler.profile_step("load", materialize_views, workspace, VIEWS, LAST_DAY)
    return {"seconds": profiler.steps["load"]["seconds"], "gb": profiler.steps["load"]["gb"] - initial_rss / 1e9}
