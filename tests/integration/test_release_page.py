"""Tests the dashboard's page of one release, on releases that have only a manifest."""

import re
from datetime import UTC, datetime

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from dujour.recommend.context_loader import ContextLoader
from dujour.registry.recipes import Recipe
from dujour.registry.releases import Manifest, OfflineGateResult, ReleaseRegistry
from dujour_serving.auth import AccessControl
from dujour_serving.dashboard.router import create_dashboard_router
from dujour_serving.metrics import ServerMetrics
from dujour_serving.middleware import install_middleware
from tests.support.helpers import RUN_DAY, create_workspace


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path / "workspace")


@pytest.fixture
def client(workspace):
    app = FastAPI()
    access_control = AccessControl(workspace, "127.0.0.1")
    install_middleware(app, access_control, ServerMetrics(is_multiprocess=False))
    app.include_router(create_dashboard_router(workspace, ContextLoader(workspace), access_control))
    return TestClient(app, base_url="http://127.0.0.1")


def publish_release(workspace, training_details):
    manifest = Manifest(
        recipe=Recipe(name="ranker", model="ranker"),
        day=RUN_DAY,
        run="run",
        batch=1,
        seed=0,
        version="0",
        created=datetime.now(UTC),
        train_seconds=1,
        training=training_details,
        offline=OfflineGateResult(scores={"ndcg@10": 0.0625}, reason="Passed."),
    )
    model_directory = workspace.root / "model"
    model_directory.mkdir()
    ReleaseRegistry(workspace).publish_release(model_directory, manifest, lambda staging_path: None)


def get_table_rows(html, section_id):
    """Return the first two cells of each row in the section `section_id`."""
    section = re.search(f'<section id="{section_id}">(.*?)</section>', html, re.DOTALL).group(1)
    return re.findall(r'<tr><td>([^<]*)<td class="n">([^<\n]*)', section)


def test_release_page_shows_sorted_importance_bars_apart_from_training_details(workspace, client):
    importances = {"importance:time": 0.125, "importance:history": 0.5, "importance:<b>": 0.375}
    publish_release(workspace, {"steps": 12_000, **importances, "device": "cpu"})

    html = client.get("/dashboard/models/1").text

    assert get_table_rows(html, "importance") == [("history", "50.0%"), ("&lt;b&gt;", "37.5%"), ("time", "12.5%")]
    assert re.findall(r'<div style="width: (.*?)"', html) == ["100.0%", "75.0%", "25.0%"]
    assert get_table_rows(html, "training") == [("steps", "12,000"), ("device", "cpu")]
    assert get_table_rows(html, "scores") == [("ndcg@10", "0.0625")]


def test_models_page_links_to_release_page_that_omits_absent_importance(workspace, client):
    publish_release(workspace, {"steps": 10})
    [release_path] = re.findall(r'href="(/dashboard/models/\d+)"', client.get("/dashboard/models").text)
    html = client.get(release_path).text
    assert get_table_rows(html, "training") == [("steps", "10")]
    assert "Feature importance" not in html


def test_release_page_of_unknown_release_is_not_found(client):
    response = client.get("/dashboard/models/7")
    assert response.status_code == 404
    assert "There is no release 7." in response.text
