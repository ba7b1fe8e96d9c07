"""Supervises child processes that start and stop as a group."""

import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar, cast

import httpx
import psutil
from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from dujour.core.errors import DujourError
from dujour.core.process import LOOPBACK

T = TypeVar("T")

_HEALTH_CHECK_TIMEOUT_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.5
_LOG_TAIL_LINE_COUNT = 15
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# All polls share a client, since creating one takes longer than a request. Keep-alive is off, since servers restart.
shared_http_client = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def find_free_port(requested_port: int | None, default_port: int, option_name: str) -> int:
    """Return `requested_port`, or if it is None, `default_port` or else an ephemeral port.

    Raises:
        DujourError: If no candidate port can be bound. Its hint names the command-line option `option_name`.
    """
    candidate_ports = [default_port, 0] if requested_port is None else [requested_port]
    for port in candidate_ports:
        with suppress(OSError), socket.create_server((LOOPBACK, port)) as listener:
            return int(listener.getsockname()[1])
    raise DujourError(
        f"Cannot bind {LOOPBACK}:{candidate_ports[0]}.", f"Free the port, or pass a different one with `{option_name}`."
    )


def is_healthy(url: str) -> bool:
    """Return whether a GET request to `url` succeeds."""
    try:
        return shared_http_client.get(url, timeout=_HEALTH_CHECK_TIMEOUT_SECONDS).is_success
    except httpx.TransportError:
        return False


class ProcessSupervisor:
    """A context manager that stops its children and their descendants on exit. Each logs to `log_directory`."""

    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._log_directory.mkdir(parents=True, exist_ok=True)
        self._previous_handlers = {
            stop_signal: signal.signal(stop_signal, signal.default_int_handler) for stop_signal in _STOP_SIGNALS
        }
        return self

    def __exit__(self, *exception_info: object) -> None:
        for stop_signal in self._previous_handlers:  # A second Ctrl-C must not leave orphaned processes.
            signal.signal(stop_signal, signal.SIG_IGN)
        live_processes = []
        for child in self._children.values():
            with suppress(psutil.Error):
                process = psutil.Process(child.pid)
                live_processes += [process, *process.children(recursive=True)]
        for stop_process in (psutil.Process.terminate, psutil.Process.kill):
            for process in live_processes:
                with suppress(psutil.Error):
                    stop_process(process)
            _, live_processes = psutil.wait_procs(live_processes, timeout=_STOP_TIMEOUT_SECONDS)
        for stop_signal, handler in self._previous_handlers.items():
            signal.signal(stop_signal, handler)

    def start_process(self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        """Start `command` in the background, with its output appended to `NAME.log`."""
        with (self._log_directory / f"{name}.log").open("ab") as log_file:
            self._children[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=environment
            )

    def _create_exit_error(self, name: str) -> DujourError:
        log_path = self._log_directory / f"{name}.log"
        log_tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINE_COUNT:])
        exit_code = self._children[name].returncode
        return DujourError(f"{name} exited with code {exit_code}. The end of {log_path}:\n{log_tail}")

    def run(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Run `command` to completion.

        Raises:
            DujourError: If its exit code is not 0.
        """
        self.start_process(name, command, environment)
        exit_code = self._children[name].wait()
        error = self._create_exit_error(name) if exit_code else None
        del self._children[name]
        if error:
            raise error

    def _verify_children_running(self) -> None:
        for name, child in self._children.items():
            if child.poll() is not None:
                raise self._create_exit_error(name)

    def wait_until(self, condition: Callable[[], T | None], description: str, timeout_seconds: float = 300) -> T:
        """Poll `condition` until it returns a truthy value, and return that value.

        Raises:
            DujourError: If a child exits, or `timeout_seconds` pass. `description` names what was awaited.
        """
        retrying = Retrying(
            retry=retry_if_not_result(bool),
            after=lambda retry_state: self._verify_children_running(),
            stop=stop_after_delay(timeout_seconds),
            wait=wait_fixed(_POLL_INTERVAL_SECONDS),
        )
        try:
            return cast(T, retrying(condition))
        except RetryError:
            raise DujourError(
                f"Timed out after {timeout_seconds:.0f} s while waiting for {description}.",
                f"See the logs in {self._log_directory}.",
            ) from None

    def wait_for_interrupt(self) -> None:
        """Block until Ctrl-C.

        Raises:
            DujourError: If a child exits.
        """
        with suppress(KeyboardInterrupt):
            self.wait_until(lambda: None, "Ctrl-C", float("inf"))
