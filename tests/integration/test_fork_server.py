"""Tests that the jobs of one fork server behave as separate processes."""

import json
import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest

from dujour.core.errors import DujourError, UsageError
from dujour.core.process import build_module_command
from dujour.core.settings import AttributeSettings
from dujour.pipeline.launchers import fork_server, local
from dujour.registry.recipes import Recipe
from dujour.snapshot.generated import write_generated_snapshot
from dujour.snapshot.training_job import MODEL_DIRECTORY, TrainingJob
from dujour.storage.atomic_files import write_record
from tests.support.helpers import wait_until

pytestmark = pytest.mark.slow

# It holds the GIL, so that only a signal can stop the job.
BLOCKING_CODE = """
import ctypes, os
os.symlink(str(os.getpid()), "pid")
print("own: started", flush=True)
ctypes.PyDLL(None).sleep(600)
"""
STATE_REPORT_CODE = """
import json, os, pathlib, keras, threadpoolctl, tensorflow as tf
state = {
    "label": LABEL,
    "variable": os.environ.get("JOB_VARIABLE"),
    "floatx": keras.config.floatx(),
    "threads": [tf.config.threading.get_intra_op_parallelism_threads()]
    + [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
    "parent": os.getppid(),
}
pathlib.Path("state.json").write_text(json.dumps(state))
keras.config.set_floatx("float64")
"""


@pytest.fixture(scope="module", autouse=True)
def shared_server():
    with fork_server.share_fork_server():
        yield


def create_job(directory, recipe, threads=1):
    paths = {name: directory / name for name in ("snapshot", "out", "tensorboard")}
    return TrainingJob(**paths, recipe=recipe, seed=0, budget=0, threads=threads, base=directory)


def create_code_job(directory, code, threads=1):
    """Return a job that executes `code` when it imports its model, and then fails, because the class is missing."""
    return create_job(directory, Recipe(name="own", model="own:Model", code={"own.py": code}), threads)


def read_job_state(directory, label, threads):
    with pytest.raises(UsageError, match="Invalid recipe"):
        local.run_local_job(create_code_job(directory, f"LABEL = {label!r}\n{STATE_REPORT_CODE}", threads))
    return json.loads((directory / "state.json").read_text())


def is_job_running(directory):
    return psutil.pid_exists(int(str((directory / "pid").readlink())))


def test_forked_job_trains_the_same_model_as_a_new_interpreter(tmp_path):
    forked_job = create_job(tmp_path, Recipe(name="youtube", model="youtube", settings={"steps": 5}))
    plain_job = forked_job.replace(out=tmp_path / "plain")
    write_generated_snapshot(forked_job.snapshot, AttributeSettings())
    write_record(tmp_path / "job.json", plain_job)

    local.run_local_job(forked_job)
    command = build_module_command("dujour_trainers", tmp_path / "job.json")
    subprocess.run(command, env=local.build_job_environment(plain_job), check=True)

    vectors = (np.load(job.out / MODEL_DIRECTORY / "place_vectors.npy") for job in (forked_job, plain_job))
    np.testing.assert_array_equal(*vectors)


def test_jobs_share_a_server_but_no_code_state_or_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_VARIABLE", "set")
    first_state = read_job_state(tmp_path, "first", threads=1)
    monkeypatch.delenv("JOB_VARIABLE")
    second_state = read_job_state(tmp_path, "second", threads=2)

    assert first_state.pop("parent") == second_state.pop("parent")
    assert (set(first_state.pop("threads")), set(second_state.pop("threads"))) == ({1}, {2})
    assert first_state == {"label": "first", "variable": "set", "floatx": "float32"}
    assert second_state == {"label": "second", "variable": None, "floatx": "float32"}


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("import os; os.kill(os.getpid(), 9)", "Training own was killed by signal 9"),
        ("import os; os.write(2, b'native error'); os._exit(7)", "Training own failed:\nnative error"),
    ],
)
def test_crashed_job_is_reported(tmp_path, code, expected_message):
    with pytest.raises(DujourError, match=expected_message):
        local.run_local_job(create_code_job(tmp_path, code))


def test_cancelled_job_has_exited_when_the_error_is_raised(tmp_path, monkeypatch):
    cancellation_event = threading.Event()
    cancellation_event.set()
    monkeypatch.setattr(local, "cancellation_event", cancellation_event)

    with pytest.raises(DujourError, match="cancelled"):
        local.run_local_job(create_code_job(tmp_path, BLOCKING_CODE))

    assert not is_job_running(tmp_path)


def test_job_of_a_forked_client_exits_when_that_client_is_killed(tmp_path):
    """An Airflow task is such a client: it inherits the scheduler's server."""
    job = create_code_job(tmp_path, BLOCKING_CODE)
    client = multiprocessing.get_context("fork").Process(target=local.run_local_job, args=[job])
    client.start()
    wait_until((tmp_path / "pid").is_symlink)
    assert is_job_running(tmp_path)

    os.kill(client.pid, signal.SIGKILL)
    client.join()

    wait_until(lambda: not is_job_running(tmp_path))


def test_failed_server_reports_its_output_and_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('no TensorFlow')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(fork_server, "_shared_servers", [])

    with fork_server.share_fork_server(), fork_server.open_fork_server() as server:
        with pytest.raises(DujourError, match="ImportError: no TensorFlow"):
            local.run_local_job(create_code_job(tmp_path, ""))
        wait_until(lambda: not server.is_running)
        with fork_server.open_fork_server() as next_server:
            assert next_server is not server
