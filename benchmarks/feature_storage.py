"""Compare the size of a day's offline features with that in another checkout.

Usage: python -m benchmarks.feature_storage OTHER_CHECKOUT [--users N ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from dujour.local.simulator import CitySimulator

FIRST_DAY = date(2025, 1, 1)
DAY_COUNT = 400
DAILY_EVENT_COUNT = 2500
PLACE_COUNT = 2400
VIEWS = ("users", "places")
DAYS = [FIRST_DAY + timedelta(days=offset) for offset in range(DAY_COUNT)]


def write_inputs(directory: Path, user_count: int) -> None:
    """Write the places and the visits of a simulated city to `directory`."""
    city = CitySimulator(user_count, PLACE_COUNT)
    city.build_places_table().to_csv(directory / "places.csv", index=False)
    visits = pd.concat(city.generate_visits(day, DAILY_EVENT_COUNT / user_count) for day in DAYS)
    visits.to_parquet(directory / "events.parquet", index=False)


def store_last_days(checkout: Path, input_directory: Path, root: Path) -> None:
    """Create the workspace `root` with the code in `checkout`, and store the features of the last two days."""
    python_path = os.pathsep.join(str(checkout / name) for name in (".", "trainers", "serving"))
    inputs = ["--events", input_directory / "events.parquet", "--places", input_directory / "places.csv"]
    for arguments in (["init", root, *inputs], ["-C", root, "backfill", *DAYS[-2:]]):
        command = [sys.executable, "-m", "dujour", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": python_path}
        subprocess.run(command, cwd=input_directory, env=environment, stdout=sys.stderr, check=True)


def describe_day(root: Path, day: date) -> str:
    """Return the size in MB of the files of `day`, and each view's row count."""
    paths = {view: root / "feature_repo" / "offline" / view / f"{day}.parquet" for view in VIEWS}
    sizes = {view: path.stat().st_size / 1e6 for view, path in paths.items()}
    details = (f"{view} {sizes[view]:.2f} MB, {pq.read_metadata(path).num_rows:,} rows" for view, path in paths.items())
    return f"{sum(sizes.values()):.2f} MB ({'; '.join(details)})"


def compare_checkouts(other_checkout: Path, user_count: int, directory: Path) -> None:
    """Print the last day's size in both checkouts, and that of the day before, which has full files."""
    directory.mkdir(parents=True)
    write_inputs(directory, user_count)
    for name, checkout in {"other": other_checkout, "this": Path(__file__).resolve().parents[1]}.items():
        store_last_days(checkout, directory, directory / name)
        for day_number in (DAY_COUNT - 1, DAY_COUNT):
            description = describe_day(directory / name, DAYS[day_number - 1])
            print(f"{user_count:,} users, {name} checkout, day {day_number}: {description}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.feature_storage", description=__doc__)
    parser.add_argument("other_checkout", type=Path, help="the root of the checkout to compare with")
    parser.add_argument("--users", type=int, nargs="+", default=[20_000, 100_000], help="the sizes of the cities")
    parser.add_argument("--output", type=Path, help="a directory in which the workspaces are kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_name:
        output_directory = (options.output or Path(temporary_name)).resolve()
        for city_user_count in options.users:
            compare_checkouts(
                options.other_checkout.resolve(), city_user_count, output_directory / str(city_user_count)
            )
