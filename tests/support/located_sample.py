"""The sample workspace with positions: place `pGROUP-NUMBER` is NUMBER * KM_PER_PLACE north of the first."""

import math

from tests.support.helpers import RUN_DAY, SampleWorkspace, run_cli

DEGREES_PER_PLACE = 0.02
KM_PER_PLACE = 6371 * math.radians(DEGREES_PER_PLACE)
UNLOCATED_NUMBER = 29  # The places with this number have no position.


def get_position(number):
    """Return the request options `lat` and `lon` of the places with `number`."""
    return {"lat": 37.5 + number * DEGREES_PER_PLACE, "lon": 127}


class LocatedSampleWorkspace(SampleWorkspace):
    @staticmethod
    def generate_places():
        places = SampleWorkspace.generate_places()
        numbers = places["place_id"].str.partition("-")[2].replace("new", UNLOCATED_NUMBER).astype(int)
        places = places.assign(**get_position(numbers))
        places.loc[numbers == UNLOCATED_NUMBER, ["lat", "lon"]] = None
        return places


def build_located_sample(root):
    """Return a workspace after one run of `ranker`, its retrievers and `popular`."""
    sample = LocatedSampleWorkspace(root)
    sample.initialize_workspace()
    for recipe_name in ("bert", "youtube", "ranker"):
        sample.write_recipe(recipe_name, steps=100)
    sample.update_settings("training", recipes=["bert", "youtube", "ranker"])
    run_cli(sample.root, "run", "--day", RUN_DAY)
    return sample
