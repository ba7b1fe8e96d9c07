"""A mock of AWS on loopback: moto's server, with SageMaker's training API handled by `SageMakerMock`."""

import io
import logging
import os
import shutil
import threading
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import boto3
import pytest
from cfnlint.decode import cfn_yaml
from moto.moto_api._internal.models import moto_api_backend
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from benchmarks.servers import run_redis_server
from dujour.core.redis_connection import connect_redis
from dujour.storage import aws
from tests.support.sagemaker_runner import SageMakerMock

BUCKET = "test-bucket"
ACCOUNT_ID = "123456789012"
REGION = "us-east-1"
IMAGE_URI = f"{ACCOUNT_ID}.dkr.ecr.{REGION}.amazonaws.com/dujour:1"
TRAINING_ROLE_ARN = f"arn:aws:iam::{ACCOUNT_ID}:role/training"
TEMPLATE_PATH = Path(__file__).parents[2] / "infra" / "aws.yaml"


def _ensure_list(value):
    return value if isinstance(value, list) else [value]


def _load_role_permissions():
    """Return the (action, key pattern) pairs that each role's policy allows in the CloudFormation template."""
    resources = cfn_yaml.load(TEMPLATE_PATH)["Resources"]
    roles = {name: resource for name, resource in resources.items() if resource["Type"] == "AWS::IAM::Role"}
    return {
        name: [
            (action, resource["Fn::Sub"].partition("${Bucket.Arn}/")[2] if "Fn::Sub" in resource else "")
            for statement in role["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
            for action in _ensure_list(statement["Action"])
            for resource in _ensure_list(statement["Resource"])
        ]
        for name, role in roles.items()
    }


class AwsMock:
    """Serves the AWS APIs, and enforces a role's policy on each caller whose access key is that role's name.

    If `fault_injector` is set, it is called with each permitted request and a function that produces the normal
    response, and its result is sent instead.
    """

    def __init__(self, redis_address):
        self.redis_address = redis_address
        self.denied_requests = []
        self.fault_injector = None
        self._moto_app = DomainDispatcherApplication(create_backend_app)
        self._permissions_by_role = _load_role_permissions()
        self._moto_lock = threading.Lock()  # moto's conditional writes are not atomic
        self.server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}"

    def create_client(self, service, role="test"):
        return boto3.Session(role, "none", region_name=REGION).client(service, endpoint_url=self.url)

    def _is_denied(self, request):
        role, _, _, service, *_ = request.headers["Authorization"].partition("Credential=")[2].split("/")
        key = ""
        operation = request.headers.get("X-Amz-Target", ".").rpartition(".")[2]
        if service == "s3":
            key = request.path.partition(f"/{BUCKET}/")[2]
            verb = {"GET": "Get", "HEAD": "Get", "DELETE": "Delete"}.get(request.method, "Put")
            operation = f"{verb}Object" if key else "ListBucket"
        action = f"{service}:{operation or request.values['Action']}"
        permissions = self._permissions_by_role.get(role)
        is_denied = permissions and not any(
            action == allowed_action and fnmatchcase(key, pattern) for allowed_action, pattern in permissions
        )
        if is_denied:
            self.denied_requests.append((role, action, key))
        return is_denied

    def _handle_request(self, environ, start_response):
        request = Request(environ)
        if "iam/aws4" in request.headers["Authorization"]:
            environ["wsgi.input"] = io.BytesIO(request.get_data())

        def forward_request():
            if request.headers.get("X-Amz-Target", "").startswith("SageMaker."):
                return self.sagemaker.handle_request(request)
            with self._moto_lock:
                return Response.from_app(self._moto_app, environ, buffered=True)

        if self._is_denied(request):
            return build_s3_error("AccessDenied", 403)(environ, start_response)
        response = self.fault_injector(request, forward_request) if self.fault_injector else forward_request()
        return response(environ, start_response)

    def list_object_keys(self, prefix=""):
        pages = self.create_client("s3").get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def clear_data(self):
        s3 = self.create_client("s3")
        self.fault_injector = None
        for key in self.list_object_keys():
            s3.delete_object(Bucket=BUCKET, Key=key)
        connect_redis(self.redis_address, 5).flushall()

    def configure_workspace(self, sample_workspace):
        """Point the storage and online feature store of `sample_workspace` at this mock."""
        sample_workspace.update_settings("storage", url=f"s3://{BUCKET}/workspace", lease_seconds=4)
        sample_workspace.update_settings("features", redis=self.redis_address)


def build_s3_error(code, status):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


@contextmanager
def run_aws_mock(instances_directory):
    """Yield a running AwsMock, which this process and its children access as PipelineRole."""
    if not shutil.which("redis-server"):
        pytest.skip("Redis is not installed.")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with run_redis_server() as (redis_address, _):
        aws_mock = AwsMock(redis_address)
        environment = {
            "AWS_ENDPOINT_URL": aws_mock.url,
            "AWS_ACCESS_KEY_ID": "PipelineRole",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_DEFAULT_REGION": REGION,
        }
        with mock.patch.dict(os.environ, environment):
            aws._create_client.cache_clear()
            threading.Thread(target=aws_mock.server.serve_forever, daemon=True).start()
            moto_api_backend.reset()
            aws_mock.create_client("s3").create_bucket(Bucket=BUCKET)
            aws_mock.sagemaker = SageMakerMock(aws_mock, instances_directory)
            try:
                yield aws_mock
            finally:
                aws_mock.sagemaker.close()
                aws_mock.server.shutdown()
                aws._create_client.cache_clear()
    assert aws_mock.denied_requests == []
