"""The rule that keeps a place that may be a home out of other users' results."""

from typing import TYPE_CHECKING

from dujour.core.likes import INTERACTION_CONDITION

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection

MIN_USERS_WITHOUT_POSITION = 2


def build_private_condition(min_users: int) -> str:
    """Return a condition, valid in Spark SQL and DuckDB, that is true for a private place.

    It reads the columns `is_listed`, `has_position`, `user_count`, `session_count` and `log_has_users`. Sessions count
    only in a log with no users, because one person can open any number of them.
    """
    visitor_count = "CASE WHEN log_has_users THEN user_count ELSE session_count END"
    threshold = f"CASE WHEN has_position THEN {min_users} ELSE {MIN_USERS_WITHOUT_POSITION} END"
    return f"NOT is_listed AND coalesce({visitor_count}, 0) < {threshold}"


def count_private_places(db: "DuckDBPyConnection", listed_places: "pa.Table | None", min_users: int) -> int:
    """Count the private places in the table `incoming` of `db`. `listed_places` has the column `place_id`."""
    listed_ids = listed_places["place_id"].to_pylist() if listed_places is not None else []
    [(private_count,)] = db.execute(
        f"""SELECT count(*) FROM (
            SELECT place_id, count(DISTINCT user_id) AS user_count, count(DISTINCT session_id) AS session_count,
                count(attributes.lat) > 0 AS has_position, sum(count(user_id)) OVER () > 0 AS log_has_users,
                place_id IN (SELECT trim(unnest(?::VARCHAR[]))) IS TRUE AS is_listed
            FROM incoming WHERE reason IS NULL AND {INTERACTION_CONDITION} GROUP BY place_id)
        WHERE {build_private_condition(min_users)}""",
        [listed_ids],
    ).fetchall()
    return int(private_count)


def describe_private_places(private_count: int, min_users: int) -> str:
    """Return the notice that `init` and `run` print when `private_count` is not 0."""
    subject = "1 place is" if private_count == 1 else f"{private_count:,} places are"
    return (
        f"{subject} hidden as private: a place in no places file may be a home, so it is shown only after {min_users} "
        f"users ({MIN_USERS_WITHOUT_POSITION} if it has no position). To show public places, list them in a places "
        "file (`--places`, `logs.places`), or lower `features.min_unlisted_users`."
    )
