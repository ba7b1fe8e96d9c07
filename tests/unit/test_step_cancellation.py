"""Tests that a signal or a failure cancels the steps that run concurrently."""

import signal
import threading
import time

import pytest

from dujour.pipeline import graph
from tests.support.helpers import create_workspace


def raise_error(workspace, run):
    time.sleep(0.1)  # The next step has started by then.
    raise ValueError("The step failed.")


@pytest.fixture(autouse=True)
def configure_pool(monkeypatch):
    monkeypatch.setattr(graph.offline_gate, "preload_tensorflow", lambda workspace, run: None)
    monkeypatch.setattr(graph.train, "get_cpu_count", lambda: 2)


@pytest.mark.parametrize("earlier_steps", [[], [raise_error]])
def test_signal_that_reaches_a_step_thread_cancels_the_run(tmp_path, monkeypatch, earlier_steps):
    cancellation_event = threading.Event()
    monkeypatch.setattr(graph, "cancellation_event", cancellation_event)
    cancellation_results = []

    def receive_signal(workspace, run):
        time.sleep(0.3)  # The main thread is waiting by then.
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        cancellation_results.append(cancellation_event.wait(20))

    with pytest.raises(KeyboardInterrupt):
        graph._run_concurrently(create_workspace(tmp_path), None, [*earlier_steps, receive_signal])

    assert cancellation_results == [True]


def test_failed_step_raises_its_error_and_cancels_the_queued_steps(tmp_path):
    finished_steps = []

    def run_slow_step(workspace, run):
        time.sleep(0.5)
        finished_steps.append(run)

    with pytest.raises(ValueError, match="The step failed"):
        graph._run_concurrently(create_workspace(tmp_path), None, [raise_error, *[run_slow_step] * 20])

    assert 1 <= len(finished_steps) < 20
