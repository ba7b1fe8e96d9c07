"""Starts training jobs as forks of a server process, so that they share one import of TensorFlow.

The server is `dujour_trainers.fork_server`, which describes the protocol.
"""

import json
import os
import select
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from dujour.core.errors import DujourError
from dujour.core.process import build_module_command

_OUTPUT_TAIL_BYTES = 3000
_MAX_EXIT_CODE_BYTES = 16

_shared_servers: list["ForkServer"] = []


class ForkServer:
    """A server process. It imports TensorFlow in the background, and exits when no process has its socket open.

    Threads and forks of the process that created it may start jobs concurrently.
    """

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it)
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            self._process = subprocess.Popen(
                build_module_command("dujour_trainers.fork_server"),
                stdin=server_socket.fileno(),
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )

    @property
    def is_running(self) -> bool:
        """Whether the server has not exited. It never writes to its socket, which is readable only at end of file."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def _create_exit_error(self) -> DujourError:
        self._output.seek(0)
        output_tail = self._output.read()[-_OUTPUT_TAIL_BYTES:].decode(errors="replace")
        return DujourError(
            f"The process that starts training jobs has exited.\n{output_tail}".strip(),
            "Correct any error above. Otherwise it was stopped, or the host ran out of memory. Run the day again.",
        )

    def run_job(self, job_file: Path, environment: Mapping[str, str], handle_line: Callable[[str], None]) -> int:
        """Run the job of `job_file` with the variables `environment`, and return its exit code.

        `handle_line` receives each line of the job's output. If it raises, or this thread is interrupted, the job is
        killed before the exception propagates. The exit code of a job that signal N has killed is -N.

        Raises:
            DujourError: If the server exits before the job.
        """
        channel, job_channel = socket.socketpair()
        read_descriptor, write_descriptor = os.pipe()
        with channel, os.fdopen(read_descriptor, errors="replace") as job_output:
            with job_channel, os.fdopen(write_descriptor, "wb"), tempfile.TemporaryFile() as request_file:
                request_file.write(json.dumps([str(job_file), dict(environment)]).encode())
                request_file.seek(0)
                with suppress(ConnectionError):  # The server has exited, so `channel` is at end of file below.
                    descriptors = [request_file.fileno(), job_channel.fileno(), write_descriptor]
                    socket.send_fds(self._socket, [b"\0"], descriptors)
            try:
                for line in job_output:
                    handle_line(line)
            except BaseException:
                channel.shutdown(socket.SHUT_WR)
                channel.recv(_MAX_EXIT_CODE_BYTES)
                raise
            exit_code = channel.recv(_MAX_EXIT_CODE_BYTES)
        if not exit_code:
            raise self._create_exit_error()
        return int(exit_code)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        self._output.close()


@contextmanager
def open_fork_server() -> Iterator[ForkServer]:
    """Yield the server of `share_fork_server` if it is running, or else a new one that stops when the block ends."""
    if _shared_servers and _shared_servers[-1].is_running:
        yield _shared_servers[-1]
    else:
        with closing(ForkServer()) as server:
            yield server


@contextmanager
def share_fork_server() -> Iterator[None]:
    """Make the local jobs that start in the block, on any thread or in any fork of this process, use one server."""
    with open_fork_server() as server:
        _shared_servers.append(server)
        try:
            yield
        finally:
            _shared_servers.pop()
