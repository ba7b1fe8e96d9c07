"""The reasons why a response does not come from a model."""

from enum import StrEnum


class FallbackReason(StrEnum):
    """The value is the `reason_code` of responses and metrics."""

    NO_RELEASE = "no_release"
    NO_KNOWN_LIKES = "no_known_likes"
    FEATURE_STORE_UNAVAILABLE = "feature_store_unavailable"
    NEW_PLACES = "new_places"
    MODEL_FAILED = "model_failed"
    NO_ELIGIBLE_USERS = "no_eligible_users"

    @property
    def message(self) -> str:
        """The `reason` text of responses and metrics."""
        return _MESSAGES[self]


_MESSAGES = {
    FallbackReason.NO_RELEASE: "no release is loaded",
    FallbackReason.NO_KNOWN_LIKES: "the model knows no place that this user likes",
    FallbackReason.FEATURE_STORE_UNAVAILABLE: "the feature store cannot be read",
    FallbackReason.NEW_PLACES: "the places are newer than the release",
    FallbackReason.MODEL_FAILED: "the model failed",
    FallbackReason.NO_ELIGIBLE_USERS: "no other user has enough likes",
}
