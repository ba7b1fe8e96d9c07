"""Commands that start servers and run until Ctrl-C."""

import itertools
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dujour.cli.deployment import show_status
from dujour.cli.options import JsonOption, app, get_workspace
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError
from dujour.core.process import LOOPBACK

if TYPE_CHECKING:
    from dujour.local.stack import LocalStack

logger = logging.getLogger(__name__)

ApiPortOption = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The API's port. Default: 8000, or a free port if that is in use.")
]
AirflowPortOption = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Airflow's port. Default: 8080, or a free port if that is in use.")
]


def _serve_until_interrupted(stack: "LocalStack", example_user_id: str, as_json: bool) -> None:
    """Print the addresses and credentials of `stack`, and block until Ctrl-C."""
    info = stack.connection_info
    rows = [
        ("Airflow", f"{info['airflow']}  (user {info['user']}, password {info['password']})"),
        ("Dashboard, API", f"{info['api']}  (for the explorer: any user, password {info['key']})"),
    ]
    # This line is outside the table, where it could be wrapped, so that it can be copied.
    example_line = f"Try: curl '{info['api']}/v1/users/{example_user_id}/recommendations?k=5'"
    print_result(info, as_json, [*format_table(rows), example_line, "Press Ctrl-C to stop the servers."])
    stack.processes.wait_for_interrupt()


@app.command("serve")
def serve_api(
    context: typer.Context,
    port: ApiPortOption = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. A non-loopback one requires API keys.")
    ] = LOOPBACK,
    worker_count: Annotated[
        int, typer.Option("--workers", min=1, max=256, help="The number of processes. Each loads the releases.")
    ] = 1,
) -> None:
    """Start the API and the dashboard, without Airflow."""
    from dujour.local.process_supervisor import find_free_port
    from dujour.local.stack import API_PORT, build_api_command

    workspace = get_workspace(context)
    port = find_free_port(port, API_PORT, "--port")
    command = build_api_command(workspace, port, host, worker_count)
    logger.info("Starting the API at http://%s:%d", host, port)
    os.execv(sys.executable, command)


@app.command("up")
def start_stack(
    context: typer.Context,
    port: ApiPortOption = None,
    airflow_port: AirflowPortOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start Airflow, the API and the dashboard on the loopback interface."""
    from dujour.local.stack import run_local_stack

    workspace = get_workspace(context)
    logger.info("Starting Airflow and the API.")
    with run_local_stack(workspace, port, airflow_port) as stack:
        _serve_until_interrupted(stack, "USER", as_json)


@app.command("demo")
def run_demo(
    context: typer.Context,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="A new or empty directory. Default: dujour-demo.")
    ] = None,
    keep_serving: Annotated[bool, typer.Option("--serve/--no-serve", help="Keep serving afterwards.")] = True,
    port: ApiPortOption = None,
    airflow_port: AirflowPortOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a few days of a simulated city through the real DAG and the real API."""
    from dujour.local.demo import USER, Demo
    from dujour.local.stack import run_local_stack

    default_names = itertools.chain(["dujour-demo"], (f"dujour-demo-{number}" for number in itertools.count(2)))
    root = context.obj / (directory or next(name for name in default_names if not (context.obj / name).exists()))
    if root.exists() and (root.is_file() or any(root.iterdir())):
        raise UsageError(f"{root} is not an empty directory.", "Pass a new or empty directory with `--dir`.")
    demo = Demo(root)
    with run_local_stack(demo.workspace, port, airflow_port) as stack:
        demo.run(stack)
        if keep_serving:
            _serve_until_interrupted(stack, USER, as_json)
            return
    context.obj = root
    show_status(context, as_json)
    logger.info("To serve it: dujour -C %s up", shlex.quote(str(root)))
