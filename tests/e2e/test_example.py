"""Runs the project in examples/ against an installed wheel outside the checkout, as docs/extending.md describes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import httpx
import pandas as pd
import pytest

from tests.support.helpers import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "food_ordering"
GENERATED_NAMES = ("data", "exports", "feature_repo", "store", "__pycache__", ".*_cache")
DAG_RUN_TIMEOUT_SECONDS = 900


def install_wheel(directory):
    """Install the wheel in a new environment that also sees this one's libraries, and return its `bin` directory."""
    build_command = [sys.executable, "-m", "hatchling", "build", "-d", directory, "-t", "wheel"]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True)
    [wheel_path] = directory.glob("*.whl")
    environment_directory = directory / "venv"
    venv.create(environment_directory, symlinks=True)
    python_path = environment_directory / "bin" / "python"
    pip_command = [sys.executable, "-m", "pip", "--python", python_path, "install", "--no-index", "--no-deps"]
    subprocess.run([*pip_command, wheel_path], cwd=directory, check=True)
    # Python does not read the .pth files of a directory that is added this way, so the editable install is hidden.
    [site_directory] = environment_directory.glob("lib/*/site-packages")
    (site_directory / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return environment_directory / "bin"


def run_command(*command, exit_code=0):
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == exit_code, process.stdout + process.stderr
    return process


@contextmanager
def run_stack():
    """Run `dujour up`, and yield authenticated HTTP clients of the API and of Airflow's REST API."""
    with subprocess.Popen(["dujour", "up", "--json"], stdout=subprocess.PIPE) as process:
        try:
            info = json.loads(process.stdout.readline())
            login = {"username": info["user"], "password": info["password"]}
            token = httpx.post(f"{info['airflow']}/auth/token", json=login, timeout=60).json()["access_token"]
            yield [
                httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=60)
                for url, key in ((f"{info['api']}/v1", info["key"]), (f"{info['airflow']}/api/v2", token))
            ]
        finally:
            process.send_signal(signal.SIGINT)


def run_daily_dag(airflow):
    """Trigger the daily DAG, wait for its end, and return its task instances by id."""
    run_id = airflow.post("/dags/dujour_daily/dagRuns", json={"logical_date": None}).json()["dag_run_id"]
    run_path = f"/dags/dujour_daily/dagRuns/{run_id}"
    airflow.get(f"{run_path}/wait", params={"interval": 1}, timeout=DAG_RUN_TIMEOUT_SECONDS).raise_for_status()
    return {task["task_id"]: task for task in airflow.get(f"{run_path}/taskInstances").json()["task_instances"]}


def get_places(api, user_id, options):
    response = api.get(f"/users/{user_id}/recommendations", params=options).raise_for_status().json()
    assert (response["source"], response["recipe"]) == ("model", "ranker")
    return pd.json_normalize(response["places"])


def test_page_quotes_example_files():
    example_paths = [path for path in EXAMPLE_DIRECTORY.rglob("*") if path.suffix in (".py", ".toml", ".sql", ".json")]
    example_text = "\n".join(path.read_text() for path in example_paths)
    blocks = re.findall(
        r"```(?:python|toml|sql|json)\n(.*?)```", (REPOSITORY_ROOT / "docs/extending.md").read_text(), re.S
    )
    assert blocks
    assert [block for block in blocks if block not in example_text] == []


@pytest.mark.long
def test_each_extension_takes_effect_with_installed_wheel(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", str(install_wheel(tmp_path)), prepend=os.pathsep)
    monkeypatch.setenv("DUJOUR__SCHEDULE__CRON", "")
    monkeypatch.setenv("DUJOUR__SCHEDULE__MAINTENANCE", "")
    monkeypatch.setenv("DUJOUR__SCHEDULE__RETRIES", "0")
    ignore_generated_files = shutil.ignore_patterns(*GENERATED_NAMES)
    monkeypatch.chdir(shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "project", ignore=ignore_generated_files))
    script = "import dujour, dujour_trainers, dujour_serving as api; print(dujour, dujour_trainers, api)"
    assert run_command("python", "-c", script).stdout.count(str(tmp_path / "venv")) == 3
    assert Path(run_command("dujour", "dags").stdout.strip()).is_relative_to(tmp_path / "venv")

    run_command("python", "generate_data.py")
    assert re.search(r"\b[1-9]\d* passed", run_command("python", "-m", "pytest").stdout)
    run_command("dujour", "doctor")
    order_paths = sorted(Path("data/orders").iterdir())
    last_orders = pd.read_csv(order_paths[-1])
    order_paths[-1].unlink()  # That day arrives later, with a mistake.
    first_run_day = date.fromisoformat(order_paths[-1].stem) - timedelta(days=1)
    mean_order_values = pd.concat(map(pd.read_csv, order_paths[:-1])).groupby("restaurant_id").order_value.mean()
    restaurants = pd.read_csv("data/restaurants.csv", index_col="restaurant_id")

    with run_stack() as (api, airflow):
        # The DAG's own tasks and assets
        tasks = run_daily_dag(airflow)
        assert {name: task["state"] for name, task in tasks.items()} == dict.fromkeys(tasks, "success")
        assert tasks["require_min_ndcg"]["end_date"] < tasks["release"]["start_date"]
        similar_restaurants = pd.read_csv(f"exports/similar-{first_run_day}.csv")
        listed_restaurants = restaurants.loc[similar_restaurants.similar_place_id]
        assert listed_restaurants.has_delivery.all()
        asset_events = airflow.get("/assets/events").json()["asset_events"]
        assert "dujour_daily.deployment" in {event["name"] for event in asset_events}

        # The model, as the source of similar places and as the ranker's retriever
        similar_arm = json.loads(run_command("dujour", "status", "--json").stdout)["similar"]
        assert (similar_arm["recipe"], {similar_arm["release"]}) == ("svd", set(similar_restaurants.release))
        is_same_cuisine = listed_restaurants.cuisine.array == restaurants.cuisine[similar_restaurants.place_id].array
        assert is_same_cuisine.mean() > 0.9
        wait_until(lambda: api.get("/users/c0/recommendations").json().get("recipe") == "ranker")
        assert "svd" in get_places(api, "c0", {"explain": True}).sources.sum()

        # Attributes, in responses, filters and context
        places = get_places(api, "c0", {"filter": "has_delivery AND price_level <= 2"})
        assert places["attributes.price_level"].tolist() == restaurants.price_level[places.place_id].tolist()
        assert restaurants.loc[places.place_id].eval("has_delivery and price_level <= 2").tolist() == [True] * 10
        for address_type, expected_cuisine in (("home", "Pizza"), ("office", "Salad")):
            places = get_places(api, "c0", {"context.address_type": address_type})
            assert places.category.mode().tolist() == [expected_cuisine]

        # The SQL feature view, in Feast and in a filter
        request = {"features": ["sales:mean_order_value"], "entities": {"place_id": ["r0"]}}
        features = api.post("/features", json=request).json()["features"]
        assert features["sales:mean_order_value"] == pytest.approx([mean_order_values["r0"]])
        places = get_places(api, "c0", {"filter": "sales:mean_order_value > 30"})
        assert (mean_order_values[places.place_id] > 30).tolist() == [True] * 10

        # The check, which rejects a day in cents while the champion keeps serving
        last_orders.assign(order_value=last_orders.order_value * 100).to_csv(order_paths[-1], index=False)
        assert "order_value" in run_command("dujour", "run", exit_code=3).stderr
        assert json.loads(run_command("dujour", "status", "--json").stdout)["day"] == str(first_run_day)
        assert len(get_places(api, "c0", {})) == 10
