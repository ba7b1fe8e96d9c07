"""The types of a local or S3 input file, and its format and version."""

from dataclasses import dataclass, field
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

from dujour.data.readers.database.partition import DatabaseBatch, DatabasePartition

JSON_LINES = {".jsonl", ".ndjson", ".json"}
SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx", *JSON_LINES}
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
UNSUPPORTED_SUFFIXES = {".7z", ".rar", ".tar", ".tgz", ".xz", ".lz4", ".snappy", ".xls", ".avro", ".orc"}
SUPPORTED_FORMATS = (
    "dujour reads .csv, .tsv, .txt, .jsonl, .json, .parquet and .xlsx, plain or as .gz, .zst, .bz2 or .zip."
)
FORMAT_HINT = "For files with no such extension, set `logs.format` or pass `--format`: csv, jsonl, parquet or xlsx."
_ESTIMATED_ROW_BYTES = 200

Partition = dict[str, str | None]


class LocalFile(PosixPath):
    """A resolved path, with the values of the Hive partition directories that it was found in."""

    partition: Partition = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep `partition` when the path is pickled for a Spark executor."""
        return LocalFile, (str(self),), {"partition": self.partition}


@dataclass(frozen=True)
class S3File:
    """An S3 object, with the subset of the `Path` interface that the readers use."""

    bucket: str
    key: str
    size: int
    etag: str
    partition: Partition = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    def read_bytes(self) -> bytes:
        from dujour.storage import aws

        with aws.translate_aws_errors(str(self)):
            return bytes(aws.get_aws_client("s3").get_object(Bucket=self.bucket, Key=self.key)["Body"].read())


ReadableFile = Path | S3File | DatabaseBatch
InputFile = ReadableFile | DatabasePartition


def get_codec(name: str) -> str | None:
    """Return Arrow's name for the compression that the file name ends with."""
    return CODECS.get(PurePosixPath(name.lower()).suffix)


def is_zip_archive(name: str) -> bool:
    return name.lower().endswith(".zip")


def get_format_suffix(name: str) -> str:
    """Return the lowercase extension of the file `name`, ignoring a compression extension after it."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if get_codec(name) or is_zip_archive(name) else path.suffix


def get_partition(file: InputFile) -> Partition:
    return file.partition if isinstance(file, LocalFile | S3File) else {}


def get_file_version(file: InputFile) -> list[int | str]:
    """Return the size of `file` in bytes, followed by its ETag or its modification and change times.

    A database partition has an estimated size, which follows from its row count, and a checksum.
    """
    if isinstance(file, DatabasePartition):
        return [file.row_count * _ESTIMATED_ROW_BYTES, file.checksum]
    if isinstance(file, DatabaseBatch):
        return [len(file.content)]
    if isinstance(file, S3File):
        return [file.size, file.etag]
    stat = file.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
