"""The models learn the preferences that `tests.support.attribute_sample` plants, and serve them."""

import pandas as pd
import pytest
import tomlkit

from dujour.core.answers import RankRequest
from dujour.deployment.state_store import read_state
from dujour.operations import manual_actions
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour.registry.releases import ReleaseRegistry
from tests.support.attribute_sample import UNVISITED_PLACE_COUNT, USER_COUNT, generate_places, generate_users
from tests.support.helpers import get_day, run_cli, run_cli_json

pytestmark = pytest.mark.slow

PLACES = generate_places()
UNVISITED_PLACES = PLACES[-UNVISITED_PLACE_COUNT:]
USERS = generate_users()[:12]


def load_champion(sample, recipe_name):
    manual_actions.promote_recipe(sample.workspace, recipe_name)
    if read_state(sample.workspace).experiment:  # It would assign some users to a challenger.
        manual_actions.stop_experiment(sample.workspace)
    loader = ContextLoader(sample.workspace, lambda state: ["champion"])
    loader.refresh_context()
    return loader.context


@pytest.fixture(scope="module")
def contexts(attribute_sample, tmp_path_factory):
    """Return a serving context for each recipe, in which it is the champion."""
    return {
        name: load_champion(attribute_sample.copy(tmp_path_factory.mktemp(name)), name)
        for name in ("youtube", "ranker", "clicks")
    }


def rank_places(serving_context, user_id, places, **options):
    """Return each of `places`' rank as a fraction of the list, where 1 is the top."""
    request = RankRequest(user_id=user_id, place_ids=list(places.index), time=f"{get_day(1)}T12:00", **options)
    response = service.rank_candidates(serving_context, request).response
    assert response.source == "model", response.reason
    return pd.Series({place.place_id: place.score for place in response.places}).rank(pct=True)


def compute_rank_gap(ranks, is_preferred):
    """Return the mean rank of the preferred places minus that of the others. It is at most 0.5."""
    return ranks[is_preferred].mean() - ranks[~is_preferred].mean()


@pytest.mark.parametrize("recipe_name", ["youtube", "ranker", "clicks"])
def test_unvisited_places_of_the_users_price_level_rank_higher(contexts, recipe_name):
    gaps = [
        compute_rank_gap(
            rank_places(contexts[recipe_name], user_id, UNVISITED_PLACES), UNVISITED_PLACES["price_level"] == level
        )
        for user_id, level in USERS["price_level"].items()
    ]

    assert min(gaps) > 0.15


@pytest.mark.parametrize("recipe_name", ["ranker", "clicks"])
def test_context_changes_the_order(contexts, recipe_name):
    gaps = {
        weather: compute_rank_gap(
            rank_places(contexts[recipe_name], "u0", UNVISITED_PLACES, context={"weather": weather}),
            UNVISITED_PLACES["is_indoor"],
        )
        for weather in ("rain", "sun")
    }

    assert gaps["rain"] > 0.1
    assert gaps["sun"] < -0.1


@pytest.mark.parametrize("recipe_name", ["ranker", "clicks"])
def test_attribute_of_a_user_without_events_changes_the_order(contexts, recipe_name):
    is_for_kids = PLACES["tags"].str.contains("kids")

    single_gap, family_gap = (
        compute_rank_gap(rank_places(contexts[recipe_name], f"u{number}", PLACES), is_for_kids)
        for number in (USER_COUNT, USER_COUNT + 1)
    )

    assert family_gap > 0.2
    assert single_gap < -0.2


def test_event_weight_favors_places_with_large_orders(contexts):
    gaps = [
        compute_rank_gap(rank_places(contexts["ranker"], user_id, PLACES), PLACES["is_premium"])
        for user_id in USERS.index
    ]

    assert sum(gaps) / len(gaps) > 0.04


def test_unvisited_place_becomes_a_candidate_and_is_explained(attribute_sample, tmp_path):
    sample = attribute_sample.copy(tmp_path)
    manual_actions.promote_recipe(sample.workspace, "ranker")

    places = run_cli_json(sample.root, "recommend", "u0", "-k", 60, "--explain")["places"]

    listed_places = [place for place in places if place["place_id"] in UNVISITED_PLACES.index]
    assert "cold_start" in listed_places[0]["sources"]
    assert PLACES.loc[listed_places[0]["place_id"], "price_level"] == 1
    assert any(feature["name"].startswith("places:") for feature in listed_places[0]["features"])


@pytest.mark.parametrize("recipe_name", ["ranker", "clicks"])
def test_feature_importance_includes_attributes(attribute_sample, recipe_name):
    manifests = ReleaseRegistry(attribute_sample.workspace).list_manifests()
    [manifest] = [manifest for manifest in manifests if manifest.recipe.name == recipe_name]

    assert any(key.startswith("importance:places:price_level") for key in manifest.training)
    assert any(key.startswith("importance:context:weather") for key in manifest.training)


def test_release_serves_after_its_columns_are_removed_or_retyped(attribute_sample, tmp_path):
    sample = attribute_sample.copy(tmp_path)
    manual_actions.promote_recipe(sample.workspace, "popular")  # The run would retrain a champion ranker.
    settings_path = sample.root / "dujour.toml"
    settings = tomlkit.parse(settings_path.read_text())
    settings["attributes"] = {"places": {"price_level": "number", "is_indoor": "category"}}
    settings["training"]["recipes"] = ["popular"]
    settings_path.write_text(tomlkit.dumps(settings))
    (sample.root / "features" / "place_orders.sql").unlink()
    (sample.root / "features" / "user_orders.sql").unlink()
    (sample.root / "features" / "pair_orders.sql").write_text("SELECT user_id, 'many' AS total FROM users")
    run_cli(sample.root, "run", "--day", get_day(0))

    context = load_champion(sample, "ranker")

    assert "places:tags=kids" in context.roles["champion"].recommender.model.info.features
    assert "tags" not in context.catalog.features.column_names
    assert compute_rank_gap(rank_places(context, "u0", PLACES), PLACES["price_level"] == 1) > 0.2
