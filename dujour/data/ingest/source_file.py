"""One source file or database partition, with its last read."""

from enum import Enum, auto
from typing import NamedTuple

from dujour.core.base_model import compute_digest
from dujour.core.columns import TableSchema
from dujour.core.schema import OWN_COLUMN_NAMES
from dujour.core.settings import LogSettings
from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import FileRead
from dujour.data.event_log import EventLog
from dujour.data.readers.input_files import InputFile, get_file_version


class RetractionScope(Enum):
    """Which of the events that a source no longer has are retracted."""

    FILE = auto()  # Those in its new time range, from any earlier read, unless it was overwritten with later events.
    LAST_READ = auto()  # All those of its last read.
    LAST_READ_IN_RANGE = auto()  # Those of its last read that are in its new time range.
    NONE = auto()


class ParseOptions(NamedTuple):
    """What determines the rows of a source, apart from its content."""

    settings_digest: str
    attributes: dict[str, list[str]]  # As in `FileRead`.

    @classmethod
    def from_settings(cls, logs: LogSettings, schema: TableSchema) -> "ParseOptions":
        logs = logs.select_table(schema.name)
        own_columns = {name: headers for name, headers in logs.columns.items() if name in OWN_COLUMN_NAMES}
        values = logs.replace(columns=own_columns).model_dump(
            exclude={"events", "places", "users"}, exclude_defaults=True
        )
        attributes = {
            column.stored_name: logs.columns.get(column.public_name, []) for column in schema.declared_columns
        }
        return cls(compute_digest(values), attributes)

    def compute_fingerprint(self, version: str) -> str:
        return compute_digest([version, self.settings_digest])

    def has_same_settings(self, read: FileRead) -> bool:
        return read.fingerprint == self.compute_fingerprint(read.version)


class SourceFile(NamedTuple):
    file: InputFile
    key: str  # Its path, relative if it is inside the workspace, so that the workspace can move.
    read: FileRead  # The fields that are known before its rows are read.
    previous_read: FileRead | None
    retraction_scope: RetractionScope = RetractionScope.FILE

    @property
    def has_changed(self) -> bool:
        return self.previous_read is None or self.previous_read.fingerprint != self.read.fingerprint

    @property
    def has_new_attributes(self) -> bool:
        """Whether an attribute has been added, removed, retyped or mapped to another header since the last read."""
        return self.previous_read is not None and self.previous_read.attributes != self.read.attributes

    @property
    def has_only_new_settings(self) -> bool:
        """Whether the same bytes are read again under other `logs` settings."""
        return self.has_changed and self.previous_read is not None and self.previous_read.version == self.read.version

    @property
    def has_new_source_timezone(self) -> bool:
        return self.previous_read is not None and self.previous_read.source_timezone != self.read.source_timezone


def describe_file(workspace: Workspace, log: EventLog, file: InputFile, options: ParseOptions) -> SourceFile:
    """Return `file` with its current version under `options`, and its last read in `log`."""
    path = str(file)
    version = compute_digest(get_file_version(file))
    key = path.removeprefix(f"{workspace.root.resolve()}/")
    read = FileRead(
        fingerprint=options.compute_fingerprint(version),
        path=path,
        version=version,
        attributes=options.attributes,
        source_timezone=workspace.settings.logs.source_timezone,
    )
    return SourceFile(file, key, read, log.files.get(key) or log.files.get(path))
