"""Finds the input files, on this host or on S3."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from dujour.core.columns import TableSchema
from dujour.core.errors import UsageError
from dujour.core.paths import SETTINGS_FILE, TOP_LEVEL_NAMES
from dujour.core.settings import Settings
from dujour.data.readers.database.source_names import LABEL_PREFIX, SQL_PREFIX, is_sql_source
from dujour.data.readers.input_files import (
    FORMAT_HINT,
    SUFFIXES,
    SUPPORTED_FORMATS,
    UNSUPPORTED_SUFFIXES,
    InputFile,
    LocalFile,
    Partition,
    S3File,
    get_format_suffix,
)
from dujour.data.readers.table_formats import (
    list_local_table_logs,
    list_s3_table_logs,
    list_table_directories,
    reject_table_formats,
)

logger = logging.getLogger(__name__)

_PARTITION_DIRECTORY = re.compile(r"([\w%.-]+)=(.*)")
_URL_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_remote(source: str) -> bool:
    return source.startswith("s3://")


def resolve_source(source: str) -> str:
    """Return `source` as an absolute path or glob, unless it is a URL or a SQL source."""
    is_path = not (_URL_SCHEME.match(source) or source.startswith((SQL_PREFIX, LABEL_PREFIX)))
    return str(Path(source).expanduser().absolute()) if is_path else source


def _is_metadata_file(relative_path: PurePath) -> bool:
    """Return whether the path is hidden, or is bookkeeping of Spark, Hadoop or Excel, such as `_SUCCESS`."""
    name = relative_path.name
    if name.endswith((".crc", "_$folder$")) or (name.startswith("_") and get_format_suffix(name) not in SUFFIXES):
        return True
    return any(
        part.startswith((".", "~$")) or part in ("_temporary", "_spark_metadata") for part in relative_path.parts
    )


def _is_data_file(relative_path: PurePath, file_format: str) -> bool:
    """Return whether the path is a data file. With a `file_format`, that includes one with an unknown extension.

    As in Spark, a leading underscore excludes a file or a directory, unless that is a partition.
    """
    is_excluded = any(part.startswith("_") and "=" not in part for part in relative_path.parts)
    suffix = get_format_suffix(relative_path.name)
    is_readable = suffix not in UNSUPPORTED_SUFFIXES if file_format else suffix in SUFFIXES
    return is_readable and not is_excluded and not _is_metadata_file(relative_path)


def _warn_of_skipped_files(source: str, relative_paths: Iterable[PurePath]) -> None:
    names = sorted(str(path) for path in relative_paths if not _is_metadata_file(path))
    if names:
        logger.warning(
            "%s: %s file(s) are not read: %s. %s It skips names that start with `_`, and links to directories.",
            source,
            f"{len(names):,}",
            ", ".join(names[:5]) + (", ..." if len(names) > 5 else ""),
            f"{SUPPORTED_FORMATS} {FORMAT_HINT}",
        )


def _find_source_root(directory: PurePath) -> PurePath:
    """Return `directory`, or if it is itself a partition, the directory of the table that contains it."""
    while _PARTITION_DIRECTORY.fullmatch(directory.name):
        directory = directory.parent
    return directory


def _get_glob_directory(pattern: PurePath) -> PurePath:
    """Return the deepest directory of `pattern` that has no wildcard."""
    return next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))


def _parse_partition(path: PurePath, source_root: PurePath) -> Partition:
    """Read the `key=value` directories between `source_root` and `path`."""
    directory_names = path.parts[len(source_root.parts) : -1]
    matches = filter(None, map(_PARTITION_DIRECTORY.fullmatch, directory_names))
    return {unquote(match[1]): None if match[2] == _NULL_PARTITION else unquote(match[2]) for match in matches}


def _find_s3_files(source: str, file_format: str) -> list[InputFile]:
    """Return the objects that `source` matches. S3 has no empty directories, so an empty prefix is not an error."""
    from fsspec.utils import glob_translate

    from dujour.storage import aws
    from dujour.storage.s3_object import list_objects, split_url

    bucket, key = split_url(source)
    with aws.translate_aws_errors(source):
        entries = {entry["Key"]: entry for entry in list_objects(bucket, re.split(r"[*?[]", key)[0])}
    paths = {name: PurePosixPath(name) for name in entries if not name.endswith("/")}
    skipped_paths: list[PurePath] = []
    if glob.has_magic(key):
        directory = _get_glob_directory(PurePosixPath(key))
        pattern = re.compile(glob_translate(key))
        names = [
            name for name in paths if pattern.match(name) and not _is_metadata_file(paths[name].relative_to(directory))
        ]
    elif key in paths:
        directory = paths[key].parent
        names = [key]
    else:
        directory = PurePosixPath(key)
        children = {name: path.relative_to(directory) for name, path in paths.items() if directory in path.parents}
        names = [name for name, child in children.items() if _is_data_file(child, file_format)]
        skipped_paths = [child for child in children.values() if not _is_data_file(child, file_format)]
    source_root = _find_source_root(directory)
    if names and key not in paths:
        with aws.translate_aws_errors(source):
            possible_logs = [*paths.values(), *list_s3_table_logs(bucket, source_root)]
        reject_table_formats(source, list_table_directories(map(paths.__getitem__, names), source_root), possible_logs)
    _warn_of_skipped_files(source, skipped_paths)
    return [
        S3File(bucket, name, entries[name]["Size"], entries[name]["ETag"], _parse_partition(paths[name], source_root))
        for name in names
    ]


def _walk_directory(directory: Path, file_format: str) -> tuple[list[Path], list[PurePath]]:
    """Return the data files under `directory`, and the relative paths of the entries that are not read."""
    data_paths: list[Path] = []
    skipped_paths: list[PurePath] = []

    def record_unreadable_directory(error: OSError) -> None:
        skipped_paths.append(Path(error.filename).relative_to(directory))

    for parent, directory_names, file_names in os.walk(directory, onerror=record_unreadable_directory):
        if SETTINGS_FILE in file_names:
            directory_names[:] = set(directory_names) - TOP_LEVEL_NAMES
            file_names[:] = set(file_names) - TOP_LEVEL_NAMES
        link_names = [name for name in directory_names if Path(parent, name).is_symlink()]
        for name in (*file_names, *link_names):
            path = Path(parent, name)
            if _is_data_file(path.relative_to(directory), file_format) and path.is_file():
                data_paths.append(path)
            else:
                skipped_paths.append(path.relative_to(directory))
    return data_paths, skipped_paths


def _create_local_file(path: Path, source_root: PurePath) -> LocalFile:
    file = LocalFile(path.resolve())
    file.partition = _parse_partition(path, source_root)
    return file


def find_files(source: str, root: Path, file_format: str = "") -> list[InputFile]:
    """Return the files behind a file name, a directory or a glob, in name order.

    Logs a warning that names the other files of a directory. `file_format` is the setting `logs.format`.

    Raises:
        DataValidationError: If a directory or a glob covers a Delta Lake, Hudi or Iceberg table.
    """
    if is_remote(source):
        return _find_s3_files(source, file_format)
    url_match = _URL_SCHEME.match(source)
    if url_match:  # The rest of the URL may hold a password.
        raise UsageError(
            f"A source cannot be a {url_match[1]}:// URL.",
            "For a database, pass `--database URL --events sql:TABLE`, or set `database.url` and `logs.events`.",
        )
    expanded_source = Path(source).expanduser()
    path = root / expanded_source
    if path.is_file():
        return [_create_local_file(path, _find_source_root(path.parent))]
    skipped_paths: list[PurePath] = []
    if path.is_dir():
        directory = path
        paths, skipped_paths = _walk_directory(path, file_format)
    elif glob.has_magic(source):
        directory = root / _get_glob_directory(expanded_source)
        matches = [root / name for name in glob.glob(str(expanded_source), root_dir=root, recursive=True)]  # noqa: PTH207
        paths = [match for match in matches if match.is_file() and not _is_metadata_file(match.relative_to(directory))]
    else:
        raise UsageError(f"{path} does not exist.", "Correct the path.")
    source_root = _find_source_root(directory)
    directories = list_table_directories(paths, source_root)
    reject_table_formats(source, directories, list_local_table_logs(directories))
    _warn_of_skipped_files(source, skipped_paths)
    return [*sorted(_create_local_file(data_path, source_root) for data_path in paths)]


def find_configured_inputs(settings: Settings, schema: TableSchema, root: Path) -> list[InputFile]:
    """Return the files or the database partitions of the source that `settings.logs` gives for the table `schema`."""
    source = getattr(settings.logs, schema.name)
    if is_sql_source(source):
        from dujour.data.readers.database.queries import list_partitions  # Importing SQLAlchemy slows start-up.

        return [*list_partitions(source, schema, settings)]
    return find_files(source, root, settings.logs.format) if source else []
