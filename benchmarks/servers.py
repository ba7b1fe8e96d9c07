"""Starts and awaits the servers that the benchmarks and the tests need."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry
from tenacity import Retrying, retry_if_not_result, wait_fixed

from dujour.local.process_supervisor import find_free_port, is_healthy


def wait_until_ready(server: subprocess.Popen[bytes], readiness_url: str) -> None:
    """Poll `readiness_url` until it succeeds.

    Raises:
        RuntimeError: If `server` exits first.
    """

    def is_ready() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"The server of {readiness_url} exited with code {server.returncode}.")
        return is_healthy(readiness_url)

    Retrying(retry=retry_if_not_result(bool), wait=wait_fixed(0.1))(is_ready)


@contextlib.contextmanager
def run_redis_server() -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Start a private Redis server on loopback, and yield its address and process."""
    port = find_free_port(0, 0, "")
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=directory) as process,
    ):
        try:
            redis.Redis("127.0.0.1", port, retry=Retry(ConstantBackoff(0.05), 200)).ping()
            yield f"127.0.0.1:{port}", process
        finally:
            process.kill()
