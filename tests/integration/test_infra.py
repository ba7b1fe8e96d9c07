"""Tests of the deployment files, each checked by its own tool. No test starts a container or reaches AWS."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dujour.core.fallback import FallbackReason
from dujour.core.workspace import Workspace
from dujour.deployment.api_keys import read_keys
from dujour.monitoring.alerts import AlertCode
from tests.support.helpers import SampleWorkspace

ROOT = Path(__file__).parents[2]
INFRA_DIRECTORY = ROOT / "infra"
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def run_tool(name, *arguments, exit_code=0, **variables):
    program = shutil.which(name, path=SEARCH_PATH) or pytest.skip(f"{name} is not installed.")
    environment = os.environ | {"PATH": SEARCH_PATH} | variables
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_cfn_lint_accepts_the_template():
    assert run_tool("cfn-lint", INFRA_DIRECTORY / "aws.yaml") == ""


def test_training_role_may_publish_metrics():
    assert "cloudwatch:PutMetricData" in (INFRA_DIRECTORY / "aws.yaml").read_text().partition("  PipelineRole:")[0]


def test_actionlint_accepts_the_workflow():
    assert run_tool("actionlint", *ROOT.glob(".github/workflows/*.yml")) == ""


def test_compose_requires_secrets_and_publishes_two_ports_on_loopback(tmp_path, monkeypatch):
    env_path = tmp_path / ".env"
    env_path.touch()
    config_command = (
        "docker-compose",
        "--file",
        INFRA_DIRECTORY / "compose.yaml",
        "--env-file",
        env_path,
        "config",
        "--format",
        "json",
    )
    assert "run infra/make-env" in run_tool(*config_command, exit_code=1)
    env_path.unlink()
    sample = SampleWorkspace(tmp_path / "a workspace")
    sample.initialize_workspace()
    if os.geteuid() == 0:
        os.chown(sample.root, 1234, 1234)
    run_tool(INFRA_DIRECTORY / "make-env", sample.root, ENV_FILE=str(env_path))
    assert "exists" in run_tool(INFRA_DIRECTORY / "make-env", sample.root, ENV_FILE=str(env_path), exit_code=1)
    secrets = dict(line.split("=", 1) for line in env_path.read_text().splitlines())
    assert env_path.stat().st_mode & 0o077 == 0
    assert read_keys(sample.workspace).get_scope(secrets["METRICS_KEY"]) == "serve"
    assert not re.search(r"(PASSWORD|SECRET|KEY):?-", (INFRA_DIRECTORY / "compose.yaml").read_text())

    services = json.loads(run_tool(*config_command, AWS_ENDPOINT_URL="http://127.0.0.1:9000"))["services"]
    published = {
        name: [port["host_ip"] for port in service["ports"]] for name, service in services.items() if "ports" in service
    }
    assert published == {"api": ["127.0.0.1"], "airflow": ["127.0.0.1"]}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["airflow-setup"]
    assert all("build" in service or service["user"] not in ("0", "root") for service in services.values())
    assert all("max-size" in service["logging"]["options"] for service in services.values())
    assert services["api"]["environment"]["AWS_ENDPOINT_URL"] == "http://127.0.0.1:9000"
    assert "--max_num_load_retries=0" in services["model-server"]["command"]
    for name, value in services["api"]["environment"].items():
        if name.startswith("DUJOUR"):
            monkeypatch.setenv(name, value)
    assert Workspace.open(sample.root).settings.serving.model_server == "model-server:8500"
    pinned_version = re.search(r"tensorflow-serving-api==(\S+)", (ROOT / "constraints.txt").read_text())[1]
    assert services["model-server"]["image"] == f"tensorflow/serving:{pinned_version}"


def test_every_image_runs_as_non_root_user():
    stages = (INFRA_DIRECTORY / "Dockerfile").read_text().split("\nFROM ")[-3:]
    users = [re.findall(r"^(?:USER |ARG RUN_AS=)(\w+)", stage, re.MULTILINE) for stage in stages]
    assert users == [["dujour"]] * 3


def format_lists_series(reason):
    return f'dujour_lists_total{{reason_code="{reason}"}}'


def format_requests_series(status):
    return f'dujour_request_seconds_count{{route="/v1/rank",status="{status}"}}'


def format_alerts_series(code):
    return f'dujour_alerts{{code="{code}",severity="{code.severity}"}}'


HEALTHY_SERIES = {
    'up{job="dujour"}': "1x30",
    **dict.fromkeys(map(format_alerts_series, AlertCode), "0x30"),
    "dujour_unlogged_lists_total": "0x30",
    **dict.fromkeys(
        (
            format_lists_series(""),
            format_lists_series(FallbackReason.NO_KNOWN_LIKES),
            format_requests_series(200),
            format_requests_series(422),
        ),
        "0+100x30",
    ),
}
ALERT_CASES = [
    (None, {}),
    ("DujourStaleDay", {format_alerts_series(AlertCode.STALE_DAY): "1x30"}),
    ("DujourNeedsAttention", {format_alerts_series(AlertCode.RUN_KILLED): "1x30"}),
    *(
        ("DujourFallbacks", {format_lists_series(reason): "0+20x30"})
        for reason in (FallbackReason.MODEL_FAILED, FallbackReason.FEATURE_STORE_UNAVAILABLE, FallbackReason.NO_RELEASE)
    ),
    ("DujourErrors", {format_requests_series(503): "0+5x30"}),
    ("DujourUnloggedLists", {"dujour_unlogged_lists_total": "0+1x30"}),
    ("DujourDown", {'up{job="dujour"}': "0x30"}),
]


def test_each_alert_fires_only_for_its_condition(tmp_path):
    alerts = INFRA_DIRECTORY / "prometheus" / "alerts.yml"
    run_tool("promtool", "check", "config", "--syntax-only", alerts.with_name("prometheus.yml"))
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in (HEALTHY_SERIES | series).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "25m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, series in ALERT_CASES
    ]
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"rule_files": [str(alerts)], "tests": cases}))
    assert "SUCCESS" in run_tool("promtool", "test", "rules", tmp_path / "cases.yml")
