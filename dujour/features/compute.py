"""Runs the feature queries on a query engine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.settings import Settings
from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog
from dujour.features.queries import EVENT_COLUMNS, build_attribute_queries, build_events_query, build_feature_queries
from dujour.features.sql_views.columns import add_view_columns
from dujour.features.sql_views.compiler import SqlView
from dujour.features.sql_views.runner import run_views
from dujour.snapshot.layout import INFO_FILE, TRAINING_ONLY_TABLES, SnapshotInfo

USERS_PER_CHUNK = 100_000  # One chunk of an Arrow string column holds at most 2 GB.
_DEFAULT_ROWS_PER_CHUNK = 1_000_000
_OUTPUT_TABLES = ("user_features", "place_features", "first_likes", *TRAINING_ONLY_TABLES)
_LOG_TABLES = ("events", "sightings", "places", "users")


def convert_to_micros(timestamp: datetime) -> int:
    return round(timestamp.timestamp() * 1e6)


def convert_from_micros(epoch_micros: int) -> datetime:
    return datetime.fromtimestamp(epoch_micros / 1e6, UTC)


def convert_timestamps_to_utc(table: pa.Table) -> pa.Table:
    """Return `table` with its timestamp columns in UTC. DuckDB exports them in the time zone of its session."""
    for index, column in enumerate(table.schema):
        if pa.types.is_timestamp(column.type):
            table = table.set_column(index, column.name, table[index].cast(pa.timestamp("us", "UTC")))
    return table


def _define_tables(engine: QueryEngine, queries: Mapping[str, str]) -> None:
    """Define `queries` in order. To lower the peak memory, drop each intermediate table once no later one names it."""
    pending_queries = dict(queries)
    intermediate_names: set[str] = set()
    for name in queries:
        engine.define_table(name, pending_queries.pop(name))
        intermediate_names |= {name}.difference(_OUTPUT_TABLES)
        needed_names = set(re.findall(r"\w+", " ".join(pending_queries.values())))
        for unneeded_name in intermediate_names - needed_names:
            engine.drop_table(unneeded_name)
        intermediate_names &= needed_names


@dataclass(frozen=True)
class FeatureTables:
    """The features at one point in time.

    Attributes:
        users: One row per user, sorted by `user_id`.
        places: One row per place, sorted by `place_id`.
        extras: The tables in TRAINING_ONLY_TABLES, by name, if they were requested.
        first_likes: The recent first interactions with liked places, for the split by time.
        info: The cutoff and the settings of the computation.
        view_tables: The result of each SQL view, by name. `users` and `places` have these features too.
    """

    users: pa.Table
    places: pa.Table
    extras: dict[str, pa.Table]
    first_likes: pa.Table
    info: SnapshotInfo
    view_tables: dict[str, pa.Table] = field(default_factory=dict)

    @property
    def end_micros(self) -> int:
        return round(self.info.as_of * 1e6)

    def write_tables(self, output_directory: Path) -> None:
        """Write the tables to `output_directory` as a training job's snapshot."""
        output_directory.mkdir(parents=True, exist_ok=True)
        for name, table in {"users": self.users, "places": self.places, **self.extras}.items():
            pq.write_table(table, output_directory / f"{name}.parquet")
        (output_directory / INFO_FILE).write_text(self.info.model_dump_json())


@dataclass(frozen=True)
class FeatureSource:
    """The days of an event log that features are computed from, and the engine that reads them."""

    engine: QueryEngine
    log: EventLog
    days: Sequence[date]
    settings: Settings
    sql_views: Sequence[SqlView] = ()

    def compute_features(
        self,
        end: datetime,
        event_filter: str = "true",
        *,
        dimension_batch: int | None = None,
        include_training_tables: bool = True,
    ) -> FeatureTables:
        """Compute the features just before `end`, from the events that meet the SQL condition `event_filter`.

        The places and users tables are read as of the batch `dimension_batch`, or as of the latest if it is None.
        SQL views then read them as of `end`.
        Without `include_training_tables`, `extras` is empty.
        """
        engine = self.engine
        end_micros = convert_to_micros(end)
        view_tables = run_views(self, end, event_filter, dimension_batch)
        self.log.register_tables(engine, self.days, _LOG_TABLES, EVENT_COLUMNS, dimension_batch)
        for name, query in build_attribute_queries(self.settings.schema, end_micros, event_filter).items():
            engine.define_table(name, query, as_view=True)
        # `events` is materialized: five queries read it, and each scan of the log opens a file for every day.
        queries = {"events": build_events_query(end_micros, event_filter)} | {
            name: query
            for name, query in build_feature_queries(self.settings, end_micros).items()
            if include_training_tables or name not in TRAINING_ONLY_TABLES
        }
        _define_tables(engine, queries)

        def fetch_table(name: str, order_by: str = "ALL", rows_per_chunk: int = _DEFAULT_ROWS_PER_CHUNK) -> pa.Table:
            engine.collect_table("_result", f"SELECT * FROM {name}")
            rows = engine.db.sql(f"FROM _result ORDER BY {order_by}").to_arrow_table(rows_per_chunk)
            return convert_timestamps_to_utc(rows)

        features = FeatureTables(
            users=add_view_columns(engine.db, fetch_table("user_features", "user_id", USERS_PER_CHUNK), view_tables),
            places=add_view_columns(engine.db, fetch_table("place_features", "place_id"), view_tables),
            extras={name: fetch_table(name) for name in TRAINING_ONLY_TABLES if name in queries},
            first_likes=fetch_table("first_likes"),
            info=SnapshotInfo(
                as_of=end.timestamp(),
                timezone=self.settings.logs.timezone,
                rating_scale=self.settings.logs.rating_scale,
                max_likes=self.settings.features.max_likes,
                attributes=self.settings.attributes,
                sql_features=tuple(feature for view in self.sql_views for feature in view.features),
            ),
            view_tables=view_tables,
        )
        for name in _OUTPUT_TABLES:
            engine.drop_table(name)
        return features
