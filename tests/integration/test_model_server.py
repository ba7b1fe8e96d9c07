"""Tests over real gRPC, against a test double. Set MODEL_SERVER to a `tensorflow_model_server` path to use that."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.errors import DujourError
from dujour.deployment.state_store import read_state
from dujour.inference.backends import MAX_REMOTE_BATCH_SIZE, RemoteBackend, get_model_server_client
from dujour.inference.export_validation import build_sample_requests
from dujour.inference.tf_serving_client import build_predict_request
from dujour.local.process_supervisor import find_free_port
from dujour.operations import manual_actions
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour_serving.watchdog import Watchdog
from tests.support.helpers import republish_release, wait_until

pytestmark = pytest.mark.slow


class ModelServerHarness:
    def __init__(self, sample, process):
        self.workspace = sample.workspace
        self.process = process
        self.loader = ContextLoader(sample.workspace)
        self.loader.refresh_context()
        self.sample_inputs = build_sample_requests(self.loader.context.roles["champion"].recommender.model)["encode"]

    def get_recommendations(self, history_index=1, loader=None):
        """Request a list for a history whose query no release has cached."""
        subject = RequestSubject(history=[f"p{group}-{history_index}" for group in range(history_index % 3 + 3)])
        return service.recommend_places((loader or self.loader).context, subject, RecommendationQuery()).response

    def get_labeled_version(self, label):
        request = build_predict_request(self.sample_inputs)
        request.model_spec.version_label = label
        with grpc.insecure_channel(
            self.workspace.settings.serving.model_server, [("grpc.enable_http_proxy", 0)]
        ) as channel:
            try:
                return PredictionServiceStub(channel).Predict(request, timeout=30).model_spec.version.value
            except grpc.RpcError:
                return None


@contextmanager
def run_model_server(sample):
    port = find_free_port(0, 0, "")
    sample.update_settings("serving", model_server=f"127.0.0.1:{port}", deadline_ms=1000)
    server_executable = os.environ.get("MODEL_SERVER")
    data_directory = sample.workspace.paths.data
    command = [
        *(
            [server_executable]
            if server_executable
            else [sys.executable, Path(__file__).parents[1] / "support" / "model_server_double.py"]
        ),
        f"--port={port}",
        f"--model_config_file={data_directory / 'models.config'}",
        "--model_config_file_poll_wait_seconds=1",
        "--allow_version_labels_for_unavailable_models",
        "--max_num_load_retries=0",
        "--enable_batching",
        f"--batching_parameters_file={data_directory / 'batching.config'}",
    ]
    with subprocess.Popen(command) as process:
        try:
            champion = read_state(sample.workspace).champion.release
            wait_until(lambda: get_model_server_client(f"127.0.0.1:{port}").get_readiness(champion) == "available")
            yield ModelServerHarness(sample, process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def harness(trained_sample, tmp_path_factory):
    sample = trained_sample.copy(tmp_path_factory.mktemp("model-server"))
    manual_actions.promote_recipe(sample.workspace, "popular")
    manual_actions.promote_recipe(sample.workspace, "bert")
    with run_model_server(sample) as harness:
        yield harness


def test_model_server_matches_in_process_scores(harness):
    settings = harness.workspace.settings
    local_loader = ContextLoader(
        type(harness.workspace)(
            harness.workspace.root, settings.replace(serving=settings.serving.replace(model_server=""))
        )
    )
    local_loader.refresh_context()
    with ThreadPoolExecutor(4) as pool:
        remote_responses = list(pool.map(harness.get_recommendations, range(1, 13)))
    for history_index, response in enumerate(remote_responses, 1):
        assert response.source == "model"
        expected = [place.score for place in harness.get_recommendations(history_index, local_loader).places]
        assert [place.score for place in response.places] == pytest.approx(expected, abs=1e-3)


def test_request_over_the_batch_limit_is_split(harness):
    address = harness.workspace.settings.serving.model_server
    release = read_state(harness.workspace).champion.release
    row_count = MAX_REMOTE_BATCH_SIZE + 1
    inputs = {name: np.repeat(values, row_count, axis=0) for name, values in harness.sample_inputs.items()}

    with pytest.raises(DujourError, match="INVALID_ARGUMENT"):
        get_model_server_client(address).predict(release, inputs, 30)
    assert len(RemoteBackend(address, release, 30)(inputs)["query"]) == row_count


def test_new_release_is_loaded_and_verified_before_label_and_traffic(harness):
    old_release = read_state(harness.workspace).champion.release
    new_release = republish_release(harness.workspace, "bert").number
    with ThreadPoolExecutor(1) as pool:
        promotion = pool.submit(manual_actions.promote_recipe, harness.workspace, "bert")
        releases = []
        while not (promotion.done() and releases[-1:] == [new_release]):
            harness.loader.refresh_context()
            response = harness.get_recommendations()
            assert response.source == "model"
            releases.append(response.release)
        promotion.result()
    assert releases == sorted(releases)
    assert set(releases) == {old_release, new_release}
    wait_until(lambda: harness.get_labeled_version("champion") == new_release, 20)
    manual_actions.roll_back(harness.workspace)
    harness.loader.refresh_context()
    assert (harness.get_recommendations().release, harness.get_recommendations().source) == (old_release, "model")
    wait_until(lambda: harness.get_labeled_version("champion") == old_release, 20)


def test_unloadable_release_gets_no_label_and_is_rolled_back(harness):
    old_release = read_state(harness.workspace).champion.release
    republish_release(
        harness.workspace,
        "bert",
        lambda staging_path: (staging_path / "variables" / "variables.index").write_text("") and None,
    )
    manual_actions.promote_recipe(harness.workspace, "bert")
    assert harness.get_labeled_version("champion") == old_release
    harness.loader.refresh_context()
    Watchdog(harness.workspace).remove_failing_releases(harness.loader.context)
    harness.loader.refresh_context()
    assert (harness.get_recommendations().release, harness.get_recommendations().source) == (old_release, "model")


def test_fallback_serves_during_server_outage_without_rollback(harness):
    expected_state = read_state(harness.workspace)

    def get_response_sources():
        with ThreadPoolExecutor(6) as pool:
            return {
                (response.source, len(response.places))
                for response in pool.map(harness.get_recommendations, range(1, 13))
            }

    harness.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, harness.process.pid, os.WSTOPPED)  # Its threads may still answer until they have all stopped.
    assert get_response_sources() == {("fallback", 10)}
    harness.process.send_signal(signal.SIGCONT)
    Watchdog(harness.workspace).remove_failing_releases(harness.loader.context)
    wait_until(lambda: get_response_sources() == {("model", 10)}, 20)
    harness.process.kill()
    harness.process.wait()
    assert get_response_sources() == {("fallback", 10)}
    Watchdog(harness.workspace).remove_failing_releases(harness.loader.context)
    assert read_state(harness.workspace) == expected_state
    result = service.recommend_places(harness.loader.context, RequestSubject(user_id="u1-1"), RecommendationQuery())
    assert result.response.source == "model"
