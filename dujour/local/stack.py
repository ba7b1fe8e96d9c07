"""Runs Airflow and the API together on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from filelock import Timeout

from dujour.core.errors import DujourError, UsageError
from dujour.core.process import LOOPBACK, build_module_command, is_loopback
from dujour.core.workspace import Workspace
from dujour.deployment.api_keys import add_key, read_keys, remove_key
from dujour.local.airflow_instance import AIRFLOW_USER, LocalAirflow
from dujour.local.process_supervisor import ProcessSupervisor, find_free_port, is_healthy
from dujour.pipeline.dag_validation import validate_dag_file
from dujour.registry.recipes import load_configured_recipes
from dujour.storage.atomic_files import create_file_lock

API_PORT = 8000
AIRFLOW_PORT = 8080
ADMIN_KEY_NAME = "dujour up"


def build_api_command(workspace: Workspace, port: int, host: str = LOOPBACK, workers: int = 1) -> list[str]:
    """Return the command that starts the API server.

    Raises:
        UsageError: If `host` is not a loopback address, and the workspace has no API key.
    """
    if not read_keys(workspace).by_hash and not is_loopback(host):
        raise UsageError(
            f"Listening on {host} requires an API key, and none exists.",
            "Create one with `dujour keys add NAME --scope serve`.",
        )
    return build_module_command("dujour_serving", workspace.root, host, port, workers)


@dataclass(frozen=True)
class LocalStack:
    processes: ProcessSupervisor
    airflow: LocalAirflow
    api_url: str
    key: str  # an admin key, which is valid while the stack runs

    @property
    def connection_info(self) -> dict[str, str]:
        return {
            "api": self.api_url,
            "airflow": self.airflow.url,
            "user": AIRFLOW_USER,
            "password": self.airflow.password,
            "key": self.key,
        }


@contextmanager
def _create_temporary_admin_key(workspace: Workspace) -> Iterator[str]:
    def revoke_key() -> None:
        with suppress(UsageError):
            remove_key(workspace, ADMIN_KEY_NAME)

    revoke_key()  # A stack that was killed leaves its key behind.
    try:
        yield add_key(workspace, ADMIN_KEY_NAME, "admin")
    finally:
        revoke_key()


@contextmanager
def run_local_stack(
    workspace: Workspace, port: int | None = None, airflow_port: int | None = None
) -> Iterator[LocalStack]:
    """Start the API on `port` and Airflow on `airflow_port`, and stop both when the block ends.

    For a port that is None, the default port is used, or else an ephemeral one.

    Raises:
        DujourError: If a stack is running for `workspace` already, or a server fails to start.
    """
    load_configured_recipes(workspace)  # Report an invalid recipe here, not as an Airflow import error.
    validate_dag_file(workspace)
    try:
        lock = create_file_lock(workspace.paths.airflow_home).acquire(timeout=0)
    except Timeout:
        raise DujourError(
            "Airflow is already running for this workspace.", "Use that instance, or stop it with Ctrl-C."
        ) from None
    with (
        lock,
        _create_temporary_admin_key(workspace) as key,
        ProcessSupervisor(workspace.paths.server_logs) as processes,
    ):
        port = find_free_port(port, API_PORT, "--port")
        default_airflow_port = AIRFLOW_PORT if port != AIRFLOW_PORT else 0
        airflow = LocalAirflow(workspace, find_free_port(airflow_port, default_airflow_port, "--airflow-port"))
        stack = LocalStack(processes, airflow, f"http://{LOOPBACK}:{port}", key)
        processes.start_process("api", build_api_command(workspace, port))
        airflow.start_processes(processes)
        processes.wait_until(lambda: is_healthy(f"{stack.api_url}/health/live"), "the API")
        yield stack
