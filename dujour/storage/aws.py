"""Creates boto3 clients and translates their errors. Credentials, region and endpoints come from boto3's settings."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from dujour.core.errors import UnavailableError

AWS_ERRORS = (BotoCoreError, Boto3Error, ClientError)
_CONFIG = Config(retries={"mode": "standard"}, connect_timeout=5, read_timeout=30, max_pool_connections=50)
_client_creation_lock = threading.Lock()


@cache
def _create_client(service: str, process_id: int) -> Any:
    """Create a client for `service`. `process_id` is only a part of the cache key."""
    return boto3.Session().client(service, config=_CONFIG)


def get_aws_client(service: str) -> Any:
    """Return this process's client for `service`. Airflow forks its tasks, which must not share connections."""
    with _client_creation_lock:
        return _create_client(service, os.getpid())


def get_error_code(error: Exception) -> str:
    """Return the AWS error code of `error`, or "" if it is not a `ClientError`."""
    return str(error.response["Error"].get("Code")) if isinstance(error, ClientError) else ""


@contextmanager
def translate_aws_errors(resource_name: str) -> Iterator[None]:
    """Raise an `UnavailableError` that names `resource_name` in place of any of AWS_ERRORS."""
    try:
        yield
    except AWS_ERRORS as error:
        raise UnavailableError(
            f"{resource_name} cannot be used: {str(error).rstrip('.')}.",
            "Check the name, the network and this host's AWS credentials and region. `dujour doctor` may help.",
        ) from error
