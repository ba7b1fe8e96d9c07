"""Compare a whole small `run` with another checkout's: `python -m benchmarks.fixed_costs OTHER_CHECKOUT`.

Both run the same recipes on the same 40,000 events, alternately. The networks train concurrently on one core each, so
the time outside training is the wall-clock time minus the longest training time.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import tomlkit

from benchmarks.training import write_simulated_logs
from dujour.core.process import build_module_command
from dujour.core.settings import LogSettings

CITY_SIZE = (2000, 2000, 40_000)  # users, places and events
BUDGET_SECONDS = 10
THIS_CHECKOUT = Path(__file__).resolve().parents[1]


def _run_command(checkout: Path, root: Path, *arguments: object) -> str:
    python_path = os.pathsep.join(str(checkout / name) for name in ("", "trainers", "serving"))
    command = build_module_command("dujour", "-C", root, *arguments)
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": python_path}, text=True)


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_first_run(checkout: Path, logs: LogSettings, recipes: list[str]) -> dict[str, float]:
    """Return the seconds of a new workspace's first run: wall-clock and CPU, each in all and outside training."""
    with tempfile.TemporaryDirectory() as directory_name:
        root = Path(directory_name)
        run_command = partial(_run_command, checkout, root)
        run_command("init", root, "--events", logs.events, "--places", logs.places)
        settings = tomlkit.parse((root / "dujour.toml").read_text())
        settings["training"] = {"recipes": recipes, "similar": next(iter(recipes), "popular")}
        (root / "dujour.toml").write_text(tomlkit.dumps(settings))

        start_cpu_seconds = _get_children_cpu_seconds()
        start_time = time.monotonic()
        run_command("run", "--budget", BUDGET_SECONDS)
        seconds = time.monotonic() - start_time
        cpu_seconds = _get_children_cpu_seconds() - start_cpu_seconds

        manifest_paths = root.glob("store/releases/*/manifest.json")
        train_seconds = [json.loads(path.read_text())["train_seconds"] for path in manifest_paths]
    return {
        "wall-clock": seconds,
        "wall-clock outside training": seconds - max(train_seconds),
        "CPU": cpu_seconds,
        "CPU outside training": cpu_seconds - sum(train_seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("--recipes", nargs="*", default=["bert", "youtube"], help="the recipes beside `popular`")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    checkouts = (options.other_checkout.resolve(), THIS_CHECKOUT)
    with tempfile.TemporaryDirectory() as directory_name:
        logs = write_simulated_logs(Path(directory_name), *CITY_SIZE)
        pairs = [
            [time_first_run(checkout, logs, options.recipes) for checkout in checkouts] for _ in range(options.repeats)
        ]
    for name in pairs[0][0]:
        other_seconds, seconds = (statistics.median(run[name] for run in runs) for runs in zip(*pairs, strict=True))
        print(f"{name}: {seconds:.1f} s against {other_seconds:.1f} s, a ratio of {seconds / other_seconds:.2f}")


if __name__ == "__main__":
    main()
