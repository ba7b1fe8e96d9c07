"""The rows of the places and users tables that were posted to the API, in the form in which the journal stores them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from dujour.core.columns import DataType, TableSchema
from dujour.core.schema import SCHEMA

if TYPE_CHECKING:
    import pyarrow as pa

# The parsed, non-null values of a row by stored name, with its id. A timestamp is in epoch microseconds.
RowValues = dict[str, Any]

# A posted row replaces the whole stored row, except that an omitted value of this column does not end an opt-out.
RETAINED_COLUMN = "discoverable"
KEY_BY_TABLE = {table.name: table.key for table in (SCHEMA.places, SCHEMA.users)}


class PostedRow(NamedTuple):
    entry_number: int
    table: str
    values: RowValues

    @property
    def entity_id(self) -> str:
        return str(self.values[KEY_BY_TABLE[self.table]])


def apply_posted_row(values_by_id: dict[str, RowValues], row: PostedRow) -> None:
    """Store the values of `row` in `values_by_id`, in place of any earlier ones with its id."""
    previous_values = values_by_id.get(row.entity_id, {})
    retained_values = {name: value for name, value in previous_values.items() if name == RETAINED_COLUMN}
    values_by_id[row.entity_id] = retained_values | row.values


def build_row_table(schema: TableSchema, rows: Iterable[RowValues]) -> "pa.Table":
    """Return `rows` as a table with the columns of `schema`. A value of an attribute that it lacks is dropped."""
    import pyarrow as pa

    arrow_types = {
        DataType.STRING: pa.string(),
        DataType.FLOAT64: pa.float64(),
        DataType.BOOLEAN: pa.bool_(),
        DataType.TIMESTAMP: pa.timestamp("us", "UTC"),
    }
    arrow_schema = pa.schema({column.stored_name: arrow_types[column.data_type] for column in schema})
    return pa.Table.from_pylist(list(rows), arrow_schema).rename_columns(schema.names)
