"""Time the first `dujour ingest` of many small files in this checkout and in another, alternating between them."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROWS_PER_FILE = 20
THIS_CHECKOUT = Path(__file__).resolve().parents[1]


def write_hourly_files(directory: Path, file_count: int, file_format: str) -> None:
    """Write one file of ROWS_PER_FILE random events for each of `file_count` consecutive hours."""
    rng = np.random.default_rng(0)
    row_count = file_count * ROWS_PER_FILE
    times = pd.date_range("2025-01-01", periods=row_count, freq=pd.Timedelta(hours=1) / ROWS_PER_FILE)
    events = pd.DataFrame(
        {
            "user_id": [f"u{number}" for number in rng.integers(5000, size=row_count)],
            "place_id": [f"p{number}" for number in rng.integers(2000, size=row_count)],
            "timestamp": times.strftime("%Y-%m-%dT%H:%M:%S"),
            "event": rng.choice(["visit", "like", "click"], row_count),
        }
    )
    for index in range(file_count):
        rows = events[index * ROWS_PER_FILE : (index + 1) * ROWS_PER_FILE]
        path = directory / f"{index:06}.{file_format}"
        if file_format == "csv":
            rows.to_csv(path, index=False)
        elif file_format == "jsonl":
            rows.to_json(path, orient="records", lines=True)
        else:
            rows.to_parquet(path, index=False)


def time_first_ingest(checkout: Path, log_directory: Path) -> dict[str, float]:
    """Run the command of `checkout` in a new workspace, and return its accepted row count and its times."""
    python_path = os.pathsep.join(str(checkout / name) for name in ("", "trainers", "serving"))
    with tempfile.TemporaryDirectory() as workspace:
        Path(workspace, "dujour.toml").write_text(f"[logs]\nevents = {json.dumps(str(log_directory))}\n")
        start_times, start = os.times(), time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-m", "dujour", "ingest", "--json"],
            cwd=workspace,
            env=os.environ | {"PYTHONPATH": python_path},
        )
        elapsed_seconds, end_times = time.perf_counter() - start, os.times()
    cpu_seconds = (
        end_times.children_user + end_times.children_system - start_times.children_user - start_times.children_system
    )
    return {
        "accepted": json.loads(output)["accepted"],
        "seconds": round(elapsed_seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.small_files", description=__doc__)
    parser.add_argument("other_checkout", type=Path, nargs="?", help="the checkout to compare with")
    parser.add_argument("--files", type=int, default=5000, help="the number of files")
    parser.add_argument("--format", choices=["csv", "jsonl", "parquet"], default="csv", help="the format of the files")
    options = parser.parse_args()
    checkouts = [THIS_CHECKOUT]
    if options.other_checkout:
        checkouts += [options.other_checkout.resolve(), THIS_CHECKOUT]
    with tempfile.TemporaryDirectory() as directory:
        write_hourly_files(Path(directory), options.files, options.format)
        for checkout in checkouts:
            print(checkout, time_first_ingest(checkout, Path(directory)), flush=True)


if __name__ == "__main__":
    main()
