"""Tests the daily DAG's factory, and the loading and validation of a workspace's own DAG file."""

import json
import os
import subprocess
import sys

import pytest

from dujour.core.errors import UsageError
from dujour.core.settings import Settings
from dujour.core.workspace import Workspace, get_resource_path
from dujour.pipeline.dag_validation import validate_dag_file
from tests.support.helpers import run_cli

pytestmark = pytest.mark.slow

TEAM_DAG = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, task, task_group

from dujour.dags import build_daily_dag
from team_settings import OWNER


@task
def export_orders(): ...


@task
def check_scores(): ...


@task_group
def review():
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")


dag = build_daily_dag(
    before_ingest=[export_orders],
    before_release=[check_scores],
    before_promote=[review],
    after_promote=[EmptyOperator(task_id="notify")],
    default_args={"owner": OWNER},
)
with DAG("report", schedule=[Asset("dujour_daily.deployment")]) as report:
    EmptyOperator(task_id="write")
"""

DESCRIBE_DAGS_SCRIPT = """
import json, sys
from airflow.dag_processing.dagbag import DagBag
dag_bag = DagBag(sys.argv[1])
assert not dag_bag.import_errors, dag_bag.import_errors
describe = lambda task: {
    "upstream": sorted(task.upstream_task_ids),
    "outlets": [asset.name for asset in task.outlets],
    "options": [task.owner, task.retries],
}
print(json.dumps({dag.dag_id: {task.task_id: describe(task) for task in dag.tasks} for dag in dag_bag.dags.values()}))
"""


def create_workspace(root, dag_text, file_name="dujour_daily.py"):
    workspace = Workspace.create(root, Settings())
    workspace.paths.dags.mkdir()
    (workspace.paths.dags / file_name).write_text(dag_text)
    return workspace


def test_bundled_directory_loads_team_tasks_into_one_daily_dag(tmp_path):
    create_workspace(tmp_path, TEAM_DAG)
    (tmp_path / "team_settings.py").write_text("OWNER = 'ranking-team'\n")
    environment = os.environ | {"DUJOUR_WORKSPACE": str(tmp_path), "AIRFLOW_HOME": str(tmp_path / "airflow")}

    command = [sys.executable, "-P", "-c", DESCRIBE_DAGS_SCRIPT, get_resource_path("dags")]
    dags = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])

    assert dags.keys() == {"dujour_daily", "dujour_maintenance", "dujour_tuning", "report"}
    assert dags["dujour_tuning"].keys() == {"propose_challenger"}
    tasks = dags["dujour_daily"]
    expected_upstream_ids = {
        "export_orders": [],
        "ingest": ["export_orders"],
        "check_scores": ["offline_gate"],
        "release": ["check_scores", "ingest", "offline_gate"],
        "review.first": ["ab_gate", "release"],
        "review.second": ["review.first"],
        "promote": ["ab_gate", "ingest", "release", "review.second"],
        "notify": ["promote"],
    }
    assert {name: tasks[name]["upstream"] for name in expected_upstream_ids} == expected_upstream_ids
    assert {name: task["outlets"] for name, task in tasks.items() if task["outlets"]} == {
        "ingest": ["dujour_daily.events"],
        "features": ["dujour_daily.features"],
        "release": ["dujour_daily.releases"],
        "promote": ["dujour_daily.deployment"],
    }
    assert tasks["check_scores"]["options"] == tasks["promote"]["options"] == ["ranking-team", 2]


def test_doctor_and_up_report_line_of_import_error(tmp_path):
    create_workspace(tmp_path, "from dujour.dags import build_daily_dag\nimport missing_module\n")
    expected_text = "dujour_daily.py, line 2, cannot be imported: ModuleNotFoundError: No module named 'missing_module'"

    results = json.loads(run_cli(tmp_path, "doctor", "--json", exit_code=1).stdout)

    [failure] = [result for result in results if not result["ok"]]
    assert failure["check"] == "DAG"
    assert expected_text in failure["found"]
    assert expected_text in run_cli(tmp_path, "up", exit_code=2).stderr


@pytest.mark.parametrize(
    ("file_name", "statement", "expected_message"),
    [
        ("dujour_daily.py", "dag = build_daily_dag(dag_id='other')", "defines no DAG with the id dujour_daily"),
        (
            "dujour_daily.py",
            "dag = build_daily_dag(after_promote=[dict])",
            "`after_promote` has dict, which creates no",
        ),
        (
            "dujour_daily.py",
            "dag = build_daily_dag(); dag.get_task('promote') >> dag.get_task('ingest')",
            "Airflow rejects .*Cycle detected",
        ),
        ("daily.py", "dag = build_daily_dag()", "daily.py is not loaded. Rename it to dujour_daily.py"),
    ],
)
def test_validate_dag_file_names_mistake(tmp_path, file_name, statement, expected_message):
    workspace = create_workspace(tmp_path, f"from dujour.dags import build_daily_dag\n{statement}\n", file_name)
    with pytest.raises(UsageError, match=expected_message):
        validate_dag_file(workspace)
