"""Tests the validation, the overrides and the rendering of `[scenarios]`."""

import tomllib

import pytest

from dujour.core.errors import UsageError
from dujour.core.settings import parse_settings, render_settings
from dujour.core.settings.scenarios import get_scenario

HOME = {
    "filter": "rating > 3",
    "diversity": 0.3,
    "boosts": [{"where": "visitors > 1", "factor": 2}],
    "pins": [{"place_id": 7, "position": 3}, {"place_id": "a", "position": 1}],
    "variants": {"flat": {"diversity": 0, "boosts": []}},
}


def parse_scenarios(**scenarios):
    return parse_settings({"scenarios": scenarios}, "dujour.toml")


def test_variant_overrides_only_its_keys_even_with_default_values():
    scenario = parse_scenarios(home=HOME).scenarios["home"]

    rules = scenario.resolve_variant("flat")

    assert (rules.filter, rules.diversity, rules.boosts) == ("rating > 3", 0, ())
    assert [pin.place_id for pin in rules.pins] == ["a", "7"]
    assert scenario.resolve_variant("base").diversity == 0.3


def test_variants_keep_their_meaning_when_settings_are_written_and_read():
    settings = parse_scenarios(home=HOME, empty={})
    expected_rules = settings.scenarios["home"].resolve_variant("flat").model_dump()

    for values in (tomllib.loads(render_settings(settings)), settings.model_dump(mode="json")):
        scenarios = parse_settings(values, "copy").scenarios
        assert list(scenarios) == ["home", "empty"]
        assert scenarios["home"].resolve_variant("flat").model_dump() == expected_rules


@pytest.mark.parametrize(
    ("scenarios", "expected_message"),
    [
        ({"Home page": {}}, "lowercase ASCII"),
        ({"home": {"filters": "x"}}, "scenarios.home.filters: unknown key"),
        ({"home": {"exploration": 10}}, "scenarios.home.exploration"),
        ({"home": {"boosts": [{"where": "x", "factor": 0}]}}, "scenarios.home.boosts.0.factor"),
        ({"home": {"boosts": [{"where": " ", "factor": 2}]}}, "scenarios.home.boosts.0.where"),
        ({"home": {"pins": [{"place_id": "a", "position": 1}, {"place_id": "b", "position": 1}]}}, "the position 1"),
        ({"home": {"variants": {"base": {}}}}, "another name"),
        ({"home": {"variants": {"a": {"variants": {}}}}}, "scenarios.home.variants.a.variants: unknown key"),
    ],
)
def test_invalid_scenario_is_reported_with_its_key(scenarios, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        parse_scenarios(**scenarios)


def test_get_scenario_always_knows_default_and_lists_names_otherwise():
    scenarios = parse_scenarios(home=HOME).scenarios

    assert get_scenario(scenarios, "default").list_expressions() == []
    with pytest.raises(UsageError, match=r"no scenario 'hom'\. The scenarios are default, home"):
        get_scenario(scenarios, "hom")
