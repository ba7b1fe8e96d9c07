"""Tests interleaving, Thompson sampling and a variant's A/B test through the real DAG and the real API."""

from collections import Counter
from datetime import timedelta
from random import Random

import pytest

from dujour.client import Client
from dujour.core.answers import Event
from dujour.local.process_supervisor import is_healthy
from dujour.local.stack import run_local_stack
from dujour.storage.atomic_files import write_text
from tests.support.helpers import (
    GROUP_COUNT,
    USER_COUNT,
    SampleWorkspace,
    get_day,
    get_group_index,
    run_cli,
    run_cli_json,
    wait_until,
)

pytestmark = pytest.mark.long

USER_IDS = [f"u{user % GROUP_COUNT}-{user}" for user in range(USER_COUNT)]
LIST_LENGTH = 4
DAG_TIMEOUT_SECONDS = 900

SETTINGS = """
[logs]
events = "logs"
places = "places.csv"

[checks]
volume_ratio = 100

[training]
recipes = ["als"]
similar = "popular"

[experiment]
expect_feedback = true
screen_days = 1
days = 2
min_days = 1
min_users = 50
ramp = []

[watch]
holdback = 0

[schedule]
cron = ""
maintenance = ""
tuning = ""
retries = 0

[scenarios.home]
filter = "region = 'south'"

[scenarios.home.variants.north]
filter = "region = 'north'"
"""


def set_clock(workspace, day_offset, hours_before_day_end=0):
    now = workspace.clock.get_day_end(get_day(day_offset)) - timedelta(hours=hours_before_day_end)
    write_text(workspace.clock.override_path, now.isoformat())


def request_lists(client):
    return {user_id: client.recommendations(user_id, LIST_LENGTH, scenario="home") for user_id in USER_IDS}


def post_clicks(client, responses, rng):
    """Click more on a user's own category, which favors `als`, and more in the north, which favors that variant."""
    clicks = []
    for user_id, response in responses.items():
        for place in response.places:
            is_preferred = get_group_index(place.place_id) == get_group_index(user_id)
            probability = (0.2 if is_preferred else 0.03) * (4 if place.region == "north" else 1)
            if rng.random() < probability:
                clicks.append(
                    Event(user_id=user_id, place_id=place.place_id, event="click", request_id=response.request_id)
                )
    assert client.send(clicks).accepted == len(clicks)


def wait_for_challenger(client, status):
    """Wait until the API has loaded the state of `status`, which must have changed the challenger's release."""
    expected_release = status["challengers"][0]["release"] if status["challengers"] else None
    wait_until(lambda: client.releases()["challenger"] == expected_release)


def run_dag(sample_workspace, stack, day_offset):
    """End the day `day_offset`, and run the DAG for it."""
    sample_workspace.write_log(get_day(day_offset))
    set_clock(sample_workspace.workspace, day_offset)
    run_id = stack.airflow.trigger_run(get_day(day_offset))
    final_state = stack.processes.wait_until(
        lambda: stack.airflow.get_final_state(run_id), "the run", DAG_TIMEOUT_SECONDS
    )
    assert final_state == "success"


def compute_challenger_fraction(responses):
    return sum(response.recipe == "als" for response in responses.values()) / len(responses)


def collect_regions(responses):
    return {place.region for response in responses.values() for place in response.places}


def test_interleaving_variant_test_and_thompson_sampling_act_on_served_lists(tmp_path):
    sample_workspace = SampleWorkspace(tmp_path / "sample")
    root = sample_workspace.root
    sample_workspace.initialize_workspace()
    (root / "dujour.toml").write_text(SETTINGS)
    workspace = sample_workspace.workspace
    rng = Random(0)
    set_clock(workspace, 0)
    run_cli(root, "run")
    run_cli(root, "experiment", "start", "--scenario", "home", "north")
    interleaving_id, variant_experiment_id = run_cli_json(root, "experiment", "show")["running"]

    with run_local_stack(workspace, 0, 0) as stack, Client(stack.api_url) as client:
        # Day 1: `als` is interleaved with `popular`, while `north` challenges the scenario's own rules.
        stack.processes.wait_until(lambda: is_healthy(f"{stack.api_url}/health/ready"), "the API")
        set_clock(workspace, 1, 12)
        responses = request_lists(client)
        post_clicks(client, responses, rng)
        user_counts = Counter((response.arm, response.places[0].region) for response in responses.values())
        assert user_counts.keys() == {
            (arm, region) for arm in ("champion", "interleaved") for region in ("north", "south")
        }
        run_dag(sample_workspace, stack, 1)

        report = run_cli_json(root, "experiment", "show", interleaving_id)
        assert report["experiment"]["outcome"].startswith("als leads the interleaving pre-test.")
        assert report["look"]["z"] > report["look"]["promote_above"]
        assert (
            report["look"]["challenger"]["users"]
            <= user_counts["interleaved", "north"] + user_counts["interleaved", "south"]
        )
        analysis = run_cli_json(root, "experiment", "show", variant_experiment_id)["look"]
        assert analysis["decision"] == "promote"
        for role, region in (("champion", "south"), ("challenger", "north")):
            served_user_count = user_counts["champion", region] + user_counts["interleaved", region]
            assert analysis[role]["users"] + analysis[role]["robots"] == served_user_count
        assert run_cli_json(root, "experiment", "show")["experiment"]["kind"] == "ab"

        # Day 2: Thompson sampling replaces the A/B test that followed the pre-test, and `north` serves every user.
        wait_for_challenger(client, run_cli_json(root, "experiment", "stop"))
        wait_for_challenger(client, run_cli_json(root, "experiment", "start", "als", "--thompson"))
        set_clock(workspace, 2, 12)
        responses = request_lists(client)
        post_clicks(client, responses, rng)
        assert collect_regions(responses) == {"north"}
        assert compute_challenger_fraction(responses) == pytest.approx(0.5, abs=0.1)
        run_dag(sample_workspace, stack, 2)

        # Day 3: `als` has all the traffic but the floor, and a rollback restores the scenario's own rules.
        status = run_cli_json(root, "rollback", "--scenario", "home")
        assert status["challengers"][0]["share"] == pytest.approx(0.95, abs=0.01)
        wait_until(lambda: client.recommendations(USER_IDS[0], scenario="home").places[0].region == "south")
        responses = request_lists(client)
        assert collect_regions(responses) == {"south"}
        assert compute_challenger_fraction(responses) == pytest.approx(0.95, abs=0.05)
