"""Detects Delta Lake, Hudi and Iceberg tables, whose data files cannot be read as plain exports."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath

from dujour.core.errors import DataValidationError

# These tables keep the data files of deleted and updated rows. The values match their transaction logs.
_TABLE_LOG_PATTERNS = {
    "Delta Lake": "_delta_log/*",
    "Apache Hudi": ".hoodie/*",
    "Apache Iceberg": "metadata/*.metadata.json",
}


def _get_table_root(source_root: PurePath) -> PurePath:
    """Iceberg keeps its transaction log beside a directory named `data`, and the other formats above the files."""
    return source_root.parent if source_root.name == "data" else source_root


def list_table_directories(paths: Iterable[PurePath], source_root: PurePath) -> set[PurePath]:
    """List the directories that could hold the transaction log of `paths`."""
    table_root = _get_table_root(source_root)
    parents = {path.parent for path in paths}
    return {
        directory
        for parent in parents
        for directory in (parent, *parent.parents)
        if directory.is_relative_to(table_root)
    }


def reject_table_formats(source: str, directories: set[PurePath], possible_logs: Sequence[PurePath]) -> None:
    """Raise DataValidationError if one of `possible_logs` is the transaction log of a table in `directories`."""
    for format_name, pattern in _TABLE_LOG_PATTERNS.items():
        if any(path.match(pattern) and path.parent.parent in directories for path in possible_logs):
            raise DataValidationError(
                f"{source} has files of a table in {format_name} format, which keeps deleted and superseded rows.",
                "Export the table's current rows as plain Parquet or CSV, and name that export.",
            )


def list_s3_table_logs(bucket: str, source_root: PurePath) -> list[PurePath]:
    """List the transaction logs that can lie outside a source's own prefix, where the IAM policy permits that."""
    from botocore.exceptions import ClientError

    from dujour.storage.s3_object import list_objects

    table_root = _get_table_root(source_root)
    paths: list[PurePath] = []
    for pattern in _TABLE_LOG_PATTERNS.values():
        prefix = f"{(table_root / pattern).parent}/"
        with suppress(ClientError):
            paths += [PurePosixPath(entry["Key"]) for entry in list_objects(bucket, prefix)]
    return paths


def list_local_table_logs(directories: Iterable[PurePath]) -> list[PurePath]:
    """List the files of the transaction logs in the local `directories`."""
    patterns = _TABLE_LOG_PATTERNS.values()
    return [log for directory in directories for pattern in patterns for log in Path(directory).glob(pattern)]
