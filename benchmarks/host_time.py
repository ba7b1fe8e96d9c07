"""Measure the host's time between compiled calls on the GPU's code path, on the CPU, against another checkout."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.scale import NAVER_SIZE
from dujour.snapshot.layout import INFO_FILE, SnapshotInfo

CHECKOUT = Path(__file__).resolve().parents[1]
# By batch size: the negatives, and a number of steps that ends before the first validation.
CONFIGURATIONS = {2048: (512, 240), 32_768: (4096, 8)}
CATEGORY_COUNT = 100
REGION_COUNT = 5000
POPULARITY_SKEW = 2  # A place's index is a uniform number to this power.


def write_random_snapshot(output_directory: Path, user_count: int, place_count: int, event_count: int) -> None:
    """Write the columns that a sequence network reads. History lengths are log-normal."""
    rng = np.random.default_rng(0)
    place_ids = pa.array(np.arange(place_count)).cast(pa.string())
    places = {
        "place_id": place_ids,
        "category": pa.array(rng.integers(CATEGORY_COUNT, size=place_count)).cast(pa.string()),
        "region": pa.array(rng.integers(REGION_COUNT, size=place_count)).cast(pa.string()),
        "lat": rng.random(place_count),
        "lon": rng.random(place_count),
    }
    activity = rng.lognormal(size=user_count)
    starts = np.append(0, np.cumsum(rng.multinomial(event_count, activity / activity.sum())))
    liked_indices = (rng.random(event_count) ** POPULARITY_SKEW * place_count).astype(np.int32)
    users = {
        "liked": pa.ListArray.from_arrays(starts, place_ids.take(liked_indices)),
        "liked_at": pa.ListArray.from_arrays(starts, np.zeros(event_count, np.int64)),
        "home_region": pa.nulls(user_count, pa.string()),
    }
    output_directory.mkdir()
    info = SnapshotInfo(as_of=0, timezone="UTC", rating_scale=(1, 5), max_likes=event_count)
    (output_directory / INFO_FILE).write_text(info.model_dump_json())
    pq.write_table(pa.table(places), output_directory / "places.parquet")
    pq.write_table(pa.table(users), output_directory / "users.parquet")


def measure_host_nanoseconds(checkout: Path, directory: Path, batch_events: int) -> float:
    """Return the time for each event outside the compiled calls, when `checkout` trains `bert` with XLA.

    The longest interval is left out: it prepares the decay phase, once in a run.
    """
    negative_count, step_count = CONFIGURATIONS[batch_events]
    settings = {"xla": True, "batch_events": batch_events, "negatives": negative_count, "steps": step_count}
    settings |= {"spectral_scale": 0, "trend": False}  # Only the preparation before the first step depends on these.
    recipe = {"name": "bert", "model": "bert", "settings": settings}
    job = {"snapshot": "snapshot", "out": "out", "tensorboard": "curves", "recipe": recipe, "seed": 0, "budget": 0}
    job_path = directory / "job.json"
    job_path.write_text(json.dumps(job | {"threads": 1, "checkpoint_seconds": 1e9}))
    process = subprocess.run(
        [sys.executable, "-P", CHECKOUT / "benchmarks" / "call_timer.py", job_path, str(step_count)],
        env=os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'trainers'}"},
        stdout=subprocess.PIPE,
        check=True,
    )
    start_times, end_times = np.array(json.loads(process.stdout)).T
    intervals = np.sort(start_times[1:] - end_times[:-1])[:-1]
    return 1e9 * intervals.mean() * len(start_times) / (step_count * batch_events)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("other_checkout", type=Path, help="the source tree to compare with")
    parser.add_argument("--batches", nargs="+", type=int, choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        write_random_snapshot(Path(temp_directory) / "snapshot", *NAVER_SIZE)
        for batch_events in options.batches:
            other_time, own_time = (
                measure_host_nanoseconds(checkout, Path(temp_directory), batch_events)
                for checkout in (options.other_checkout.resolve(), CHECKOUT)
            )
            print(f"| {batch_events:,} | {other_time:,.0f} ns | {own_time:,.0f} ns | {other_time / own_time:.0f} |")
