"""Defines the tables `events`, `places` and `users` that a view reads, with what was known before the cutoff."""

from dujour.core.columns import TableSchema
from dujour.core.schema import Schema
from dujour.core.settings import Settings
from dujour.features.queries import (
    build_attribute_queries,
    build_feature_queries,
    format_cutoff_condition,
    format_place_attributes,
)
from dujour.features.sql_views.parser import TABLE_PREFIX

EVENT_SOURCE_TABLE = "sql_source_events"  # The stored events, with all input columns and `seq`.


def get_input_schemas(schema: Schema) -> dict[str, TableSchema]:
    """Return the columns of each input table. `seq` is omitted, because it counts later events too."""
    places = schema.places.filter_columns(lambda column: column.name != "vector")
    return {"events": schema.events, "places": places, "users": schema.users}


def build_input_queries(settings: Settings, end_micros: int, event_filter: str) -> dict[str, str]:
    """Return the Spark SQL query of each input table, by its unprefixed name. The others depend on `events`.

    A place or user that has an event and no listed row gets a row too. So does a place that opens after the cutoff:
    it counts as unlisted.
    """
    schemas = get_input_schemas(settings.schema)
    event_columns = ", ".join(f"`{name}`" for name in schemas["events"].names)
    place_expressions = format_place_attributes(settings) | {
        "closed_at": f"CASE WHEN unix_micros(p.closed_at) < {end_micros} THEN p.closed_at END"
    }
    place_columns = ", ".join(
        f"{place_expressions.get(name, f'p.`{name}`')} AS `{name}`" for name in schemas["places"].names[1:]
    )
    user_columns = ", ".join(f"u.`{name}`" for name in schemas["users"].names[1:])
    observations_query = build_attribute_queries(settings.schema, end_micros, event_filter)["attribute_observations"]
    return {
        "events": f"""
            SELECT {event_columns} FROM {EVENT_SOURCE_TABLE}
            WHERE {format_cutoff_condition(end_micros, event_filter)}""",
        "places": f"""
            WITH attribute_observations AS ({observations_query}),
                observed_places AS ({build_feature_queries(settings, end_micros)["observed_places"]}),
                listed_places AS (
                    SELECT * FROM stored_places WHERE coalesce(unix_micros(opened_at) < {end_micros}, true))
            SELECT all_places.place_id, {place_columns}
            FROM (
                SELECT place_id FROM listed_places
                UNION SELECT place_id FROM {TABLE_PREFIX}events WHERE place_id IS NOT NULL
            ) all_places
            LEFT JOIN listed_places p ON p.place_id = all_places.place_id
            LEFT JOIN observed_places o ON o.place_id = all_places.place_id""",
        "users": f"""
            SELECT all_users.user_id, {user_columns}
            FROM (
                SELECT user_id FROM stored_users
                UNION SELECT user_id FROM {TABLE_PREFIX}events WHERE user_id IS NOT NULL
            ) all_users
            LEFT JOIN stored_users u ON u.user_id = all_users.user_id""",
    }
