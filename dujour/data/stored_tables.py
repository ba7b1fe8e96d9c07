"""The layout of the log's Parquet files. A table's name is also its name in file paths and manifests.

The constants have dujour's own columns, and `build_stored_tables` adds the declared attributes.
"""

from dataclasses import replace

from dujour.core.columns import Column, DataType, TableSchema, declare_columns
from dujour.core.schema import PLACE_ID, SCHEMA, SEQ, Schema

DAY = Column("day", DataType.DATE)
CONTENT_HASH = Column("content_hash", DataType.UUID)

EVENTS = SCHEMA.stored_events
# The latest values of each place's columns in each day's events files.
OBSERVATIONS = TableSchema(
    "sightings", (PLACE_ID, DAY, Column("timestamp", DataType.TIMESTAMP), SEQ, *SCHEMA.observed_place_columns)
)
QUARANTINE = TableSchema(
    "quarantine",
    declare_columns(
        source=DataType.STRING,
        file=DataType.STRING,
        row=DataType.INT64,
        reason=DataType.STRING,
        text=DataType.STRING,
        day=DataType.DATE,
        code=DataType.STRING,
    ),
)
PROVENANCE = TableSchema(
    "provenance",
    declare_columns(source_key=DataType.STRING, is_current=DataType.BOOLEAN, block=DataType.INT64, bits=DataType.INT64),
)
RETRACTED = TableSchema("retracted", (*declare_columns(batch=DataType.INT32, file=DataType.STRING), *EVENTS))

DIMENSION_TABLES = (SCHEMA.places.name, SCHEMA.users.name)
# By dimension table: the table that has, for each id that was posted to the API, the row that the files alone give.
FILE_ROW_TABLES = {name: f"{name}_from_files" for name in DIMENSION_TABLES}
# A batch that changes one of these holds all of it.
VERSIONED_TABLES = (*DIMENSION_TABLES, *FILE_ROW_TABLES.values())
# Besides its events, a batch holds its additions to each of these.
APPEND_ONLY_TABLES = (OBSERVATIONS.name, QUARANTINE.name, PROVENANCE.name, RETRACTED.name)
# The tables that are registered by default. Only ingest and `dujour retracted` read the others.
DEFAULT_TABLES = (EVENTS.name, OBSERVATIONS.name, QUARANTINE.name, *DIMENSION_TABLES)

_HASHED_VALUES = [
    f"epoch_us({column.name})" if column.data_type is DataType.TIMESTAMP else column.name for column in SCHEMA.events
]
# Equal for two events if and only if their own input columns and their `arm` are equal. Attributes may differ.
CONTENT_HASH_SQL = f"md5_number(json_array({', '.join(_HASHED_VALUES)}, arm)::VARCHAR)::UUID"


def build_stored_tables(schema: Schema) -> dict[str, TableSchema]:
    """Return each table of the log by its name, with the attributes of `schema`."""
    tables = (
        EVENTS.add_columns(*schema.events.declared_columns),
        OBSERVATIONS.add_columns(*schema.observed_place_columns.declared_columns),
        QUARANTINE,
        PROVENANCE,
        RETRACTED.add_columns(*schema.events.declared_columns),
        schema.places,
        schema.users,
        *(replace(table, name=FILE_ROW_TABLES[table.name]) for table in (schema.places, schema.users)),
    )
    return {table.name: table for table in tables}
