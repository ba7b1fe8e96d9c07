"""Tests the selection of each recipe's newest release."""

from dujour.registry.recipes import Recipe
from dujour.registry.releases import Manifest, find_newest_releases
from tests.support.helpers import get_day


def test_find_newest_releases_prefers_latest_day_and_then_highest_number():
    releases = [(1, "bert", 5), (3, "bert", 5), (4, "bert", 0), (2, "popular", 0)]
    manifests = [
        Manifest.model_construct(number=number, recipe=Recipe(name=name, model=name), day=get_day(day_offset))
        for number, name, day_offset in releases
    ]
    newest_by_recipe = find_newest_releases(manifests)
    assert {name: manifest.number for name, manifest in newest_by_recipe.items()} == {"bert": 3, "popular": 2}
