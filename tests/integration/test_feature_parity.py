"""Tests that the ranker's features have the same values in training, in the API and through a model server."""

import shutil
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from dujour.core.answers import Event, RankRequest
from dujour.data.journal.interactions import Interaction
from dujour.features.offline_store import get_offline_path
from dujour.operations import manual_actions
from dujour.ranking.attributes.features import AttributeArtifacts
from dujour.ranking.features import compute_features
from dujour.recommend import service
from dujour.registry.releases import ReleaseRegistry
from dujour.snapshot.layout import INFO_FILE, PLACES_FILE, USERS_FILE, SnapshotInfo
from dujour.storage.atomic_files import write_record
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.ranker.attributes import SnapshotAttributes
from dujour_trainers.models.ranker.replay import ExportedRetriever, WindowReplay
from tests.integration.test_model_server import run_model_server
from tests.support.attribute_sample import generate_places
from tests.support.helpers import RUN_DAY, run_api_server

pytestmark = pytest.mark.slow


def replay_training_request(workspace, directory, model, interactions, options, monkeypatch):
    """Return the trainer's query for the request `options`, in a window whose cutoff is the end of RUN_DAY."""
    directory.mkdir()
    for view_name, filename in (("places", PLACES_FILE), ("users", USERS_FILE)):
        shutil.copy(get_offline_path(workspace, view_name, RUN_DAY), directory / filename)
    settings = workspace.settings
    info = SnapshotInfo(
        as_of=workspace.clock.get_day_end(RUN_DAY).timestamp(),
        timezone=settings.logs.timezone,
        rating_scale=settings.logs.rating_scale,
        max_likes=settings.features.max_likes,
    )
    write_record(directory / INFO_FILE, info)
    registry = ReleaseRegistry(workspace)
    paths = {manifest.recipe.name: registry.get_path(manifest.number) for manifest in registry.list_manifests()}
    retrievers = {name: ExportedRetriever(paths[name]) for name in model.info.source_names}
    catalog = TrainingCatalog.from_snapshot(directory)
    # Like the retrievers, the encodings and the segment counts are the release's.
    artifacts = AttributeArtifacts.from_directory(model.directory)
    monkeypatch.setattr(SnapshotAttributes, "build_artifacts", lambda self, directory: artifacts)
    replay = WindowReplay(
        directory, catalog, retrievers, artifacts and SnapshotAttributes(artifacts.encodings, catalog)
    )
    [user_features] = replay.read_user_features([options["user_id"]]).values()
    history = replay.build_history(user_features, interactions)
    [request] = replay.replay_requests([history], [options["time"].timestamp()], 10, [options["context"]])
    return request.query


def assert_feature_parity(sample, place_ids, posted_place_ids, options, tmp_path, monkeypatch):
    """Post three visits, rank `place_ids` an hour after the last, and return the features by name and place id."""
    workspace = sample.workspace
    manual_actions.promote_recipe(workspace, "ranker")
    day_end = workspace.clock.get_day_end(RUN_DAY)
    visit_times = [day_end + timedelta(hours=hours) for hours in (1, 9, 12)]
    visits = list(zip(posted_place_ids, visit_times, strict=True))
    options = options | {"time": day_end + timedelta(hours=13)}

    with run_api_server(sample.root) as client:
        client.send(
            Event(user_id=options["user_id"], place_id=place_id, timestamp=time.isoformat())
            for place_id, time in visits
        )
        api_places = client.rank(place_ids, explain=True, **options).places

    monkeypatch.setattr("dujour.inference.backends.MAX_REMOTE_BATCH_SIZE", 1)  # The two rows then go in two calls.
    with run_model_server(sample) as harness:
        context = harness.loader.context
        model = context.roles["champion"].recommender.model
        remote_backend = model.backend
        sent_tensors = {}
        monkeypatch.setattr(
            model,
            "backend",
            lambda tensors, signature: sent_tensors.update(tensors) or remote_backend(tensors, signature),
        )
        remote_response = service.rank_candidates(context, RankRequest(place_ids=place_ids, **options)).response

    feature_names = model.info.features
    interactions = [Interaction(place_id, timestamp=time.timestamp()) for place_id, time in visits]
    query = replay_training_request(workspace, tmp_path / "window", model, interactions, options, monkeypatch)
    sent_rows = sent_tensors["candidates"].ravel()[: len(place_ids)] - 1
    sent_ids = model.place_ids.take(sent_rows).to_pylist()
    training_features = compute_features(
        query, query.index.places.find_rows(sent_ids), feature_names, model.info.source_names
    )
    assert (
        training_features[sent_ids.index(posted_place_ids[-1]), feature_names.index("revisit:hours_since_visit")] == 1
    )

    sent_features = sent_tensors["features"].reshape(-1, len(feature_names))[: len(place_ids)]
    np.testing.assert_allclose(sent_features, training_features, rtol=1e-3, atol=1e-4)
    api_values = [(place.place_id, feature) for place in api_places for feature in place.features]
    assert len(api_values) > len(place_ids)
    for place_id, feature in api_values:
        expected_value = training_features[sent_ids.index(place_id), feature_names.index(feature.name)]
        assert feature.value == pytest.approx(expected_value, rel=1e-3, abs=1e-4)
    assert remote_response.source == "model"
    assert {place.place_id: place.score for place in remote_response.places} == pytest.approx(
        {place.place_id: place.score for place in api_places}, abs=1e-3
    )
    return pd.DataFrame(training_features, sent_ids, feature_names)


def test_features_are_equal_in_training_api_and_model_server(located_sample, tmp_path, monkeypatch):
    sample = located_sample.copy(tmp_path)
    place_ids = [place_id for place_id in sample.generate_places()["place_id"] if place_id != "p0-0"]
    options = {"user_id": "u1-1", "context": {}}

    assert_feature_parity(sample, place_ids, ["p1-3", "p2-4", "p1-3"], options, tmp_path, monkeypatch)


def test_attribute_features_are_equal_in_training_api_and_model_server(attribute_sample, tmp_path, monkeypatch):
    sample = attribute_sample.copy(tmp_path)
    places = generate_places()
    options = {"user_id": "u1", "context": {"weather": "rain", "party_size": 3}}

    features = assert_feature_parity(sample, list(places.index), ["p3", "p4", "p3"], options, tmp_path, monkeypatch)

    assert features["places:price_level"].to_dict() == places["price_level"].to_dict()
    request_features = ["users:plan=family", "users:joined_at", "context:weather=rain", "context:party_size"]
    assert list(features.loc["p0", request_features]) == pytest.approx([1, 400 + 13 / 24, 1, 3], abs=0.01)
    assert features[["place_orders:total", "user_orders:party", "pair_orders:total"]].notna().any().all()
    assert features.filter(like="_log_lift").notna().all(axis=None)
