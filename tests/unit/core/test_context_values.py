"""Tests the validation of the request option `context`."""

from zoneinfo import ZoneInfo

import pytest

from dujour.core.answers import RecommendationQuery
from dujour.core.context_values import parse_context
from dujour.core.errors import UsageError
from dujour.core.settings import AttributeSettings
from dujour_serving.fast_route import _parse_query

SETTINGS = AttributeSettings(
    events={
        "device": "category",
        "is_raining": "boolean",
        "party_size": "number",
        "moods": "categories",
        "query": "text",
        "deliver_at": "timestamp",
        "order_value": "number",
        "was_refunded": "boolean",
    },
    context=["party_size", "moods", "query", "deliver_at"],
    outcomes=["was_refunded"],
)
ZONE = ZoneInfo("Asia/Seoul")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("device", " cafe\u0301 ", "caf\u00e9"),
        ("device", 4, "4"),
        ("is_raining", "false", False),
        ("party_size", "0", 0.0),
        ("moods", ["calm", " cosy|", 2], "calm|cosy|2"),
        ("query", "'; DROP TABLE", "'; DROP TABLE"),
        ("deliver_at", "2026-03-20T09:00", "2026-03-20T00:00:00+00:00"),
    ],
)
def test_parse_context_returns_stored_form(name, value, expected):
    assert parse_context({name: value}, SETTINGS, ZONE) == {name: expected}


def test_parse_context_drops_missing_values():
    assert parse_context({"device": " ", "party_size": "", "is_raining": None, "moods": []}, SETTINGS, ZONE) == {}


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("devise", "ios", "The request context has device, is_raining"),
        ("order_value", 3, "list it in `attributes.context`"),
        ("was_refunded", True, "is an outcome"),
        ("party_size", "many", "type number"),
        ("party_size", "nan", "type number"),
        ("is_raining", "maybe", "type boolean"),
        ("device", ["ios", "web"], "type category"),
        ("device", "x" * 1001, "at most 1000"),
        ("device", "\ud800", "type category"),
        ("moods", [{"a": 1}], "type categories"),
        ("deliver_at", "0001-01-01T00:00", "the year must be"),
    ],
)
def test_parse_context_names_attribute_and_remedy(name, value, expected_text):
    with pytest.raises(UsageError, match=f"`context.{name}`") as error:
        parse_context({name: value}, SETTINGS, ZONE)
    assert expected_text in str(error.value)


def test_query_string_nests_context_parameters():
    query = _parse_query(b"k=3&context.device=ios&context.moods=calm&context.moods=cosy")
    assert query == RecommendationQuery(k=3, context={"device": "ios", "moods": ["calm", "cosy"]})
