"""Tests the parsing of attribute values, in the forms that spreadsheets and data frames write."""

from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.attributes import NULL_LABELS, normalize_label
from dujour.core.settings import AttributeSettings, LogSettings
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.input_files import LocalFile
from dujour.data.readers.value_macros import install_macros

PLACES = pd.DataFrame(
    {
        "place_id": ["a", "b", "c"],
        "price": [1234.5, 0.125, None],
        "delivers": [True, False, None],
        "floor": [2, None, 10],
        "tags": ["x|y", None, "y"],
        "since": pd.to_datetime(["1965-03-01", "2020-01-02", None]),
    }
)
PLACE_TYPES = {
    "price": "number",
    "delivers": "boolean",
    "floor": "category",
    "tags": "categories",
    "since": "timestamp",
}
EXPECTED_PLACES = [
    (1234.5, True, "2", "x|y", datetime(1965, 3, 1, tzinfo=UTC)),
    (0.125, False, None, None, datetime(2020, 1, 2, tzinfo=UTC)),
    (None, None, "10", "y", None),
]
WRITERS = {
    "plain.csv": lambda path: PLACES.to_csv(path, index=False),
    "decimal-comma.csv": lambda path: PLACES.astype({"floor": "Int64"}).to_csv(path, index=False, sep=";", decimal=","),
    "null-markers.tsv": lambda path: PLACES.to_csv(path, index=False, sep="\t", na_rep="\\N"),
    "places.xlsx": lambda path: PLACES.to_excel(path, index=False),
    "lists.parquet": lambda path: PLACES.assign(tags=[["x", "y"], [], ["y"]]).to_parquet(path),
    "lists.jsonl": lambda path: PLACES.assign(tags=[["x", "y"], [], ["y"]]).to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
}


@pytest.fixture(scope="module")
def db():
    with open_duckdb() as connection:
        install_macros(connection, LogSettings())
        yield connection


def parse_values(db, attribute_type, texts):
    [column] = AttributeSettings(places={"sample": attribute_type}).schema.places.declared_columns.use_stored_names()
    db.register("texts", pa.table({column.name: pa.array(texts, pa.string())}))
    return db.sql(f"SELECT {format_column_sql(column, 'texts')} FROM texts").to_arrow_table().column(0).to_pylist()


@pytest.mark.parametrize("file_name", WRITERS)
def test_each_file_format_gives_the_same_values(db, tmp_path, file_name):
    WRITERS[file_name](tmp_path / file_name)
    schema = AttributeSettings(places=PLACE_TYPES).schema.places

    rows, _ = read_rows(db, LocalFile(tmp_path / file_name), schema, LogSettings())

    columns = [
        parse_values(db, column.attribute_type, rows[column.stored_name].to_pylist())
        for column in schema.declared_columns
    ]
    assert list(zip(*columns, strict=True)) == EXPECTED_PLACES


@pytest.mark.parametrize(
    ("texts", "expected_numbers"),
    [
        (["1.234", "-2.5", "1e3", "1,234.5", "1,234,567"], [1.234, -2.5, 1000, 1234.5, 1234567]),
        (["1,234", "-2,5", "1.234,5"], [1.234, -2.5, 1234.5]),
        (["1,234", "12,000"], [None, None]),
        (["1.234", "2,5"], [None, 2.5]),
        (["25.000", "1.234.567"], [25000, 1234567]),
        (["25,000", "1,234.5", "25 000,5"], [25000, 1234.5, 25000.5]),
        (["$5", "15%", "inf", "1e30", "true"], [None] * 5),
    ],
)
def test_number_is_null_unless_its_column_makes_it_unambiguous(db, texts, expected_numbers):
    assert parse_values(db, "number", texts) == expected_numbers


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.integers(0, 4), st.booleans(), st.booleans())
def test_formatted_number_is_read_exactly_or_not_at_all(db, integers, digit_count, has_groups, has_decimal_comma):
    numbers = [integer / 10**digit_count for integer in integers]
    texts = [f"{number:{',' if has_groups else ''}.{digit_count}f}" for number in numbers]
    if has_decimal_comma and digit_count:  # Nothing distinguishes the integer 1.234 from a fraction.
        texts = [text.translate(str.maketrans(",.", ".,")) for text in texts]

    parsed_numbers = parse_values(db, "number", texts)

    assert all(parsed in (None, number) for parsed, number in zip(parsed_numbers, numbers, strict=True))
    assert digit_count in (0, 3) or None not in parsed_numbers


def test_boolean_accepts_the_words_of_spreadsheets(db):
    texts = ["TRUE", "False", "1.0", "0", "Y", "no", "WAHR", "FAUX", "2", "maybe"]

    assert parse_values(db, "boolean", texts) == [True, False] * 4 + [None, None]


@given(
    st.lists(
        st.sampled_from([*NULL_LABELS, "NA", "TRUE", "2.0", "-3.00", "2.5", "e\u0301"])
        | st.from_regex(r"\A[0-9a-z.]+\Z")
    )
)
def test_request_labels_are_normalized_as_stored_ones(db, texts):
    assert parse_values(db, "category", texts) == list(map(normalize_label, texts))


def test_labels_keep_leading_zeros_and_names_that_resemble_null_markers(db):
    assert parse_values(db, "category", ["007", "1.10", "NA", "None"]) == ["007", "1.10", "NA", "None"]
