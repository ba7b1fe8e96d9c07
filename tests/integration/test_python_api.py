"""Runs the code of docs/python.md as a script, and tests the Python API on the workspace that it leaves."""

import asyncio
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest

import dujour
from dujour.core.workspace import Workspace
from dujour.notebook.worker_process import call_in_worker
from tests.support.helpers import query_event_log, run_cli_json, wait_until
from tests.support.workspace_files import find_undeclared_paths

pytestmark = pytest.mark.slow

PAGE_PATH = Path(__file__).parents[2] / "docs" / "python.md"

SCRIPT_TEMPLATE = """
import logging, os, pickle, signal, sys, warnings
import pandas

def describe_process():
    loggers = [(each.level, each.handlers[:], each.propagate) for each in map(logging.getLogger, ["", "dujour"])]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), os.getcwd(), loggers, handlers, warnings.filters[:], sys.path[:], logging.getLoggerClass()

state_before = describe_process()
{page_code}
for value_before, value_after in zip(state_before, describe_process()):
    assert value_before == value_after, (value_before, value_after)
with open("variables.pickle", "wb") as file:
    pickle.dump({{name: value for name, value in globals().items() if name in {variable_names}}}, file)
"""


@pytest.fixture(scope="module")
def walkthrough(tmp_path_factory):
    """Return the variables of the page's code, and its workspace as `directory`."""
    directory = tmp_path_factory.mktemp("walkthrough")
    page_code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.S))
    variable_names = set(re.findall(r"^(\w+) = ", page_code, re.M)) - {"workspace"}
    (directory / "script.py").write_text(SCRIPT_TEMPLATE.format(page_code=page_code, variable_names=variable_names))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "KERAS_", "GX_"))}
    process = subprocess.run([sys.executable, "script.py"], cwd=directory, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return pickle.loads((directory / "variables.pickle").read_bytes()) | {"directory": directory / "ws"}


@pytest.fixture(scope="module")
def workspace(walkthrough):
    return dujour.open(walkthrough["directory"], quiet=True)


def test_walkthrough_recommends_preferred_cuisine(walkthrough):
    top_places = walkthrough["top_places"]
    assert list(top_places.columns) == ["user_id", "rank", "place_id", "score"]
    assert top_places["rank"].tolist() == [1, 2, 3, 4, 5] * 2
    assert (top_places.place_id.astype(int) // 20).tolist() == top_places.user_id.astype(int).tolist()
    assert (walkthrough["similar_users"].similar_user_id.astype(int) % 4).tolist() == [0] * 5
    assert (walkthrough["similar_places"].similar_place_id.astype(int) // 20).tolist() == [0] * 5 + [1] * 5
    assert walkthrough["figures"]["ndcg@10"] > 0.2


def test_walkthrough_filters_by_attribute(walkthrough):
    cheap_places = walkthrough["cheap_places"]
    expected_levels = walkthrough["restaurants"].price_level[cheap_places.place_id.astype(int)]
    assert cheap_places.price_level.tolist() == expected_levels.tolist()
    assert (len(cheap_places), cheap_places.price_level.max()) == (10, 2)


def test_walkthrough_serves_release_of_added_day(walkthrough):
    assert walkthrough["report"]["accepted"] == 200
    releases = walkthrough["releases"].set_index("release")
    [first_release] = set(walkthrough["cheap_places"].release)
    [latest_release] = set(walkthrough["latest_places"].release)
    assert releases.day[[first_release, latest_release]].astype(str).tolist() == ["2026-03-14", "2026-03-15"]
    assert find_undeclared_paths(Workspace.open(walkthrough["directory"])) == []


def test_results_equal_those_of_commands(workspace):
    response = run_cli_json(workspace.directory, "recommend", "7", "-k", 4, "--include-visited", "--deny", "61")
    frame = workspace.recommend(7.0, k=4, include_visited=True, deny=61)
    assert frame[["place_id", "score"]].to_numpy().tolist() == [
        [place["place_id"], place["score"]] for place in response["places"]
    ]
    assert workspace.get_status() == run_cli_json(workspace.directory, "status")


def test_unknown_user_gets_popular_places_and_no_user_gets_empty_frame(workspace):
    frame = workspace.recommend("stranger", k=3, details=True)
    assert frame.source.tolist() == ["fallback"] * 3
    assert workspace.find_similar_users("stranger").empty
    assert workspace.recommend([]).dtypes.equals(workspace.recommend(0).dtypes)
    assert "source" in workspace.recommend([], details=True)


@pytest.mark.parametrize(
    ("method_name", "arguments", "error_class", "expected_message"),
    [
        ("recommend", {"users": 0, "k": 0}, dujour.UsageError, "k: "),
        ("recommend", {"users": 0, "catgory": "Pizza"}, dujour.UsageError, "catgory: unknown key.*category"),
        ("recommend", {"users": 0, "filter": "price <= 2"}, dujour.UsageError, "price"),
        ("recommend", {"users": 0, "context": {"os": "ios"}}, dujour.UsageError, "device"),
        ("find_similar_places", {"places": [3, 999]}, dujour.NotFoundError, "'999'"),
        ("run", {"budget": -1}, dujour.UsageError, "budget"),
        ("promote", {"recipe": "bert"}, dujour.DujourError, "bert"),
        ("ingest", {"events": pd.DataFrame({"customer": [1]})}, dujour.DataValidationError, "^`events` has no column"),
    ],
)
def test_invalid_call_raises_and_stores_nothing(workspace, method_name, arguments, error_class, expected_message):
    with pytest.raises(error_class, match=expected_message):
        getattr(workspace, method_name)(**arguments)
    assert len(list(workspace.directory.glob("store/frames/events/*"))) == 2


def test_query_before_first_run_raises(walkthrough, tmp_path):
    workspace = dujour.init(tmp_path, walkthrough["orders"], columns=walkthrough["columns"], quiet=True)
    assert workspace.list_releases().empty
    with pytest.raises(dujour.UnavailableError, match="Call `run` first"):
        workspace.recommend(0)


def test_calls_work_on_threads_under_event_loop(workspace):
    expected_frame = workspace.recommend(range(20))
    new_workspace = dujour.open(workspace.directory, quiet=True)

    async def call_workspace():
        frames = await asyncio.gather(*(asyncio.to_thread(new_workspace.recommend, range(20)) for _ in range(4)))
        return [*frames, new_workspace.recommend(range(20))], await asyncio.to_thread(new_workspace.ingest)

    frames, report = asyncio.run(call_workspace())

    assert all(frame.equals(expected_frame) for frame in frames)
    assert report["accepted"] == 0


def test_forget_removes_user_from_stored_and_later_frames(walkthrough, tmp_path):
    workspace = dujour.open(shutil.copytree(walkthrough["directory"], tmp_path / "ws"), quiet=True)
    [(event_count,)] = query_event_log(Workspace.open(workspace.directory), "SELECT count(*) FROM stored_events")
    assert set(workspace.recommend(7, details=True).source) == {"model"}

    deleted_count = workspace.forget(7)
    users = pd.DataFrame({"customer": pd.Categorical([7, 8])})
    report = workspace.ingest(events=walkthrough["orders"], users=users)

    assert (report["accepted"], report["retracted"], report["users"]) == (0, 0, 1)
    frames = pd.concat(map(pd.read_parquet, workspace.directory.glob("store/frames/[eu]*/*.parquet")))
    assert set(frames.customer) >= {6, 8}
    assert 7 not in set(frames.customer)
    assert set(workspace.recommend(7, details=True).source) == {"fallback"}
    remaining_counts = query_event_log(Workspace.open(workspace.directory), "SELECT count(*) FROM stored_events")
    assert remaining_counts == [(event_count - deleted_count,)]
    assert deleted_count > 0


def test_interrupt_stops_worker_process(tmp_path):
    pid_path = tmp_path / "pid"
    code = f"import os, time; os.symlink(str(os.getpid()), {str(pid_path)!r}); time.sleep(600)"

    def interrupt_when_started():
        wait_until(pid_path.is_symlink)
        psutil.Process().send_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt_when_started)
        call_in_worker(exec, code, quiet=True)

    assert not psutil.pid_exists(int(str(pid_path.readlink())))
