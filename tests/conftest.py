"""Isolates the test environment from the host's configuration, and defines the shared fixtures."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from dujour.core.process import prepare_environment
from dujour.pipeline.launchers.fork_server import share_fork_server
from tests.support.attribute_sample import build_attribute_sample
from tests.support.helpers import build_trained_sample
from tests.support.located_sample import build_located_sample
from tests.support.shared_samples import copy_shared_sample

for name in [name for name in os.environ if name.startswith(("AWS_", "DUJOUR_"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
prepare_environment()
# A shell's background job ignores SIGINT, and child processes would inherit that disposition.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_make_parametrize_id(val, argname):
    """Use `argname` as the id of a bytes value.

    Test ids must be equal on all workers, and the bytes of a compressed file contain a timestamp.
    """
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def trained_sample(tmp_path_factory):
    """Return a read-only workspace after one real run of every recipe. `sample_workspace` is a writable copy."""
    return copy_shared_sample(build_trained_sample, tmp_path_factory)


@pytest.fixture(scope="session")
def located_sample(tmp_path_factory):
    """Return a read-only workspace whose places have positions, after one run of `ranker` and its retrievers."""
    return copy_shared_sample(build_located_sample, tmp_path_factory)


@pytest.fixture(scope="session")
def attribute_sample(tmp_path_factory):
    """Return a read-only workspace with attributes and SQL features, after one run of `ranker` and `clicks`."""
    return copy_shared_sample(build_attribute_sample, tmp_path_factory)


@pytest.fixture
def sample_workspace(trained_sample, tmp_path):
    return trained_sample.copy(tmp_path)


@pytest.fixture(scope="module")
def shared_job_server():
    """Make the training jobs that a module starts in this process share one import of TensorFlow."""
    with share_fork_server():
        yield


@pytest.fixture(scope="module")
def aws_mock_server(tmp_path_factory):
    from tests.support.cloud import run_aws_mock

    with run_aws_mock(tmp_path_factory.mktemp("instances")) as aws_mock:
        yield aws_mock


@pytest.fixture
def aws_mock(aws_mock_server):
    """Yield the AWS mock with an empty bucket, an empty Redis database and no training job."""
    yield aws_mock_server
    aws_mock_server.sagemaker.close()
    aws_mock_server.clear_data()
