"""The single definition of every feature, in Spark SQL. SQLGlot translates it for DuckDB.

The inputs are the tables `events`, `attribute_observations`, `places` and `users`. Times are epoch microseconds, so
that no result depends on an engine's time zone. `events` and `attribute_observations` have no row at or after
`end_micros`, which makes the features point-in-time correct. `events` has no impressions or follows.
"""

from collections.abc import Sequence

from dujour.core.likes import (
    EXPLICIT_FEEDBACK_CONDITION,
    INTERACTION_CONDITION,
    VISIT_CONDITION,
    format_liked_condition,
    format_positive_event_condition,
    format_rating_threshold,
)
from dujour.core.privacy import build_private_condition
from dujour.core.schema import MAX_VISITS, Schema
from dujour.core.settings import Settings
from dujour.core.time_units import HOURS_PER_DAY
from dujour.features.local_time import WEEKEND_START_HOUR, format_hour_of_week

POPULARITY_DAYS = (7, 28)
FIRST_VISIT_HALF_LIFE_DAYS = (1, 4, 16, 64)
TOP_VALUE_COUNT = 3  # The maximum length of `favourite_categories` and `favourite_regions`.
MAX_HELD_OUT_DAYS = 28
_MICROS_PER_DAY = 86_400_000_000
_KM_PER_DEGREE = 111.2
_FIXED_POINT_SCALE = "1e9"  # Weights are summed as integers, so that a sum does not depend on the order of the rows.
# The columns of the stored events that the queries read.
EVENT_COLUMNS = ("user_id", "place_id", "timestamp", "event", "rating", "session_id", "seq")
# The definitions that lead from `events` and `place_features` to `user_features`, in dependency order.
USER_TABLES = (
    "interactions",
    "user_activity",
    "likes",
    "user_likes",
    "user_visits",
    "user_dislikes",
    "user_categories",
    "user_regions",
    "user_features",
)


def _format_larger_total(integer_value: str) -> str:
    """Return an aggregate for the larger of the sums of `integer_value` over users and over anonymous sessions."""
    totals = (f"sum(CASE WHEN user_id IS {test} THEN {integer_value} ELSE 0 END)" for test in ("NOT NULL", "NULL"))
    return f"CAST(greatest({', '.join(totals)}) AS BIGINT)"


def _format_age_days(micros: str, end_micros: int) -> str:
    return f"CAST({end_micros} - {micros} AS DOUBLE) / {_MICROS_PER_DAY}"


def _build_place_visitors_query(end_micros: int) -> str:
    """Return a query for the place aggregates that count each visitor once."""
    age_days = _format_age_days("first_visit_micros", end_micros)
    weights = {
        f"first_visits_{days}d": f"CAST(round(power(0.5e0, {age_days} / {days}) * {_FIXED_POINT_SCALE}) AS BIGINT)"
        for days in FIRST_VISIT_HALF_LIFE_DAYS
    }
    decayed_counts = ", ".join(
        f"{_format_larger_total(weight)} / {_FIXED_POINT_SCALE} AS {name}" for name, weight in weights.items()
    )
    return f"""
        SELECT place_id, {decayed_counts},
            {_format_larger_total("CASE WHEN visit_count > 1 THEN 1 ELSE 0 END")} AS repeat_visitors,
            {_format_age_days("min(first_visit_micros)", end_micros)} AS days_since_first_visit,
            {_format_age_days("max(last_visit_micros)", end_micros)} AS days_since_last_visit
        FROM (
            SELECT place_id, user_id, count(*) AS visit_count, min(event_micros) AS first_visit_micros,
                max(event_micros) AS last_visit_micros
            FROM events WHERE {VISIT_CONDITION}
            GROUP BY place_id, user_id, CASE WHEN user_id IS NULL THEN session_id END
        ) visitors
        GROUP BY place_id"""


def _build_place_visits_query(timezone: str, end_micros: int) -> str:
    """Return a query for the place aggregates that count every visit."""

    def format_total(condition: str) -> str:
        return f"CAST(sum(CASE WHEN {condition} THEN visit_count ELSE 0 END) AS BIGINT)"

    hourly_counts = ", ".join(format_total(f"hour_of_week % {HOURS_PER_DAY} = {hour}") for hour in range(HOURS_PER_DAY))
    # The inner aggregation keeps an optimizer from copying the long time zone expression into each outer one.
    return f"""
        SELECT place_id, CAST(sum(visit_count) AS BIGINT) AS visit_count, array({hourly_counts}) AS hourly_visits,
            {format_total(f"hour_of_week >= {WEEKEND_START_HOUR}")} AS weekend_visits
        FROM (
            SELECT place_id, {format_hour_of_week("event_micros", timezone, end_micros)} AS hour_of_week,
                count(*) AS visit_count
            FROM events WHERE {VISIT_CONDITION} GROUP BY 1, 2
        ) hourly_totals
        GROUP BY place_id"""


def _format_visitor_count(start_micros: int) -> str:
    """Return SQL for the larger of the user count and the anonymous session count from `start_micros` on."""
    counts = (
        f"count(CASE WHEN event_micros >= {start_micros} THEN {column} END)"
        for column in ("user_id", "anonymous_session_id")
    )
    return f"greatest({', '.join(counts)})"


def _format_sorted_array(order_by: str, value: str) -> str:
    """Return an aggregate that collects `value` into an array, sorted by the comma-separated `order_by`."""
    keys = ", ".join(f"{key} AS key{index}" for index, key in enumerate(order_by.split(", ")))
    return f"transform(array_sort(collect_list(struct({keys}, {value} AS item))), entry -> entry.item)"


def _format_empty_array(element_type: str) -> str:
    return f"CAST(array() AS ARRAY<{element_type}>)"


def format_grid_cell(lat: str, lon: str, cell_km: float) -> str:
    """Return an expression for the name of the grid cell, `cell_km` wide, that contains the point (`lat`, `lon`).

    Longitude is scaled by the cosine of the cell's latitude.
    """
    degrees = cell_km / _KM_PER_DEGREE
    row = f"floor({lat} / {degrees})"
    column = f"floor({lon} * cos(radians(({row} + 0.5) * {degrees})) / {degrees})"
    return f"'square ' || CAST(CAST({row} AS BIGINT) AS STRING) || ' ' || CAST(CAST({column} AS BIGINT) AS STRING)"


def _build_top_values_query(values_query: str) -> str:
    """Return a query for each user's most frequent `attribute_value` in `values_query`. Recency breaks ties."""
    return f"""
        SELECT user_id, {_format_sorted_array("value_rank", "attribute_value")} AS top_values
        FROM (
            SELECT user_id, attribute_value, row_number() OVER (
                PARTITION BY user_id ORDER BY count(*) DESC, max(event_micros) DESC, attribute_value) AS value_rank
            FROM ({values_query}) liked_values WHERE attribute_value IS NOT NULL GROUP BY user_id, attribute_value
        ) ranked_values
        WHERE value_rank <= {TOP_VALUE_COUNT} GROUP BY user_id"""


def format_cutoff_condition(end_micros: int, event_filter: str) -> str:
    """Return the condition that a stored row is before `end_micros` and meets the SQL `event_filter`."""
    return f"unix_micros(timestamp) < {end_micros} AND ({event_filter})"


def build_events_query(end_micros: int, event_filter: str, attributes: Sequence[str] = ()) -> str:
    """Return the query of the input table `events`: the stored interactions that meet the SQL `event_filter`.

    It has the event attributes that `attributes` names, after its own columns.
    """
    attribute_columns = "".join(f", `{name}`" for name in attributes)
    return f"""
        SELECT user_id, place_id, event, rating, session_id, unix_micros(timestamp) AS event_micros, seq
            {attribute_columns}
        FROM stored_events WHERE {INTERACTION_CONDITION} AND {format_cutoff_condition(end_micros, event_filter)}"""


def build_attribute_queries(schema: Schema, end_micros: int, event_filter: str) -> dict[str, str]:
    """Return the queries of the other input tables, by name. `event_filter` applies to the attribute observations."""
    place_attributes = ", ".join(f"`{name}`" for name in schema.place_attributes.names)
    return {
        "attribute_observations": f"""SELECT *, unix_micros(timestamp) AS event_micros FROM stored_sightings
            WHERE {format_cutoff_condition(end_micros, event_filter)}""",
        "places": f"""SELECT place_id, {place_attributes}, vector, unix_micros(opened_at) AS opened_at,
            unix_micros(closed_at) AS closed_at FROM stored_places""",
        "users": "SELECT * FROM stored_users",
    }


def format_place_attributes(settings: Settings) -> dict[str, str]:
    """Return the expression of each place attribute, over the listed row `p` and the row `o` of `observed_places`."""
    attributes = {
        column.name: f"coalesce(p.`{column.name}`, o.`{column.name}`)"
        if column.in_event_files
        else f"p.`{column.name}`"
        for column in settings.schema.place_attributes
    }
    if settings.features.region_km:
        grid_cell = format_grid_cell(attributes["lat"], attributes["lon"], settings.features.region_km)
        attributes["region"] = f"coalesce(p.region, o.region, {grid_cell})"
    return attributes


def build_feature_queries(settings: Settings, end_micros: int) -> dict[str, str]:
    """Return the queries by table name, in dependency order. Feast stores `place_features` and `user_features`."""
    schema = settings.schema
    rating_threshold = format_rating_threshold(settings.logs.rating_scale, "a.mean_rating")
    window_columns = {days: f"visitors_{days}d" for days in POPULARITY_DAYS}
    window_counts = ", ".join(
        f"{_format_visitor_count(end_micros - days * _MICROS_PER_DAY)} AS {name}"
        for days, name in window_columns.items()
    )
    popularity_columns = ", ".join(
        f"CAST(coalesce(a.{name}, 0) AS BIGINT) AS {name}" for name in ("visitors", *window_columns.values())
    )
    latest_attributes = ", ".join(
        f"max(CASE WHEN `{name}` IS NOT NULL THEN struct(event_micros, seq, `{name}` AS item) END).item AS `{name}`"
        for name in schema.observed_place_columns.names
    )
    attribute_columns = ", ".join(
        f"{expression} AS `{name}`" for name, expression in format_place_attributes(settings).items()
    )
    is_unlisted_open = "false" if settings.logs.places_complete else "true"
    first_visit_columns = ", ".join(
        f"coalesce(u.first_visits_{days}d, 0) AS first_visits_{days}d" for days in FIRST_VISIT_HALF_LIFE_DAYS
    )
    user_attribute_columns = ", ".join(f"u.`{name}`" for name in schema.user_attributes.names)
    empty_strings = _format_empty_array("STRING")
    empty_integers = _format_empty_array("BIGINT")
    event_seconds = "CAST(floor(event_micros / 1000000) AS BIGINT)"
    return {
        # One row per user and place, with the latest explicit feedback.
        "interactions": f"""
            SELECT user_id, place_id, count(*) AS event_count, min(event_micros) AS first_seen_at,
                max(event_micros) AS event_micros, max(seq) AS seq,
                max(CASE WHEN rating IS NOT NULL THEN struct(event_micros, seq, rating) END).rating AS rating,
                max(CASE WHEN {EXPLICIT_FEEDBACK_CONDITION}
                    THEN struct(event_micros, seq, event) END).event AS feedback_event,
                max(CASE event WHEN 'click' THEN 0 WHEN 'conversion' THEN 2 ELSE 1 END) AS funnel_depth
            FROM events WHERE user_id IS NOT NULL
            GROUP BY user_id, place_id""",
        "user_activity": f"""
            SELECT user_id, {_format_sorted_array("event_micros, seq", "place_id")} AS seen,
                avg(rating) AS mean_rating, CAST(sum(event_count) AS BIGINT) AS event_count,
                count(rating) AS rating_count
            FROM interactions GROUP BY user_id""",
        "likes": f"""
            SELECT i.user_id, i.place_id, i.first_seen_at, i.event_micros, i.seq,
                row_number() OVER (PARTITION BY i.user_id ORDER BY i.event_micros DESC, i.seq DESC) AS recency_rank
            FROM interactions i JOIN user_activity a ON a.user_id = i.user_id
            WHERE {format_liked_condition("i.feedback_event", "i.rating", rating_threshold)}""",
        # `visitors` is the larger of the user and anonymous session counts. Their sum could count a user twice.
        "place_activity": f"""
            SELECT place_id, count(user_id) AS user_count, count(anonymous_session_id) AS session_count,
                greatest(count(user_id), count(anonymous_session_id)) AS visitors, {window_counts},
                avg(rating) AS rating, count(rating) AS rating_count
            FROM (
                SELECT place_id, user_id, CAST(NULL AS STRING) AS anonymous_session_id, event_micros, rating
                FROM interactions
                UNION ALL
                SELECT place_id, NULL, session_id, max(event_micros), NULL FROM events
                WHERE user_id IS NULL GROUP BY place_id, session_id
            ) visitors
            GROUP BY place_id""",
        "place_visitors": _build_place_visitors_query(end_micros),
        "place_visits": _build_place_visits_query(settings.logs.timezone, end_micros),
        "observed_places": f"""
            SELECT place_id, {latest_attributes}
            FROM attribute_observations GROUP BY place_id""",
        "private_places": f"""
            SELECT place_id FROM (
                SELECT a.place_id, a.user_count, a.session_count, p.place_id IS NOT NULL AS is_listed,
                    o.lat IS NOT NULL AS has_position, (SELECT count(*) FROM interactions) > 0 AS log_has_users
                FROM place_activity a
                LEFT JOIN places p ON p.place_id = a.place_id
                LEFT JOIN observed_places o ON o.place_id = a.place_id
            ) visited_places
            WHERE {build_private_condition(settings.features.min_unlisted_users)}""",
        "place_features": f"""
            SELECT all_places.place_id, {attribute_columns},
                {popularity_columns},
                a.rating, coalesce(a.rating_count, 0) AS rating_count,
                CASE WHEN p.place_id IS NULL THEN {is_unlisted_open}
                    ELSE coalesce(p.opened_at < {end_micros}, true) AND coalesce(p.closed_at >= {end_micros}, true)
                END AS open,
                private_places.place_id IS NOT NULL AS private,
                {first_visit_columns}, coalesce(v.visit_count, 0) AS visit_count,
                coalesce(u.repeat_visitors, 0) AS repeat_visitors, coalesce(l.like_count, 0) AS like_count,
                u.days_since_first_visit, u.days_since_last_visit,
                coalesce(v.hourly_visits, {empty_integers}) AS hourly_visits,
                coalesce(v.weekend_visits, 0) AS weekend_visits
            FROM (SELECT place_id FROM places UNION SELECT place_id FROM place_activity) all_places
            LEFT JOIN places p ON p.place_id = all_places.place_id
            LEFT JOIN observed_places o ON o.place_id = all_places.place_id
            LEFT JOIN place_activity a ON a.place_id = all_places.place_id
            LEFT JOIN place_visitors u ON u.place_id = all_places.place_id
            LEFT JOIN place_visits v ON v.place_id = all_places.place_id
            LEFT JOIN (SELECT place_id, count(*) AS like_count FROM likes GROUP BY place_id) l
                ON l.place_id = all_places.place_id
            LEFT JOIN private_places ON private_places.place_id = all_places.place_id""",
        "user_likes": f"""
            SELECT user_id, {_format_sorted_array("-recency_rank", "place_id")} AS liked,
                {_format_sorted_array("-recency_rank", event_seconds)} AS liked_at
            FROM likes WHERE recency_rank <= {settings.features.max_likes} GROUP BY user_id""",
        "user_visits": f"""
            SELECT user_id, {_format_sorted_array("-recency_rank", "place_id")} AS visited,
                {_format_sorted_array("-recency_rank", event_seconds)} AS visited_at
            FROM (
                SELECT user_id, place_id, event_micros,
                    row_number() OVER (PARTITION BY user_id ORDER BY event_micros DESC, seq DESC) AS recency_rank
                FROM events WHERE user_id IS NOT NULL AND {VISIT_CONDITION}
            ) ranked_visits
            WHERE recency_rank <= {MAX_VISITS} GROUP BY user_id""",
        # The split by time reads the liked places whose first interaction is recent. `first_seen_at` is the time of
        # that interaction, and `user_first_seen_at` is the earliest such time among all of the user's likes.
        "first_likes": f"""
            SELECT user_id, place_id, first_seen_at, user_first_seen_at FROM (
                SELECT user_id, place_id, first_seen_at,
                    min(first_seen_at) OVER (PARTITION BY user_id) AS user_first_seen_at
                FROM likes WHERE recency_rank <= {settings.features.max_likes}
            ) retained_likes
            WHERE first_seen_at >= {end_micros - (MAX_HELD_OUT_DAYS + 1) * _MICROS_PER_DAY}""",
        "user_dislikes": f"""
            SELECT user_id, {_format_sorted_array("event_micros, seq", "place_id")} AS disliked
            FROM interactions WHERE feedback_event = 'dislike' GROUP BY user_id""",
        "user_categories": _build_top_values_query(r"""
            SELECT user_id, event_micros, explode(split(category, '\\|')) AS attribute_value
            FROM likes JOIN place_features ON likes.place_id = place_features.place_id"""),
        "user_regions": _build_top_values_query("""
            SELECT user_id, event_micros, region AS attribute_value
            FROM likes JOIN place_features ON likes.place_id = place_features.place_id"""),
        "user_features": f"""
            SELECT all_users.user_id, coalesce(l.liked, {empty_strings}) AS liked,
                coalesce(l.liked_at, {empty_integers}) AS liked_at,
                coalesce(a.seen, {empty_strings}) AS seen,
                a.mean_rating, coalesce(a.event_count, 0) AS event_count, coalesce(n.like_count, 0) AS like_count,
                coalesce(a.rating_count, 0) AS rating_count,
                coalesce(c.top_values, {empty_strings}) AS favourite_categories,
                coalesce(r.top_values, {empty_strings}) AS favourite_regions,
                coalesce(element_at(r.top_values, 1), u.region) AS home_region,
                coalesce(d.disliked, {empty_strings}) AS disliked,
                coalesce(v.visited, {empty_strings}) AS visited, coalesce(v.visited_at, {empty_integers}) AS visited_at,
                {user_attribute_columns}
            FROM (SELECT user_id FROM users UNION SELECT user_id FROM user_activity) all_users
            LEFT JOIN users u ON u.user_id = all_users.user_id
            LEFT JOIN user_activity a ON a.user_id = all_users.user_id
            LEFT JOIN user_likes l ON l.user_id = all_users.user_id
            LEFT JOIN (SELECT user_id, count(*) AS like_count FROM likes GROUP BY user_id) n
                ON n.user_id = all_users.user_id
            LEFT JOIN user_visits v ON v.user_id = all_users.user_id
            LEFT JOIN user_dislikes d ON d.user_id = all_users.user_id
            LEFT JOIN user_categories c ON c.user_id = all_users.user_id
            LEFT JOIN user_regions r ON r.user_id = all_users.user_id""",
        # Some services number each user's sessions from 1, so `session_id` is unique only together with `user_id`.
        "sessions": f"""
            SELECT user_id, session_id, {_format_sorted_array("event_micros, seq", "place_id")} AS liked,
                {_format_sorted_array("event_micros, seq", event_seconds)} AS liked_at
            FROM (
                SELECT user_id, session_id, place_id, min(event_micros) AS event_micros, min(seq) AS seq FROM events
                WHERE session_id IS NOT NULL AND {format_positive_event_condition(settings.logs.rating_scale)}
                GROUP BY user_id, session_id, place_id
            ) session_places
            GROUP BY user_id, session_id""",
        # The user and place pairs with a conversion, or with clicks only.
        "actions": "SELECT user_id, place_id, funnel_depth = 2 AS converted FROM interactions WHERE funnel_depth <> 1",
        "images": "SELECT place_id, vector FROM places WHERE vector IS NOT NULL",
    }
