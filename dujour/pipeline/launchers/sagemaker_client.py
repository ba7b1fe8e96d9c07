"""Wraps the SageMaker and CloudWatch Logs calls for one training job."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from botocore.exceptions import ClientError, ConnectionError, HTTPClientError
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_fixed

from dujour.storage import aws

logger = logging.getLogger(__name__)

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
POLL_SECONDS = 10.0
RETRY_TIMEOUT_SECONDS = 900.0

JobDescription = dict[str, Any]

_NOT_FOUND_CODES = ("ValidationException", "ResourceNotFound")
# The error code is the same for a quota of zero and for one that is in use. Only the message gives the quota.
_NONZERO_QUOTA_PATTERN = re.compile(r"' is [1-9]\d* Instances")


class QuotaRejection(NamedTuple):
    message: str
    is_in_use: bool  # whether the account has a quota, which running jobs occupy


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, ClientError):
        return "Throttl" in aws.get_error_code(error) or error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    return isinstance(error, ConnectionError | HTTPClientError)


def _log_retry(retry_state: RetryCallState) -> None:
    error = retry_state.outcome and retry_state.outcome.exception()
    logger.warning("A SageMaker request failed, and is retried in %g s: %s", POLL_SECONDS, error)


def call_with_retries(operation: str, **arguments: Any) -> Any:
    """Call the SageMaker `operation`, retrying throttling and outages for RETRY_TIMEOUT_SECONDS.

    That is much longer than boto3 retries, because abandoning a job is expensive.
    """
    retrying = Retrying(
        retry=retry_if_exception(_is_transient),
        stop=stop_after_delay(RETRY_TIMEOUT_SECONDS),
        wait=wait_fixed(POLL_SECONDS),
        before_sleep=_log_retry,
        reraise=True,
    )
    return retrying(getattr(aws.get_aws_client("sagemaker"), operation), **arguments)


def check_access(job_name: str) -> None:
    """Describe `job_name`, which need not exist, without retries. Any other error of boto3 propagates."""
    try:
        aws.get_aws_client("sagemaker").describe_training_job(TrainingJobName=job_name)
    except ClientError as error:
        if aws.get_error_code(error) not in _NOT_FOUND_CODES:
            raise


def has_ended(description: JobDescription) -> bool:
    return description["TrainingJobStatus"] not in ("InProgress", "Stopping")


@dataclass
class SageMakerJob:
    """A handle to the training job `name`, which need not exist yet."""

    name: str
    _next_token_by_stream: dict[str, str] = field(default_factory=dict)

    def describe_job(self) -> JobDescription | None:
        """Return the DescribeTrainingJob response, or None if the job does not exist."""
        try:
            return dict(call_with_retries("describe_training_job", TrainingJobName=self.name))
        except ClientError as error:
            if aws.get_error_code(error) in _NOT_FOUND_CODES:
                return None
            raise

    def create_job(self, parameters: dict[str, Any]) -> QuotaRejection | None:
        """Create the job, and return None, or the rejection if it exceeds the account's quota.

        Job names are unique, so a repeated call creates nothing.
        """
        try:
            call_with_retries("create_training_job", TrainingJobName=self.name, **parameters)
        except ClientError as error:
            if aws.get_error_code(error) == "ResourceLimitExceeded":
                message = str(error.response["Error"]["Message"])
                return QuotaRejection(message, bool(_NONZERO_QUOTA_PATTERN.search(message)))
            if aws.get_error_code(error) != "ResourceInUse":
                raise
        return None

    def stop_job(self) -> None:
        """Stop the job. An error is ignored unless the job is still in progress."""
        try:
            call_with_retries("stop_training_job", TrainingJobName=self.name)
        except ClientError:
            description = self.describe_job()
            if description and description["TrainingJobStatus"] == "InProgress":
                raise

    def read_new_log_lines(self) -> Iterator[str]:
        """Yield the lines logged since the last call. After an AWS error, a later call yields the remaining lines."""
        client = aws.get_aws_client("logs")
        with suppress(*aws.AWS_ERRORS):
            response = client.describe_log_streams(logGroupName=LOG_GROUP, logStreamNamePrefix=f"{self.name}/")
            for stream in response["logStreams"]:
                stream_name = stream["logStreamName"]
                while True:
                    token = self._next_token_by_stream.get(stream_name)
                    pagination = {} if token is None else {"nextToken": token}
                    page = client.get_log_events(
                        logGroupName=LOG_GROUP, logStreamName=stream_name, startFromHead=True, **pagination
                    )
                    yield from (event["message"] for event in page["events"])
                    if page["nextForwardToken"] == token:
                        break
                    self._next_token_by_stream[stream_name] = page["nextForwardToken"]
