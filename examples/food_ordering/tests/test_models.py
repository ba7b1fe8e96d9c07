"""Runs dujour's contract tests on the team's model."""

from dujour_trainers.testing import ModelContract
from food.models import SvdModel


class TestSvdModel(ModelContract):
    model = SvdModel
    settings = {"width": 8}
    place_attributes = {"price_level": "number"}
