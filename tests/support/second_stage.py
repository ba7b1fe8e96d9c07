"""Scores places with a job's exported second stage, through the request path."""

import numpy as np
import pyarrow.parquet as pq

from dujour.inference.loaded_model import LoadedModel
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import score_places
from dujour.snapshot.layout import PLACES_FILE, read_snapshot_info


def score_all_places(model_directory, snapshot_directory, request):
    """Return the score for `request` of every place, with the place features in `snapshot_directory`."""
    info = read_snapshot_info(snapshot_directory)
    places = pq.read_table(snapshot_directory / PLACES_FILE)
    catalog = Catalog.from_table(places, cutoff=FeatureCutoff(info.as_of, info.timezone))
    [scores] = score_places(Recommender(catalog, LoadedModel(model_directory)), [request], [np.arange(len(places))])
    return scores
