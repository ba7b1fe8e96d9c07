"""Imports TensorFlow once, and forks a process for each local training job.

Standard input is a Unix socket. A request is one byte with three file descriptors:

1. A JSON file with the path of the job file, and the job's environment variables.
2. The job's channel, a socket. The job is killed when the client closes it, and its exit code is written to it.
3. The job's standard output and standard error.

This process runs no TensorFlow operation and no custom code. Each job therefore chooses its own devices and thread
counts, and shares no state with another job.
"""

import gc
import importlib
import json
import multiprocessing
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from dujour.core.process import import_tensorflow, prepare_environment
from dujour_trainers.__main__ import main as run_job_file
from dujour_trainers.gpu import preload_cusolver

_PRELOADED_MODULES = ("dujour_trainers.job", "dujour_trainers.models.sequence_base", "tensorboard.summary.v2")
_DESCRIPTORS_PER_REQUEST = 3


def preload_modules() -> None:
    """Import what most jobs need, and exempt it from garbage collection, which would copy its pages into each fork."""
    gc.disable()
    preload_cusolver()
    import_tensorflow()
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _run_forked_job(descriptors: list[int], other_channels: Iterable[socket.socket]) -> None:
    request_descriptor, channel_descriptor, output_descriptor = descriptors
    job_file, environment = json.loads(os.read(request_descriptor, os.fstat(request_descriptor).st_size))
    for standard_descriptor, source in enumerate([channel_descriptor, output_descriptor, output_descriptor]):
        os.dup2(source, standard_descriptor)
    for descriptor in descriptors:
        os.close(descriptor)
    for channel in other_channels:
        channel.close()
    os.environ.clear()
    os.environ.update(environment)
    prepare_environment()
    run_job_file(Path(job_file))


def _start_job(descriptors: list[int], jobs: dict[socket.socket, BaseProcess]) -> None:
    """Fork the job of a request's `descriptors`, and add it to `jobs` under its channel."""
    process = multiprocessing.get_context("fork").Process(target=_run_forked_job, args=(descriptors, jobs))
    process.start()
    request_descriptor, channel_descriptor, output_descriptor = descriptors
    os.close(request_descriptor)
    os.close(output_descriptor)
    jobs[socket.socket(fileno=channel_descriptor)] = process


def _finish_job(channel: socket.socket, process: BaseProcess) -> None:
    """Kill `process` unless it has exited, and write its exit code to `channel`."""
    process.kill()
    process.join()
    with channel, suppress(ConnectionError):
        channel.sendall(str(process.exitcode).encode())


def serve_requests(server_socket: socket.socket) -> None:
    """Run the jobs that are requested on `server_socket` concurrently, until every client has closed it."""
    jobs: dict[socket.socket, BaseProcess] = {}
    while True:
        ready_objects = wait([server_socket, *jobs, *(process.sentinel for process in jobs.values())])
        for channel, process in list(jobs.items()):
            if channel in ready_objects or process.sentinel in ready_objects:
                _finish_job(channel, jobs.pop(channel))
        if server_socket in ready_objects:
            message, descriptors, _, _ = socket.recv_fds(server_socket, 1, _DESCRIPTORS_PER_REQUEST)
            if not message:
                return
            _start_job(descriptors, jobs)


if __name__ == "__main__":
    preload_modules()
    serve_requests(socket.socket(fileno=0))
