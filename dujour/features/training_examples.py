"""Builds the click model's examples: one TFRecord file per day, with one record per subject with impressions."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from dujour.core.base_model import compute_digest
from dujour.core.process import import_tensorflow
from dujour.core.workspace import Workspace
from dujour.data.attribution import build_attribution_query
from dujour.features.compute import FeatureSource
from dujour.features.offline_store import MissingOfflineFileError, open_offline_day
from dujour.snapshot.example_schema import EXAMPLE_FIELDS, EXAMPLES_DIRECTORY, MAX_RECENT_LIKES, POPULARITY_FIELDS
from dujour.storage.atomic_files import write_atomically

ONE_DAY = timedelta(days=1)
# A declared attribute may have the name of an example's field, so only the columns that are read are joined.
_USER_COLUMNS = ("user_id", "liked", "home_region", "age", "gender")
_PLACE_COLUMNS = ("place_id", *POPULARITY_FIELDS)
_IMPRESSION_ORDER = "ORDER BY place_id, hour, position, context"
_NUMERIC_IMPRESSION_FIELDS = ("hour", "position", "shown", "clicks", "seconds", *POPULARITY_FIELDS)


def write_examples(path: Path, records: Iterable[Mapping[str, Sequence[Any]]]) -> None:
    """Write `records`, which map the names in EXAMPLE_FIELDS to lists of values, to the TFRecord file `path`."""
    tf = import_tensorflow()
    with write_atomically(path) as staging_path, tf.io.TFRecordWriter(str(staging_path)) as writer:
        for record in records:
            example = tf.train.Example()
            for name, values in record.items():
                value_type = EXAMPLE_FIELDS[name]
                value_list = getattr(example.features.feature[name], f"{value_type}_list").value
                value_list.extend(map(str.encode, values) if value_type == "bytes" else values)
            writer.write(example.SerializeToString(deterministic=True))


@dataclass(frozen=True)
class ClickExampleBuilder:
    """Builds example files, and caches each in `cache_directory` under a digest of its inputs."""

    source: FeatureSource
    workspace: Workspace
    cache_directory: Path
    event_filter: str = "true"
    used_paths: set[Path] = field(default_factory=set)

    def _load_features(self, day: date) -> tuple[pa.Table, pa.Table]:
        """Return the user and place features at the end of `day`: the offline files, or computed if there are none."""
        workspace = self.workspace
        with suppress(MissingOfflineFileError):
            users = open_offline_day(workspace, "users", day).read_table(_USER_COLUMNS)
            return users, open_offline_day(workspace, "places", day).read_table(_PLACE_COLUMNS)
        end = workspace.clock.get_day_end(day)
        dimension_batch = self.source.log.find_batch_number(end)
        source = replace(self.source, sql_views=())  # The examples do not read them.
        features = source.compute_features(end, self.event_filter, dimension_batch=dimension_batch)
        return features.users.select(_USER_COLUMNS), features.places.select(_PLACE_COLUMNS)

    def _write_day(self, day: date, input_days: set[date], last_day: date, path: Path) -> None:
        """Write the impressions of `day`, labeled with the clicks up to the end of `last_day`, to `path`."""
        db = self.source.engine.db
        users, places = self._load_features(day - ONE_DAY)
        db.register("_users", users)
        db.register("_places", places)
        self.source.log.register_in_duckdb(db, input_days)
        get_day_end = self.workspace.clock.get_day_end
        context_types = self.workspace.settings.attributes.context_types
        impressions_query = build_attribution_query(
            get_day_end(day - ONE_DAY), get_day_end(day), get_day_end(last_day), self.event_filter, context_types
        )
        list_columns = ", ".join(
            f"list(coalesce({name}, 0) {_IMPRESSION_ORDER}) AS {name}" for name in _NUMERIC_IMPRESSION_FIELDS
        )
        if context_types:
            list_columns += f", list(context {_IMPRESSION_ORDER}) AS context"
        records = db.sql(f"""
            SELECT by_subject.* EXCLUDE (asker, user_id), [asker] AS asker,
                [coalesce(by_subject.user_id, '')] AS user_id,
                coalesce(liked[-{MAX_RECENT_LIKES}:], []) AS liked, [coalesce(home_region, '')] AS home_region,
                [coalesce(age, -1)] AS age, [coalesce(lower(gender), '')] AS gender
            FROM (
                SELECT asker, user_id, list(place_id {_IMPRESSION_ORDER}) AS place_id, {list_columns}
                FROM ({impressions_query})
                LEFT JOIN _places USING (place_id) GROUP BY asker, user_id) by_subject
            LEFT JOIN _users USING (user_id) ORDER BY md5(by_subject.asker)""")
        column_names = records.columns
        write_examples(path, (dict(zip(column_names, row, strict=True)) for row in records.fetchall()))

    def _get_or_write_file(self, day: date, last_day: date) -> Path:
        """Return the path of the cached examples of `day`, writing them first on a cache miss."""
        input_days = {
            input_day
            for input_day in (day - ONE_DAY, day, day + ONE_DAY)
            if input_day in self.source.days and input_day <= last_day
        }
        input_batches = [
            (input_day, batch.number)
            for batch in self.source.log.batches
            for input_day in sorted(input_days & batch.days.keys())
        ]
        settings = self.workspace.settings
        digest = compute_digest(
            [input_batches, settings.features.max_likes, settings.attributes.context_types, EXAMPLE_FIELDS]
        )
        path = self.cache_directory / f"{day}-{digest}.tfrecord"
        if not path.exists():
            self._write_day(day, input_days, last_day, path)
        self.used_paths.add(path)
        return path

    def add_to_snapshot(self, snapshot_directory: Path, last_day: date, day_count: int) -> None:
        """Copy the examples of the `day_count` days up to `last_day`, as known at its end, to `snapshot_directory`."""
        output_directory = snapshot_directory / EXAMPLES_DIRECTORY
        output_directory.mkdir(exist_ok=True)
        for day in self.source.days:
            if 0 <= (last_day - day).days < day_count and self.source.log.days[day]["impression"]:
                shutil.copyfile(self._get_or_write_file(day, last_day), output_directory / f"{day}.tfrecord")

    def evict_unused_files(self) -> None:
        """Delete the cached files that this builder has not used."""
        for path in set(self.cache_directory.glob("*.tfrecord")) - self.used_paths:
            path.unlink()
