"""Tests a ranker that reads SQL feature views, through the commands and the API."""

import json

import pytest

from dujour.deployment.api_keys import add_key
from dujour.deployment.state_store import read_state
from dujour.registry.releases import ReleaseRegistry
from tests.integration.test_sql_views import VIEWS
from tests.support.helpers import RUN_DAY, SampleWorkspace, run_api_server, run_cli, wait_until
from tests.support.sql_views import run_features_step, write_views

pytestmark = pytest.mark.long


def test_champion_reads_views_and_serves_after_they_break_or_are_removed(tmp_path):
    sample = SampleWorkspace(tmp_path / "sample")
    sample.initialize_workspace()
    sample.write_recipe("bert", steps=50)
    sample.write_recipe("ranker", steps=50, sources=["bert"])
    sample.update_settings("training", recipes=["ranker"])
    workspace = sample.workspace
    write_views(workspace, **VIEWS)

    run_cli(sample.root, "run", "--day", RUN_DAY)

    champion = read_state(workspace).champion
    release_directory = ReleaseRegistry(workspace).get_path(champion.release)
    model_features = " ".join(json.loads((release_directory / "model.json").read_text())["features"])
    assert all(f"{view}:visits" in model_features for view in VIEWS)
    with run_api_server(sample.root, key=add_key(workspace, "operator", "admin")) as client:
        wait_until(lambda: client.releases()["champion"])
        popular_places = client.recommendations("u1-1", filter="demand:visits >= 20").places
        ids = {"place_id": [place.place_id for place in popular_places]}
        assert min(client.features(["demand:visits"], ids)["demand:visits"]) >= 20

        write_views(workspace, **VIEWS, broken="SELECT user_id, tip FROM events")
        assert "features/broken.sql" in run_cli(sample.root, "run", "--day", RUN_DAY, exit_code=2).stderr
        assert "features/broken.sql" in run_cli(sample.root, "doctor", exit_code=1).stdout
        assert client.features(["demand:visits"], ids)

        write_views(workspace, daily="SELECT user_id, 'retyped' AS visits FROM users")
        run_features_step(workspace, RUN_DAY)
        wait_until(lambda: client.features(["daily:visits"], {"user_id": ["u1-1"]}) == {"daily:visits": ["retyped"]})
        response = client.recommendations("u1-1")

    assert (response.source, response.release) == ("model", champion.release)
