"""Tests the scenarios in the response of `GET /v1/status`."""

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from dujour.operations.manual_actions import start_variant_experiment
from dujour.operations.status import read_status
from dujour.recommend.context_loader import ContextLoader
from dujour_serving.metrics import ServerMetrics
from dujour_serving.routes import add_monitoring_routes
from tests.integration.test_variant_commands import HOME, write_scenarios

pytestmark = pytest.mark.slow


def test_status_route_describes_variants_as_status_command_does(sample_workspace):
    write_scenarios(sample_workspace, home=HOME)
    workspace = sample_workspace.workspace
    start_variant_experiment(workspace, "home", ["north"], workspace.settings.experiment.replace(ramp=[]))
    loader = ContextLoader(workspace, select_roles=lambda state: [])
    loader.refresh_context()
    app = FastAPI()
    add_monitoring_routes(app, workspace, loader, ServerMetrics(is_multiprocess=False))

    scenarios = TestClient(app).get("/v1/status").json()["scenarios"]

    assert scenarios == read_status(workspace).scenarios
    assert scenarios["home"]["challengers"] == [{"variant": "north", "share": 0.5}]
