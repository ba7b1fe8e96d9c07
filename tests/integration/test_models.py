"""A contract suite that every model must pass, on the releases of a real run."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dujour.core.answers import RecommendationQuery
from dujour.core.errors import DujourError
from dujour.features.offline_store import read_offline_table
from dujour.inference.export_validation import validate_export
from dujour.inference.loaded_model import LoadedModel
from dujour.ranking.history import UserHistory
from dujour.recommend.candidates import RequestContext
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.filtering import build_scope
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import build_similar_list, iter_lists, score_places
from dujour.recommend.reranking import ListRules
from dujour.recommend.retrieval import retrieve_candidates
from dujour.recommend.user_context import build_request_contexts
from dujour.registry.releases import ReleaseRegistry
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.export import export_model
from dujour_trainers.models.base import ServableModel
from tests.support.helpers import PLACES_PER_GROUP, RUN_DAY, get_group_index, run_cli, write_word_vectors

pytestmark = pytest.mark.slow

PERSONALIZED_RETRIEVERS = ["bert", "sasrec", "youtube", "naver", "als", "blend", "gru", "neumf", "latent"]
RANKERS = ["ranker", "clicks"]
PERSONALIZED_MODELS = [*PERSONALIZED_RETRIEVERS, *RANKERS]
BASELINES = ["popular", "topics", "random"]
for_every_model = pytest.mark.parametrize("name", [*BASELINES, *PERSONALIZED_MODELS])
for_personalized_models = pytest.mark.parametrize("name", PERSONALIZED_MODELS)


NAVER_RECIPE = """
model = "bert"
layers = 3
positions = false
layer_keep = 0.5
pre_norm = false
mean_taste = true
spectral_scale = 0
steps = 150
"""


@pytest.fixture(scope="module")
def all_models_sample(trained_sample, tmp_path_factory):
    """Return a workspace with the first run's releases, and a second run's of the other models and a `bert` variant."""
    sample = trained_sample.copy(tmp_path_factory.mktemp("models"))
    (sample.root / "recipes").mkdir()
    (sample.root / "recipes" / "naver.toml").write_text(NAVER_RECIPE)
    sample.write_recipe("blend", als_weights=[2, 4], transition_width=64, transition_weights=[9], networks=2, steps=60)
    write_word_vectors(sample.root / "words.txt", ["place", "p0", "p1", "p2"])
    sample.write_recipe("gru", steps=60)
    sample.write_recipe("neumf", steps=100)
    sample.write_recipe("latent", steps=60, words="words.txt")
    sample.write_recipe("clicks", steps=100, words="words.txt", sources=["als", "unreleased"], candidates=10)
    sample.write_recipe("unreleased", model="popular")
    sample.update_settings(
        "training", recipes=[*PERSONALIZED_RETRIEVERS[3:], "clicks", "sasrec", "topics", "random"], similar="sasrec"
    )
    run_cli(sample.root, "promote", "popular")
    sample.run_output = run_cli(sample.root, "run").stderr
    return sample


@pytest.fixture(scope="module")
def catalog(all_models_sample):
    workspace = all_models_sample.workspace
    cutoff = FeatureCutoff(workspace.clock.get_day_end(RUN_DAY).timestamp(), workspace.clock.zone.key)
    return Catalog.from_table(read_offline_table(workspace, "places", RUN_DAY), cutoff=cutoff)


@pytest.fixture(scope="module")
def recommenders(all_models_sample, catalog):
    releases = ReleaseRegistry(all_models_sample.workspace)
    return {
        manifest.recipe.name: Recommender(catalog, LoadedModel(releases.fetch_verified(manifest.number)))
        for manifest in releases.list_manifests()
    }


@pytest.fixture(scope="module")
def users(all_models_sample, catalog):
    """Return the request context of each user with at least three likes."""
    requests = build_request_contexts(catalog, read_offline_table(all_models_sample.workspace, "users", RUN_DAY))
    return [request for request in requests if len(request.history.liked) >= 3]


def recommend_place_ids(recommender, requests, k):
    return [[recommender.catalog.ids[row] for row in places.rows] for places in iter_lists(recommender, requests, k)]


@for_personalized_models
def test_model_recommends_planted_group(recommenders, users, name):
    pairs = zip(users, recommend_place_ids(recommenders[name], users, 5), strict=True)
    assert (
        np.mean(
            [
                get_group_index(place) == get_group_index(user.history.liked[0])
                for user, recommended_ids in pairs
                for place in recommended_ids
            ]
        )
        > 0.95
    )


@for_personalized_models
def test_model_recommends_cold_place_by_category(recommenders, users, name):
    pairs = zip(users, recommend_place_ids(recommenders[name], users, PLACES_PER_GROUP), strict=True)
    is_recommended = [
        ("p0-new" in recommended_ids) for user, recommended_ids in pairs if get_group_index(user.history.liked[0]) == 0
    ]
    assert np.mean(is_recommended) > 0.95
    recommender = recommenders[name]
    request = RequestContext(scope=build_scope(recommender.catalog, RecommendationQuery(deny=["p0-new"])))
    similar_rows = build_similar_list(recommender, request, "p0-new", ListRules(10)).rows
    assert {get_group_index(recommender.catalog.ids[row]) for row in similar_rows} == {0}


@for_every_model
def test_full_list_excludes_only_seen_closed_and_private_places(recommenders, users, name):
    recommender = recommenders[name]
    for user, recommended_ids in zip(users[:30], recommend_place_ids(recommender, users[:30], 1000), strict=True):
        assert sorted(recommended_ids) == sorted(set(recommender.catalog.ids) - {"p0-0", "p0-home", *user.history.seen})


@for_every_model
def test_encode_is_independent_of_batch_and_unknown_places(recommenders, users, name):
    model = recommenders[name].model
    inputs = [user.model_inputs for user in users[:20]]
    inputs.append(inputs[0]._replace(liked=inputs[0].liked * 100, liked_at=sorted(inputs[0].liked_at * 100)))
    batched = model.encode(inputs)
    for row, user in enumerate(inputs):
        single = model.encode([user._replace(liked=["no such place", *user.liked], liked_at=[0, *user.liked_at])])
        np.testing.assert_allclose(single.queries[0], batched.queries[row], atol=1e-4)
        np.testing.assert_allclose(single.user_embeddings[0], batched.user_embeddings[row], atol=1e-4)


@for_every_model
def test_cached_query_matches_computed_query(recommenders, users, name, monkeypatch):
    model = recommenders[name].model
    inputs = [user.model_inputs._replace(time=time) for time in (None, 4e9) for user in users]
    computed = model.get_queries(inputs, bypass_cache=True)
    monkeypatch.setattr(model, "backend", None)
    np.testing.assert_allclose(model.get_queries(inputs), computed, atol=1e-4)


@pytest.mark.parametrize("name", RANKERS)
def test_ranker_serves_empty_history(recommenders, name):
    [ranked_list] = iter_lists(recommenders[name], [RequestContext(UserHistory(home_region="south"))], 10)
    assert ranked_list.from_model
    assert len(ranked_list.rows) == 10
    assert ranked_list.scores.tolist() == sorted(ranked_list.scores, reverse=True)


@pytest.mark.parametrize("name", [*BASELINES, *PERSONALIZED_RETRIEVERS])
def test_empty_history_falls_back_to_regional_popularity(recommenders, name):
    [ranked_list] = iter_lists(recommenders[name], [RequestContext(UserHistory(home_region="south"))], 10)
    assert not ranked_list.from_model
    assert ranked_list.scores.tolist() == sorted(ranked_list.scores, reverse=True)
    assert {summary["region"] for summary in recommenders[name].catalog.get_place_summaries(ranked_list.rows)} == {
        "south"
    }


@for_personalized_models
def test_training_records_offline_evaluation_and_tensorboard_logs(all_models_sample, name):
    [manifest] = [
        manifest
        for manifest in ReleaseRegistry(all_models_sample.workspace).list_manifests()
        if manifest.recipe.name == name
    ]
    assert manifest.training["steps"] > 0
    assert manifest.offline.cut < RUN_DAY
    directory = all_models_sample.workspace.paths.data / "tensorboard" / manifest.run / manifest.recipe.key
    assert "seconds" in EventAccumulator(str(directory)).Reload().Tags()["tensors"]


def test_click_model_trains_on_visits_without_impressions(all_models_sample, recommenders):
    assert "clicks: 0 impressions with 0 clicks are too few. The labels are visits" in all_models_sample.run_output
    assert recommenders["clicks"].model.info.meaning == "relative"
    assert "unreleased" not in recommenders


@pytest.mark.parametrize("name", ["neumf", *RANKERS])
def test_second_stage_sorts_candidates_and_is_independent_of_batch(recommenders, users, name):
    recommender = recommenders[name]
    for user, ranked_list in zip(users[:20], iter_lists(recommender, users[:20], 7), strict=True):
        [single_scores] = score_places(recommender, [user], [ranked_list.rows])
        np.testing.assert_allclose(single_scores, ranked_list.scores, atol=1e-4)
        assert ranked_list.scores.tolist() == sorted(ranked_list.scores, reverse=True)


@pytest.mark.parametrize(("name", "source_names"), [("ranker", ["bert", "youtube"]), ("clicks", ["als", "unreleased"])])
def test_ranker_candidates_are_union_of_sources(recommenders, users, name, source_names):
    recommender = recommenders[name]
    info = recommender.model.info
    for user, candidates in zip(users[:20], retrieve_candidates(recommender, users[:20], 5), strict=True):
        assert set(candidates.sources) == {*source_names, *info.heuristic_sources}
        assert set(candidates.rows) == {row for source in candidates.sources.values() for row in source.rows}
        for source_name in source_names:
            source_rows = set(candidates.sources[source_name].rows)
            assert len(source_rows) == info.candidates
            if source_name != "unreleased":  # That one has no release of its own to compare with.
                [source_list] = iter_lists(recommenders[source_name], [user], info.candidates)
                assert source_rows == set(source_list.rows)


EXPORT_FAULTS = {
    "calls Python": lambda values: tf.reshape(tf.py_function(lambda same: same, [values], tf.float32), [-1, 3]),
    "needs XLA": tf.function(lambda values: values * 2, jit_compile=True),
    "not finite": lambda values: values / 0 * 0,
    "depend on the batch": lambda values: values + tf.cast(tf.shape(values)[0], tf.float32),
    "does not match": lambda values: values[:, :2],
    "fails in a graph session": lambda values: tf.gather(values, tf.range(tf.shape(values)[0]) * 2),
}


@pytest.mark.parametrize("fault", EXPORT_FAULTS)
def test_validate_export_rejects_unservable_model(trained_sample, tmp_path, fault):
    class FaultyEncoder(keras.layers.Layer):
        def call(self, history, region):
            query = EXPORT_FAULTS[fault](tf.ones([tf.shape(history)[0], 3]))
            return {"query": query, "taste": query}

    shutil.copy(
        trained_sample.workspace.paths.feature_repo / "offline" / "places" / f"{RUN_DAY}.parquet",
        tmp_path / "places.parquet",
    )
    catalog = TrainingCatalog.from_snapshot(tmp_path)
    export_model(ServableModel(FaultyEncoder(), np.ones((catalog.size - 1, 3)), 5), catalog, tmp_path / "model")
    with pytest.raises(DujourError, match=fault):
        validate_export(LoadedModel(tmp_path / "model"))
