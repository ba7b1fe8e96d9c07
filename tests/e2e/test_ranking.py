"""Tests `tune`, `ablate`, and `clicks` from the real DAG to the API, on impressions with known click probabilities."""

import httpx
import numpy as np
import pandas as pd
import pytest

from dujour.core.answers import RankRequest
from dujour.core.errors import UsageError
from dujour.features.offline_store import read_offline_table
from dujour.inference.loaded_model import LoadedModel
from dujour.local.stack import run_local_stack
from dujour.operations import manual_actions
from dujour.ranking.history import UserHistory
from dujour.recommend import service
from dujour.recommend.candidates import Candidates, RequestContext
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import score_places
from dujour.recommend.retrieval import build_ranking_query, get_query_embeddings
from dujour.recommend.scoring import run_second_stage
from dujour.recommend.user_context import build_request_contexts
from dujour.registry.recipes import load_recipe, load_tuning_config
from dujour.registry.releases import ReleaseRegistry
from dujour_trainers.models.registry import MODELS, get_settings_class
from tests.integration.test_model_server import run_model_server
from tests.support.helpers import (
    GROUP_COUNT,
    RUN_DAY,
    USER_COUNT,
    SampleWorkspace,
    get_day,
    get_group_index,
    run_api_server,
    run_cli,
    run_cli_json,
    write_word_vectors,
)

pytestmark = pytest.mark.long

PLACES = SampleWorkspace.generate_places().assign(
    description=lambda places: np.where(np.arange(len(places)) % 3, "plain food", "맛있는 food"),
    provider=lambda places: np.where(np.arange(len(places)) % 5, "brief", "lengthy"),
    bid=1,
)
CLICK_SETTINGS = {"model": "clicks", "sources": ["als", "popular"], "words": "words.txt", "steps": 300}
REQUEST_TIME = f"{get_day(1)}T12:00:00+00:00"  # Scores that are compared need the same time.
SHOWN_PLACE_COUNT = len(PLACES) - 7
USER_IDS = [f"u{user % GROUP_COUNT}-{user}" for user in range(USER_COUNT)]


def compute_true_probabilities(users, places):
    """Return the click probabilities at position 1.

    Users prefer the places of their group and those with one keyword. Women click twice as often as men.
    """
    is_same_group = (
        np.arange(USER_COUNT)[users] % GROUP_COUNT == PLACES["place_id"].map(get_group_index).to_numpy()[places]
    )
    return np.where(is_same_group, 0.2, 0.04) * np.where(places % 3, 1, 2) * np.where(users // GROUP_COUNT % 2, 1, 0.5)


def generate_impressions(day):
    """Return the impressions and clicks of `day`. Only the first SHOWN_PLACE_COUNT places have impressions."""
    rng = np.random.default_rng(day.toordinal())
    users = np.arange(USER_COUNT).repeat(20)
    places = rng.integers(SHOWN_PLACE_COUNT, size=USER_COUNT * 20)
    position = np.arange(len(users)) % 5 + 1
    impression_rows = pd.DataFrame(
        {"user_id": np.array(USER_IDS)[users], "place_id": PLACES["place_id"].to_numpy()[places], "position": position}
    ).assign(
        timestamp=f"{day} 12:00", event="impression", request_id=[f"{day}-{index // 5}" for index in range(len(users))]
    )
    click_mask = rng.random(len(users)) < compute_true_probabilities(users, places) / position**0.5
    return pd.concat(
        [
            impression_rows,
            impression_rows.assign(event="click", dwell_seconds=np.where(places % 5, 10, 100))[click_mask],
        ]
    )


@pytest.fixture(scope="module")
def ranking_sample(tmp_path_factory):
    ranking_sample = SampleWorkspace(tmp_path_factory.mktemp("ranking") / "sample")
    ranking_sample.initialize_workspace()
    PLACES.to_csv(ranking_sample.root / "places.csv", index=False)
    genders = np.where(np.arange(USER_COUNT) // GROUP_COUNT % 2, "F", "M")
    pd.DataFrame({"user_id": USER_IDS, "gender": genders}).to_csv(ranking_sample.root / "users.csv", index=False)
    for day in map(get_day, range(-5, 1)):
        generate_impressions(day).to_csv(ranking_sample.root / "logs" / f"shown-{day}.csv", index=False)
    write_word_vectors(ranking_sample.root / "words.txt", ["plain", "맛있는", "food"])
    ranking_sample.write_recipe("clicks", **CLICK_SETTINGS)
    ranking_sample.write_recipe("timed", **CLICK_SETTINGS, weight_by_time=True, devices=2)
    ranking_sample.update_settings("training", recipes=["clicks", "timed"], similar="als")
    ranking_sample.update_settings("schedule", cron="", retries=0)
    with run_local_stack(ranking_sample.workspace, 0, 0) as stack:
        run_id = stack.airflow.trigger_run(RUN_DAY)
        assert stack.processes.wait_until(lambda: stack.airflow.get_final_state(run_id), "the DAG", 600) == "success"
    manual_actions.promote_recipe(ranking_sample.workspace, "clicks")
    return ranking_sample


def load_recommender(ranking_sample, recipe_name):
    workspace = ranking_sample.workspace
    registry = ReleaseRegistry(workspace)
    [release] = [manifest for manifest in registry.list_manifests() if manifest.recipe.name == recipe_name]
    assert release.training["examples"] == "impressions"
    assert release.training["impressions_with_features"] > 0
    assert release.training["user_auc"] > 0.65
    cutoff = FeatureCutoff(workspace.clock.get_day_end(RUN_DAY).timestamp(), "UTC")
    catalog = Catalog.from_table(read_offline_table(workspace, "places", RUN_DAY), cutoff=cutoff)
    return Recommender(catalog, LoadedModel(registry.fetch_verified(release.number)))


def predict_for_all_users(ranking_sample, recipe_name, places):
    """Return the scores, predicted probabilities and true probabilities of `places` for all users, at the next noon."""
    recommender = load_recommender(ranking_sample, recipe_name)
    catalog = recommender.catalog
    users = read_offline_table(ranking_sample.workspace, "users", RUN_DAY)
    request_by_user = {request.user_id: request for request in build_request_contexts(catalog, users)}
    noon = catalog.cutoff.as_of + 12 * 3600
    requests = [request_by_user[user_id]._replace(time=noon, hour=12) for user_id in USER_IDS]
    rows = np.array([catalog.rows[place_id] for place_id in PLACES["place_id"][places]])
    unscored = Candidates(rows, np.zeros(len(rows)), {}, from_model=True)
    candidates = [
        unscored._replace(ranking_query=build_ranking_query(recommender, request, query))
        for request, query in zip(requests, get_query_embeddings(recommender, recommender.model, requests), strict=True)
    ]
    outputs = (np.array(run_second_stage(recommender, requests, candidates, name)) for name in ("score", "chance"))
    return *outputs, compute_true_probabilities(np.arange(USER_COUNT)[:, None], places)


def test_click_probabilities_are_calibrated_for_top_position(ranking_sample):
    scores, probabilities, true_probabilities = predict_for_all_users(
        ranking_sample, "clicks", np.arange(SHOWN_PLACE_COUNT)
    )
    assert (scores == probabilities).all()
    assert np.corrcoef(probabilities.ravel(), true_probabilities.ravel())[0, 1] > 0.85
    for quartile in np.array_split(np.argsort(probabilities.ravel()), 4):
        assert probabilities.ravel()[quartile].mean() == pytest.approx(
            true_probabilities.ravel()[quartile].mean(), rel=0.25
        )


def test_unseen_hour_or_age_does_not_change_scores(ranking_sample):
    history = UserHistory(["p1-1"])
    requests = [
        RequestContext(history, hour=12),
        RequestContext(history, hour=3),
        RequestContext(history._replace(age=40)),
    ]
    baseline_scores, *other_scores = score_places(
        load_recommender(ranking_sample, "clicks"), requests, [np.arange(50)] * 3
    )
    np.testing.assert_allclose(other_scores, [baseline_scores] * 2, rtol=1e-4)


def test_place_without_impressions_is_scored_by_text(ranking_sample):
    places = np.arange(SHOWN_PLACE_COUNT, len(PLACES) - 1)
    _, probabilities, _ = predict_for_all_users(ranking_sample, "clicks", places)
    assert probabilities[:, places % 3 == 0].mean() > 1.4 * probabilities[:, places % 3 > 0].mean()


def test_time_weighted_score_is_expected_dwell_seconds(ranking_sample):
    places = np.arange(SHOWN_PLACE_COUNT)
    seconds, probabilities, true_probabilities = predict_for_all_users(ranking_sample, "timed", places)
    for place_mask, dwell_seconds in ((places % 5 == 0, 100), (places % 5 > 0, 10)):
        assert seconds[:, place_mask].mean() == pytest.approx(
            dwell_seconds * true_probabilities[:, place_mask].mean(), rel=0.35
        )
        assert probabilities[:, place_mask].mean() == pytest.approx(true_probabilities[:, place_mask].mean(), rel=0.25)


def test_auction_orders_by_probability_times_bid_and_charges_second_price(ranking_sample, tmp_path):
    ranking_sample = ranking_sample.copy(tmp_path)
    place_ids = ["p2-1", "p1-1", "p3-1", "p0-0", "unknown"]
    with run_api_server(ranking_sample.root) as client:
        ranking = client.rank(place_ids, "u1-1", time=REQUEST_TIME)
        equal_bid_auction = client.auction(place_ids, "u1-1", time=REQUEST_TIME)
        assert ranking.chances is None
        assert ranking.places[0].place_id == equal_bid_auction.places[0].place_id == "p1-1"
        assert (equal_bid_auction.chances, equal_bid_auction.places[0].chance) == (
            "calibrated",
            pytest.approx(ranking.places[0].score),
        )
        first, second, third, *rest = client.auction(place_ids, "u1-1", {"p2-1": 100, "p3-1": 0.01}, reserve=0.1).places
        assert [(place.place_id, place.bid) for place in (first, second, third)] == [
            ("p2-1", 100),
            ("p1-1", 1),
            ("p3-1", 0.01),
        ]
        assert [place.price for place in (first, second, third, *rest)] == pytest.approx(
            [second.chance / first.chance, 0.1, None, None, None]
        )
        anonymous_auction = client.auction(place_ids[:3])
        assert anonymous_auction.chances == "calibrated"
        assert all(0.005 < place.chance < 0.3 for place in anonymous_auction.places)
        for invalid_fields in (
            {"bids": {"p1-1": 1}},
            {"by": "bid", "bids": {"other": 1}},
            {"by": "bid", "bids": {"p1-1": -1}},
        ):
            assert (
                httpx.post(f"{client.url}/v1/rank", json={"place_ids": place_ids} | invalid_fields).status_code == 422
            )
    (ranking_sample.root / "places.csv").write_text("place_id,bid\np3-1,500\n")
    run_cli(ranking_sample.root, "ingest")
    manual_actions.promote_recipe(ranking_sample.workspace, "als")
    loader = ContextLoader(ranking_sample.workspace)
    loader.refresh_context()
    response = service.rank_candidates(
        loader.context, RankRequest(place_ids=place_ids[:3], user_id="u1-1", by="bid")
    ).response
    assert (response.chances, response.places[0].place_id, response.places[0].price) == (
        "equal",
        "p3-1",
        pytest.approx(1),
    )


def test_model_server_matches_in_process_scores_for_both_stages(ranking_sample, tmp_path):
    ranking_sample = ranking_sample.copy(tmp_path)
    request = RankRequest(place_ids=list(PLACES["place_id"]), user_id="u1-1", history=["p2-2"], time=REQUEST_TIME)
    loader = ContextLoader(ranking_sample.workspace)
    loader.refresh_context()
    with run_model_server(ranking_sample) as harness:
        local_response, remote_response = (
            service.rank_candidates(context_loader.context, request).response
            for context_loader in (loader, harness.loader)
        )
        assert harness.get_recommendations().source == remote_response.source == "model"
    assert {place.place_id: place.score for place in remote_response.places} == pytest.approx(
        {place.place_id: place.score for place in local_response.places}, abs=1e-5
    )


def test_ablation_ranks_inputs_by_importance(ranking_sample, tmp_path):
    sample = ranking_sample.copy(tmp_path)
    # These features identify a user's group too, so they would stand in for the categories.
    redundant_features = {"covisitation_features": False, "retrievers_features": False}
    sample.write_recipe(
        "clicks", **CLICK_SETTINGS, **redundant_features, tune={"inputs": ["hour", "categories"], "width": [8]}
    )
    result = run_cli_json(sample.root, "ablate", "clicks")
    [(first_input, first_importance), (second_input, second_importance)] = [
        (entry["input"], entry["worth"]) for entry in result["inputs"]
    ]
    assert (result["measure"], first_input, second_input) == ("user_auc", "categories", "hour")
    assert first_importance > 0.025 > abs(second_importance)


def test_tune_writes_recipe_that_becomes_challenger(trained_sample, tmp_path):
    sample_workspace = trained_sample.copy(tmp_path)
    sample_workspace.write_recipe(
        "poor", model="als", regularisation=1e9, width=2, tune={"width": [8], "regularisation": {"low": 5, "high": 50}}
    )
    sample_workspace.write_recipe("poor_tuned", model="popular")
    result = run_cli_json(sample_workspace.root, "tune", "poor", "--budget", 20)
    assert result["recipe"] == "poor_tuned2"
    assert result["after"] > 1.5 * result["before"]
    recipe_directory = sample_workspace.root / "recipes"
    assert (
        load_recipe("poor_tuned2", recipe_directory).settings
        == load_recipe("poor", recipe_directory).settings | result["changes"]
    )
    sample_workspace.update_settings("training", recipes=["poor_tuned2"], similar="popular")
    manual_actions.promote_recipe(sample_workspace.workspace, "popular")
    status = run_cli_json(sample_workspace.root, "run")
    assert [challenger["recipe"] for challenger in status["challengers"]] == ["poor_tuned2"]
    assert "nothing to tune" in run_cli(sample_workspace.root, "tune", "random", exit_code=2).stderr


@pytest.mark.parametrize("model", MODELS)
def test_packaged_recipe_and_search_space_are_valid_settings(model, tmp_path):
    settings = load_recipe(model).settings
    tuning_config = load_tuning_config(model, tmp_path)
    choices = {
        key: domain if isinstance(domain, list) else [domain.low, domain.high]
        for key, domain in tuning_config.space.items()
    }
    for key, values in [*choices.items(), *((input_name, [False]) for input_name in tuning_config.inputs)]:
        for value in values:
            assert getattr(get_settings_class(model)(**settings | {key: value}), key) == value


def test_recipe_key_depends_on_sources_and_invalid_sources_are_rejected(tmp_path):
    original_key = load_recipe("clicks", tmp_path).key
    (tmp_path / "bert.toml").write_text("[tune]\nwidth = [8]")
    assert load_recipe("clicks", tmp_path).key == original_key
    (tmp_path / "bert.toml").write_text("width = 8")
    assert load_recipe("clicks", tmp_path).key != original_key
    message_by_sources = {
        "['clicks']": "cannot be a source",
        "[]": "sources",
        "['../x']": "sources",
        "['nothing']": "no model named",
    }
    for sources, message in message_by_sources.items():
        (tmp_path / "clicks.toml").write_text(f"sources = {sources}")
        with pytest.raises(UsageError, match=message):
            load_recipe("clicks", tmp_path)
