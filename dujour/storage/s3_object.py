"""Small S3 objects with compare-and-swap, built on conditional writes."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from botocore.exceptions import ClientError

from dujour.storage import aws

_CONFLICT_ERROR_CODES = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}
_MAX_WRITE_IDS = 20


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key of an `s3://` URL."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def list_objects(bucket: str, prefix: str, response_key: str = "Contents", **options: str) -> Iterator[dict[str, Any]]:
    """Yield the entries under `response_key` of each page of ListObjectsV2."""
    paginator = aws.get_aws_client("s3").get_paginator("list_objects_v2")
    for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
        yield from page.get(response_key, ())


class ObjectVersion(NamedTuple):
    body: bytes
    etag: str
    write_ids: list[str]  # the ids of the latest writes, newest first


@dataclass(frozen=True)
class S3Object:
    bucket: str
    key: str

    def get(self) -> ObjectVersion | None:
        """Return the current version, or None if the object does not exist."""
        try:
            response = aws.get_aws_client("s3").get_object(Bucket=self.bucket, Key=self.key)
        except ClientError as error:
            if aws.get_error_code(error) == "NoSuchKey":
                return None
            raise
        write_ids = response["Metadata"].get("writers", "").split()
        return ObjectVersion(response["Body"].read(), response["ETag"], write_ids)

    def compare_and_swap(self, expected_version: ObjectVersion | None, body: bytes) -> ObjectVersion | None:
        """Write `body` if the object is at `expected_version`. Return the stored version, or None on a conflict.

        boto3 retries a request whose response was lost, and the retry then conflicts with the first attempt. Each write
        therefore stores an id in the object's metadata, by which it recognizes its own success.
        """
        write_id = uuid.uuid4().hex
        write_ids = [write_id, *(expected_version.write_ids if expected_version else ())][:_MAX_WRITE_IDS]
        condition = {"IfMatch": expected_version.etag} if expected_version else {"IfNoneMatch": "*"}
        try:
            response = aws.get_aws_client("s3").put_object(
                Bucket=self.bucket, Key=self.key, Body=body, Metadata={"writers": " ".join(write_ids)}, **condition
            )
        except ClientError as error:
            if aws.get_error_code(error) not in _CONFLICT_ERROR_CODES:
                raise
            current_version = self.get()
            return current_version if current_version and write_id in current_version.write_ids else None
        return ObjectVersion(body, response["ETag"], write_ids)

    def delete_object(self, expected_version: ObjectVersion) -> None:
        """Delete the object if it is still at `expected_version`."""
        try:
            aws.get_aws_client("s3").delete_object(Bucket=self.bucket, Key=self.key, IfMatch=expected_version.etag)
        except ClientError as error:
            if aws.get_error_code(error) not in _CONFLICT_ERROR_CODES:
                raise
