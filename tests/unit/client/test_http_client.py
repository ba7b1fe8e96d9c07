"""Tests the client against an HTTP server that is not the API."""

import pytest

from dujour.client import ApiError, Client
from dujour.client.options import FilterOptions, RankOptions, RecommendationOptions
from dujour.core.answers import PlaceQuery, RankRequest, RecommendationRequest
from tests.support.helpers import run_webhook_receiver


@pytest.mark.parametrize("status", [301, 304, 307])
def test_client_raises_api_error_for_redirect(status):
    with run_webhook_receiver() as server, Client(server.url) as client:
        server.status = status
        with pytest.raises(ApiError, match="a redirect") as error:
            client.recommendations("u1")
    assert error.value.status == status


@pytest.mark.parametrize(
    ("options_type", "model", "named_parameters"),
    [
        (RecommendationOptions, RecommendationRequest, {"user_id", "k"}),
        (RankOptions, RankRequest, {"user_id", "place_ids", "by", "bids", "reserve"}),
        (FilterOptions, PlaceQuery, {"k"}),
    ],
)
def test_option_types_cover_request_model(options_type, model, named_parameters):
    assert options_type.__optional_keys__ == model.model_fields.keys() - named_parameters
