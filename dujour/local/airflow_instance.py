"""A private Airflow for one workspace, bound to loopback. `airflow standalone` would listen on every interface."""

import json
import os
import secrets
import sys
from datetime import date
from pathlib import Path
from typing import Any

import httpx

from dujour.core.process import LOOPBACK, build_module_command
from dujour.core.workspace import Workspace, get_resource_path
from dujour.local.process_supervisor import ProcessSupervisor, is_healthy, shared_http_client
from dujour.pipeline.dag_validation import DAG_LOAD_TIMEOUT_SECONDS, WORKSPACE_VARIABLE
from dujour.storage.atomic_files import write_text

DAG_ID = "dujour_daily"
AIRFLOW_USER = "admin"


class LocalAirflow:
    def __init__(self, workspace: Workspace, port: int) -> None:
        self.url = f"http://{LOOPBACK}:{port}"
        self.home = workspace.paths.airflow_home
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the password and the signing keys.
        passwords_path = self.home / "passwords.json"
        if not passwords_path.exists():
            write_text(passwords_path, json.dumps({AIRFLOW_USER: secrets.token_hex(8)}))
        self.password: str = json.loads(passwords_path.read_text())[AIRFLOW_USER]
        self._token = ""
        settings = {
            "CORE__DAGS_FOLDER": get_resource_path("dags"),
            "CORE__LOAD_EXAMPLES": False,
            # On a busy host, parsing exceeds the default of 30 s, and runs stay queued until a parse succeeds.
            "CORE__DAGBAG_IMPORT_TIMEOUT": DAG_LOAD_TIMEOUT_SECONDS,
            "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": 2 * DAG_LOAD_TIMEOUT_SECONDS,
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__PARALLELISM": 4,
            "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{AIRFLOW_USER}:admin",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": passwords_path,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home / 'airflow.db'}",
            "DATABASE__SQL_ALCHEMY_CONNECT_ARGS": "dujour.local.airflow_sqlite.CONNECT_ARGS",
            "LOGGING__BASE_LOG_FOLDER": self.home / "logs",
            "API__HOST": LOOPBACK,
            "API__PORT": port,
            "API__BASE_URL": self.url,
            "API__WORKERS": 1,
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.5,
        }
        # Inherited AIRFLOW variables are dropped, since they may point to the database of another installation.
        inherited_environment = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        self.environment = inherited_environment | {
            "AIRFLOW_HOME": str(self.home),
            WORKSPACE_VARIABLE: str(workspace.root),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
            "no_proxy": ",".join(filter(None, [LOOPBACK, os.environ.get("no_proxy", os.environ.get("NO_PROXY"))])),
            **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
        }

    def start_processes(self, processes: ProcessSupervisor) -> None:
        """Migrate the database, start Airflow's components, log in, and wait until the DAG is loaded."""
        processes.run("airflow-db", build_module_command("airflow", "db", "migrate"), self.environment)
        commands = {
            "scheduler": build_module_command("dujour.local.scheduler_main", "scheduler", "--skip-serve-logs"),
            "api-server": build_module_command("airflow", "api-server"),
            "dag-processor": build_module_command("dujour.local.dag_processor_main", "dag-processor"),
        }
        for component, command in commands.items():
            processes.start_process(f"airflow-{component}", command, self.environment)
        processes.wait_until(lambda: is_healthy(f"{self.url}/api/v2/version"), "Airflow")
        login_response = shared_http_client.post(
            f"{self.url}/auth/token", json={"username": AIRFLOW_USER, "password": self.password}
        )
        self._token = login_response.raise_for_status().json()["access_token"]
        processes.wait_until(
            lambda: self._send_request("GET", "").is_success, "Airflow to read the DAG", DAG_LOAD_TIMEOUT_SECONDS
        )

    def _send_request(self, method: str, path: str, body: object = None) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self._token}"}
        return shared_http_client.request(method, f"{self.url}/api/v2/dags/{DAG_ID}{path}", json=body, headers=headers)

    def call_api(self, method: str, path: str, body: object = None) -> Any:
        """Call Airflow's REST API at `path`, which is relative to the DAG's URL, and return the JSON response."""
        return self._send_request(method, path, body).raise_for_status().json()

    def trigger_run(self, day: date | None = None) -> str:
        """Trigger a DAG run for `day`, or for the DAG's default day, and return its id."""
        run = self.call_api("POST", "/dagRuns", {"logical_date": None, "conf": {"day": str(day)} if day else {}})
        return str(run["dag_run_id"])

    def get_final_state(self, run_id: str) -> str | None:
        """Return `success` or `failed` if the DAG run `run_id` has ended, or else None."""
        state = self.call_api("GET", f"/dagRuns/{run_id}")["state"]
        return str(state) if state in ("success", "failed") else None
