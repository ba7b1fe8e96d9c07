"""The rule for which places a user likes, in SQL for the features and per event for live histories.

A like, a dislike and a rating are explicit feedback, and the latest one decides. A place with none is liked.
The SQL is valid in Spark and in DuckDB.
"""

INTERACTION_CONDITION = "event NOT IN ('impression', 'follow')"
VISIT_CONDITION = "event NOT IN ('impression', 'follow', 'dislike')"
EXPLICIT_FEEDBACK_CONDITION = "(event IN ('like', 'dislike') OR rating IS NOT NULL)"
_MEAN_TOLERANCE = 1e-9  # The mean of equal ratings can exceed them by a rounding error.


def is_explicit_feedback(event: str, rating: float | None) -> bool:
    return event in ("like", "dislike") or rating is not None


def get_rating_threshold(rating_scale: tuple[float, float], mean_rating: float | None = None) -> float:
    """Return the lowest rating that is a like. Ratings are skewed upward, so it is at least the user's mean."""
    midpoint = sum(rating_scale) / 2
    return midpoint if mean_rating is None else max(midpoint, mean_rating - _MEAN_TOLERANCE)


def format_rating_threshold(rating_scale: tuple[float, float], mean_rating_sql: str) -> str:
    """Return `get_rating_threshold` as a SQL expression."""
    return f"greatest({get_rating_threshold(rating_scale)}, {mean_rating_sql} - {_MEAN_TOLERANCE})"


def is_liked_after(event: str, rating: float | None, rating_threshold: float, *, was_rejected: bool) -> bool:
    """Return whether a place is liked after one more interaction.

    `was_rejected` is whether the user had interacted with the place before, and did not like it.
    """
    if not is_explicit_feedback(event, rating):
        return not was_rejected
    return event == "like" or (event != "dislike" and rating is not None and rating >= rating_threshold)


def format_liked_condition(feedback_event_sql: str, rating_sql: str, rating_threshold_sql: str) -> str:
    """Return a SQL condition on the latest explicit feedback, whose event is NULL if there is none."""
    return f"""({feedback_event_sql} IS NULL OR {feedback_event_sql} = 'like'
        OR ({feedback_event_sql} <> 'dislike' AND {rating_sql} >= {rating_threshold_sql}))"""


def format_positive_event_condition(rating_scale: tuple[float, float]) -> str:
    """Return a SQL condition for an event that is a like by itself, without the user's other events and ratings."""
    feedback_event = f"(CASE WHEN {EXPLICIT_FEEDBACK_CONDITION} THEN event END)"
    is_liked = format_liked_condition(feedback_event, "rating", str(get_rating_threshold(rating_scale)))
    return f"({INTERACTION_CONDITION} AND {is_liked})"
