"""Starts uvicorn with the API application."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from dujour.core.process import disable_math_threads, log_to_stderr, reduce_gc_frequency
from dujour.core.workspace import Workspace
from dujour_serving.protocol import SHUTDOWN_TIMEOUT_SECONDS, TimeoutHttpProtocol


def create_worker_app() -> FastAPI:
    """Create the application from `sys.argv`. Uvicorn calls this in each worker, with the same arguments."""
    reduce_gc_frequency()
    disable_math_threads()
    from dujour_serving.app import create_app

    log_to_stderr()
    return create_app(Workspace.open(Path(sys.argv[1])), sys.argv[2], worker_count=int(sys.argv[4]))


if __name__ == "__main__":
    _, _, host, port, worker_count = sys.argv
    with ExitStack() as stack:
        if int(worker_count) > 1:  # The variable must be set before a worker imports prometheus_client.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="dujour-"))
        uvicorn.run(
            "dujour_serving.__main__:create_worker_app",
            factory=True,
            host=host,
            port=int(port),
            workers=int(worker_count),
            http=TimeoutHttpProtocol,
            ws="none",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=300,  # Loading a large release blocks a worker.
            access_log=False,  # Paths contain user ids.
            log_level="warning",
        )
