"""Pins the documented interface: each line of `snapshots/*.txt` must still hold, and additions pass.

`make snapshots` rewrites those files. This file uses only the command line, HTTP, files and the three documented
imports, so that it holds through any reorganization of the packages.
"""

import inspect
import json
import os
import re
import socket
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from dujour.client import Client
from dujour.core.answers import Event
from dujour.snapshot.example_schema import EXAMPLE_FIELDS

pytestmark = pytest.mark.slow

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"
TIMEOUT_SECONDS = 600

# Prose and Python identifiers, which no caller sends or receives.
IGNORED_SCHEMA_KEYS = {"description", "summary", "title", "operationId", "examples", "tags"}

LIST_TASKS_SCRIPT = """
import json, sys
from airflow.dag_processing.dagbag import DagBag
dag_bag = DagBag(sys.argv[1])
assert not dag_bag.import_errors, dag_bag.import_errors
print(json.dumps({dag.dag_id: [dag.task_ids, list(dag.params)] for dag in dag_bag.dags.values()}))
"""


def assert_snapshot_holds(name, lines):
    """Fail with the pinned lines that are gone, and the new lines that have the same key."""
    path = SNAPSHOT_DIRECTORY / f"{name}.txt"
    actual_lines = set(lines)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text("".join(f"{line}\n" for line in sorted(actual_lines)))
    expected_lines = set(path.read_text().splitlines())
    assert expected_lines
    removed_lines = expected_lines - actual_lines
    removed_keys = {line.partition(" = ")[0] for line in removed_lines}
    changed_lines = {line for line in actual_lines - expected_lines if line.partition(" = ")[0] in removed_keys}
    diff_lines = [f"{'-' if line in removed_lines else '+'} {line}" for line in sorted(removed_lines | changed_lines)]
    if diff_lines:
        hint = "If that is intended, add the upgrade step to CHANGELOG.md and run `make snapshots`."
        pytest.fail("\n".join([f"The interface in {path.name} has changed:", *diff_lines, hint]), pytrace=False)


def build_command(*arguments):
    return [sys.executable, "-P", "-m", "dujour", *map(str, arguments)]


def run_process(command, **environment):
    """Return the standard output of `command`, which must succeed."""
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def write_events(directory):
    rows = [f"user-{index % 10},place-{index % 7},2026-03-20 09:{index:02}:00\n" for index in range(30)]
    (directory / "events.csv").write_text("user_id,place_id,timestamp\n" + "".join(rows))


def write_workspace(directory, settings):
    write_events(directory)
    (directory / "dujour.toml").write_text(f'[logs]\nevents = "events.csv"\n{settings}')


@pytest.fixture(scope="module")
def trained_workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("interface")
    write_workspace(workspace, '[training]\nrecipes = []\nsimilar = "popular"\n')
    run_process(build_command("-C", workspace, "run"))
    return workspace


@pytest.fixture(scope="module")
def http_client(trained_workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = build_command("-C", trained_workspace, "serve", "--port", port, "--workers", 2)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_SECONDS, trust_env=False)
    with client, subprocess.Popen(command) as server:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_ready(client):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def is_ready(client):
    with suppress(httpx.HTTPError):
        return client.get("/health/ready").is_success
    return False


def flatten_schema(node, prefix, document, is_request):
    """Yield one line for each fact of a JSON schema, with references inlined.

    A request's `required` list is one line, since a new entry breaks callers. Other lists may grow.
    """
    if not isinstance(node, dict):
        yield f"{prefix} = {json.dumps(node)}"
        return
    if is_request and "properties" in node:
        node = node | {"required": sorted(node.get("required", []))}
    for key, value in node.items():
        if key in IGNORED_SCHEMA_KEYS:
            continue
        if key == "$ref":
            target = document
            for segment in value.split("/")[1:]:
                target = target[segment]
            yield from flatten_schema(target, prefix, document, is_request)
        elif key == "properties":
            for name, schema in value.items():
                yield f"{prefix}.{name}"
                yield from flatten_schema(schema, f"{prefix}.{name}", document, is_request)
        elif key in ("anyOf", "oneOf", "allOf"):
            for schema in value:
                yield from flatten_schema(schema, prefix, document, is_request)
        elif key == "enum" or (key == "required" and isinstance(value, list) and not is_request):
            yield from (f"{prefix}:{key} has {json.dumps(item)}" for item in value)
        else:
            child_prefix = prefix if key in ("content", "schema", "application/json") else f"{prefix}:{key}"
            yield from flatten_schema(value, child_prefix, document, is_request)


def describe_operation(operation, prefix, document):
    parameters = operation.get("parameters", [])
    yield f"{prefix} required parameters = {sorted(item['name'] for item in parameters if item.get('required'))}"
    for parameter in parameters:
        parameter_prefix = f"{prefix} {parameter['in']}.{parameter['name']}"
        yield from flatten_schema(parameter["schema"], parameter_prefix, document, is_request=True)
    yield from flatten_schema(operation.get("requestBody", {}), f"{prefix} body", document, is_request=True)
    for status_code, response in operation["responses"].items():
        yield f"{prefix} {status_code}"
        yield from flatten_schema(response, f"{prefix} {status_code}", document, is_request=False)


def test_openapi_document_keeps_operations_and_fields(http_client):
    document = http_client.get("/openapi.json").json()
    lines = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            lines += describe_operation(operation, f"{method.upper()} {path}", document)
    assert_snapshot_holds("openapi", lines)


def test_metrics_keep_names_types_and_labels(http_client):
    http_client.get("/v1/users/user-0/recommendations").raise_for_status()
    http_client.post("/v1/events", json={"events": [{"user_id": "user-0", "place_id": "place-1"}]}).raise_for_status()
    text = http_client.get("/metrics").text
    lines = [f"{name} = {kind}" for name, kind in re.findall(r"^# TYPE (dujour_\w+) (\w+)", text, re.MULTILINE)]
    for name, labels in re.findall(r"^(dujour_\w+)\{(.*)\}", text, re.MULTILINE):
        lines += [f"{name} label {label}" for label in re.findall(r'(\w+)="', labels)]
    assert_snapshot_holds("metrics", lines)


def describe_command(words):
    """Return the lines of the command `words` and of its subcommands, parsed from the plain `--help`."""
    help_text = run_process(build_command(*words, "--help"), TYPER_USE_RICH="0")
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", help_text, re.MULTILINE))
    prefix = " ".join(["dujour", *words])
    lines = [f"{prefix} required arguments = {sections.get('Arguments', '').count('required]')}"]
    for entry in re.split(r"^  (?=-)", sections["Options"], flags=re.MULTILINE)[1:]:
        declaration = entry.split("  ")[0].strip()
        default = re.search(r"\[default: ([^;\]]*)", " ".join(entry.split()))
        for option in re.findall(r"(?:^|[,/] )(--?[\w-]+)", declaration):
            lines.append(f"{prefix} {option} = {'required' if 'required]' in entry else 'optional'}")
            if default:
                lines.append(f"{prefix} {option} default = {default[1]}")
    names = re.findall(r"^  ([\w-]+)", sections.get("Commands", ""), re.MULTILINE)
    with ThreadPoolExecutor(2) as pool:
        for subcommand_lines in pool.map(describe_command, ([*words, name] for name in names)):
            lines += subcommand_lines
    return lines


def test_commands_keep_names_and_options():
    assert_snapshot_holds("commands", describe_command([]))


def test_commands_keep_json_fields(trained_workspace):
    lines = []
    for words in ("status", "releases", "ingest", "experiment show", "recommend user-0"):
        output = json.loads(run_process(build_command("-C", trained_workspace, *words.split(), "--json")))
        fields = output[0] if isinstance(output, list) else output
        lines += [f"dujour {words}: {field}" for field in fields]
    assert_snapshot_holds("command_output", lines)


def test_settings_keep_keys_and_defaults(tmp_path):
    """`init` writes each default as a comment that starts with one `#`."""
    write_events(tmp_path)
    run_process(build_command("init", tmp_path / "workspace", "--events", tmp_path / "events.csv"))
    text = (tmp_path / "workspace" / "dujour.toml").read_text()
    settings = tomllib.loads(re.sub(r"^# ", "", text, flags=re.MULTILINE))
    settings["logs"]["events"] = ""
    lines = [f"format = {settings.pop('format')}"]
    for section, values in settings.items():
        lines += [f"{section}.{key} = {json.dumps(value)}" for key, value in values.items()]
    assert_snapshot_holds("settings", lines)


def test_dags_keep_ids_tasks_and_parameters(tmp_path):
    write_workspace(tmp_path, "[experiment]\napproval = true\n")
    dag_directory = run_process(build_command("dags")).strip()
    output = run_process(
        [sys.executable, "-P", "-c", LIST_TASKS_SCRIPT, dag_directory],
        DUJOUR_WORKSPACE=str(tmp_path),
        AIRFLOW_HOME=str(tmp_path / "airflow"),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT=str(TIMEOUT_SECONDS),
    )
    lines = []
    for dag_id, (task_ids, parameter_names) in json.loads(output.splitlines()[-1]).items():
        lines += [f"{dag_id} task {task_id}" for task_id in task_ids]
        lines += [f"{dag_id} parameter {name}" for name in parameter_names]
    assert_snapshot_holds("dags", lines)


def test_documented_imports_keep_signatures_and_fields():
    lines = [f"EXAMPLE_FIELDS.{name} = {kind}" for name, kind in EXAMPLE_FIELDS.items()]
    event_schema = Event.model_json_schema()
    lines += flatten_schema(event_schema, "Event", event_schema, is_request=True)
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        if name.startswith("_") and not name.endswith("__"):
            continue
        for index, parameter in enumerate(inspect.signature(method).parameters.values()):
            prefix = f"Client.{name}({parameter.name})"
            if parameter.kind == parameter.VAR_KEYWORD:
                lines.append(f"Client.{name} accepts further keyword arguments")
            elif parameter.kind != parameter.VAR_POSITIONAL:
                default = "required" if parameter.default is parameter.empty else repr(parameter.default)
                lines.append(f"{prefix} = {default}")
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                lines.append(f"{prefix} index = {index}")
    assert_snapshot_holds("imports", lines)


def check_recipes(workspace, recipes):
    """Return the result of `doctor`'s recipe check for `recipes`, a dict of settings by recipe name."""
    (workspace / "recipes").mkdir(parents=True)
    write_workspace(workspace, f"[training]\nrecipes = {json.dumps(list(recipes))}\n")
    for name, values in recipes.items():
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in values.items()]
        (workspace / "recipes" / f"{name}.toml").write_text("".join(lines))
    process = subprocess.run(build_command("-C", workspace, "doctor", "--json"), capture_output=True, text=True)
    return next(result for result in json.loads(process.stdout) if result["check"] == "recipes")


def test_recipes_keep_model_names_keys_and_choices(tmp_path):
    """`recipes.json` has a recipe with every key of each model, and one for each named choice, such as a loss."""
    recipes = json.loads((SNAPSHOT_DIRECTORY / "recipes.json").read_text())
    result = check_recipes(tmp_path / "valid", recipes)
    assert result["ok"], result


def test_recipe_check_rejects_unknown_key(tmp_path):
    """Without this, the test of the pinned recipes would prove nothing."""
    assert not check_recipes(tmp_path, {"bert": {"unknown_key": 1}})["ok"]
