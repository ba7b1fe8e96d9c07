"""Tests the declaration of attributes in the settings."""

import subprocess
import sys
import tomllib

import pytest

from dujour.core.attributes import MAX_ATTRIBUTES
from dujour.core.errors import UsageError
from dujour.core.settings import Settings, parse_settings, render_settings


def parse_attributes(**values):
    return parse_settings({"attributes": values}, "dujour.toml")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"places": {"price": "float"}}, r"attributes\.places\.price: Input should be 'number', 'boolean'"),
        ({"events": {"UnitPrice": "number"}}, 'name it unit_price, and map its header with unit_price = "UnitPrice"'),
        ({"users": {'x"; DROP': "text"}}, "is not an attribute name"),
        ({"users": {"a__b": "text"}}, "single underscores"),
        ({"places": {"rating": "number"}}, "one of dujour's own columns or features.*name it place_rating"),
        ({"events": {"region": "category"}}, "name it event_region"),
        ({"users": {f"a{index}": "text" for index in range(MAX_ATTRIBUTES + 1)}}, f"the limit is {MAX_ATTRIBUTES}"),
        ({"context": ["tab"]}, "`context` lists 'tab'; declare it"),
        ({"events": {"tab": "category"}, "context": ["tab"], "outcomes": ["tab"]}, "in both"),
        ({"events": {"tab": "category"}, "weight": "tab"}, 'declare it as a "number"'),
    ],
)
def test_invalid_declaration_is_rejected_with_its_remedy(values, message):
    with pytest.raises(UsageError, match=f"dujour.toml: .*{message}"):
        parse_attributes(**values)


def test_only_categories_and_booleans_are_context_unless_listed():
    types = {"tab": "category", "raining": "boolean", "paid_by": "category", "order_value": "number", "km": "number"}

    settings = parse_attributes(events=types, context=["km"], outcomes=["paid_by"])

    assert list(settings.attributes.context_types) == ["tab", "raining", "km"]


def test_rendered_settings_parse_to_the_same_attributes():
    settings = parse_attributes(places={"price": "number"}, events={"order_value": "number"}, weight="order_value")

    assert parse_settings(tomllib.loads(render_settings(settings)), "dujour.toml") == settings


def test_table_of_attributes_can_be_appended_to_a_rendered_file():
    text = render_settings(Settings()) + '[attributes.places]\nprice = "number"\n'

    assert "price" in parse_settings(tomllib.loads(text), "dujour.toml").schema.place_features.names


def test_schema_import_loads_no_data_library():
    program = "import sys, dujour.core.attributes; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert {"duckdb", "numpy", "pandas", "pyarrow"}.isdisjoint(modules)
