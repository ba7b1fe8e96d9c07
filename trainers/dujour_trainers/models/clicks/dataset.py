"""The click model's training data: the logged impressions of a snapshot."""

from dataclasses import dataclass, replace
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from dujour.core.ragged_array import RaggedHistories
from dujour.core.time_units import HOURS_PER_DAY
from dujour.registry.artifacts import CONTEXT_COLUMNS
from dujour.snapshot.example_reader import parse_contexts, read_examples
from dujour.snapshot.example_schema import EXAMPLES_DIRECTORY, MAX_POSITION, MAX_RECENT_LIKES
from dujour.snapshot.layout import read_snapshot_info
from dujour_trainers.data.dataset import TrainingCatalog, encode_categories, get_distinct_values
from dujour_trainers.models.clicks.impression_features import KEY_SCHEMA, ImpressionFeatureTable
from dujour_trainers.models.clicks.label_leakage import remove_outcomes
from dujour_trainers.models.clicks.main_effects import FOLD_COUNT, fit_main_effects

VALIDATION_WINDOW_FRACTION = 0.25  # Validation records come from this newest fraction of the records.
MAX_VALIDATION_ROWS = 40_000


class ImpressionRows(NamedTuple):
    """Columns with one row for each place that was shown to a record's user."""

    record: np.ndarray
    place: np.ndarray
    hour: np.ndarray  # from 1, or 0 if unknown
    position: np.ndarray  # from 1, or 0 if unknown
    impression_count: np.ndarray
    click_count: np.ndarray
    dwell_seconds: np.ndarray
    click_lift: np.ndarray  # the place's main effect, from the other folds of the records
    feature_row: np.ndarray  # the row of `ImpressionDataset.features`
    attribute_row: np.ndarray  # the row of `ImpressionDataset.attribute_features`

    def select_rows(self, indices_or_mask: np.ndarray) -> "ImpressionRows":
        return ImpressionRows(*(column[indices_or_mask] for column in self))


def _build_vocabulary(values: pa.Array) -> pa.Array:
    return get_distinct_values(values.filter(pc.not_equal(values, "")))


def _list_hour_starts(day: date, timezone: str) -> list[float]:
    """Return the epoch seconds at which each local hour of `day` starts, after a NaN for the unknown hour."""
    starts = (datetime.combine(day, time(hour), ZoneInfo(timezone)) for hour in range(HOURS_PER_DAY))
    return [np.nan, *(start.timestamp() for start in starts)]


def _read_daily_examples(snapshot: Path) -> dict[date, pa.Table]:
    """Return the records of each day that has any, oldest first."""
    paths = sorted((snapshot / EXAMPLES_DIRECTORY).glob("*.tfrecord"))
    tables = {date.fromisoformat(path.stem): read_examples([path]) for path in paths}
    return {day: table for day, table in tables.items() if table is not None}


@dataclass(frozen=True)
class ImpressionDataset:
    """Records in time order, and their impression rows. A record has a user's features on one day."""

    history: np.ndarray  # [records, MAX_RECENT_LIKES]
    user_context: dict[str, np.ndarray]  # [records] for each of CONTEXT_COLUMNS but the hour
    subject_indices: np.ndarray  # [records]: the requester, by which AUC is grouped
    rows: ImpressionRows
    click_lifts: np.ndarray  # [places + 1]: each place's main effect on the log-odds of a click
    feature_keys: pa.Table  # one per row, with KEY_SCHEMA
    features: np.ndarray  # [feature rows, the ranker's named features]. Row 0 is for an impression that has none.
    attribute_features: np.ndarray  # the same for the features of attributes, request context and SQL feature views
    contexts: list[dict[str, Any]]  # the distinct request contexts
    context_indices: np.ndarray  # one per row, into `contexts`
    context_effects: np.ndarray  # the main effect of each of `contexts`
    user_ids: pa.Array
    genders: pa.Array

    @classmethod
    def from_snapshot(cls, snapshot: Path, catalog: TrainingCatalog) -> "ImpressionDataset | None":
        """Read the impressions of the places in `catalog`, without named features. Return None if there are none."""
        tables_by_day = _read_daily_examples(snapshot)
        if not tables_by_day:
            return None
        table = pa.concat_tables(tables_by_day.values())
        columns = {name: pc.list_flatten(table[name]) for name in table.column_names}
        shown_places = RaggedHistories.from_ids(table["place_id"], catalog.place_ids)
        rows = ImpressionRows(
            record=shown_places.user_indices,
            place=shown_places.places,
            hour=columns["hour"].to_numpy().astype(np.int32) + 1,
            position=np.minimum(columns["position"].to_numpy(), MAX_POSITION).astype(np.int32) + 1,
            impression_count=columns["shown"].to_numpy(),
            click_count=columns["clicks"].to_numpy(),
            dwell_seconds=columns["seconds"].to_numpy(),
            click_lift=np.zeros(len(shown_places.places), np.float32),
            feature_row=np.zeros(len(shown_places.places), np.int32),
            attribute_row=np.zeros(len(shown_places.places), np.int32),
        ).select_rows(shown_places.places > 0)
        contexts, context_indices = parse_contexts(table)
        info = read_snapshot_info(snapshot)
        contexts, context_indices = remove_outcomes(
            contexts,
            context_indices[shown_places.places > 0],
            [name for name in info.attributes.context_types if name not in info.attributes.context],
            folds=rows.record % 2,
            click_counts=rows.click_count,
            impression_counts=rows.impression_count,
        )

        hour_starts = np.array([_list_hour_starts(day, info.timezone) for day in tables_by_day])
        day_indices = np.arange(len(tables_by_day)).repeat([len(records) for records in tables_by_day.values()])
        times = hour_starts[day_indices[rows.record], rows.hour]

        user_ids = _build_vocabulary(columns["user_id"])
        genders = _build_vocabulary(columns["gender"])
        users = encode_categories(columns["user_id"], user_ids)
        effects = fit_main_effects(
            rows.impression_count,
            rows.click_count,
            confounders=[context_indices, rows.position, users[rows.record]],
            places=rows.place,
            folds=rows.record % FOLD_COUNT,
            place_count=catalog.size,
        )
        return cls(
            history=RaggedHistories.from_ids(table["liked"], catalog.place_ids).to_padded_array(MAX_RECENT_LIKES),
            user_context={
                "region": encode_categories(columns["home_region"], catalog.region_names),
                "user": users,
                "age": np.floor(columns["age"].to_numpy()).astype(np.int32) + 1,
                "gender": encode_categories(columns["gender"], genders),
            },
            subject_indices=encode_categories(columns["asker"], pc.unique(columns["asker"])),
            rows=rows._replace(click_lift=effects.out_of_fold_place_effects),
            click_lifts=effects.place_effects,
            feature_keys=pa.table([columns["user_id"].take(rows.record), times, rows.place], schema=KEY_SCHEMA),
            features=np.empty((1, 0), np.float32),
            attribute_features=np.empty((1, 0), np.float32),
            contexts=contexts,
            context_indices=context_indices,
            context_effects=effects.confounder_effects[0],
            user_ids=user_ids,
            genders=genders,
        )

    def join_features(self, feature_table: ImpressionFeatureTable) -> "ImpressionDataset":
        """Return a copy with the named features in `feature_table`."""
        features, feature_rows = feature_table.look_up(self.feature_keys)
        return replace(self, features=features, rows=self.rows._replace(feature_row=feature_rows))

    def get_features(self, rows: ImpressionRows) -> np.ndarray:
        """Return the input `features` of the signature `score` for each of `rows`."""
        blocks = (self.features[rows.feature_row], self.attribute_features[rows.attribute_row])
        return np.hstack([block.astype(np.float32) for block in blocks])

    def sample_features(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return [count, features]: a sample of the stored values of each feature."""
        blocks = (self.features, self.attribute_features)
        return np.hstack([block[rng.integers(len(block), size=count)].astype(np.float32) for block in blocks])

    def build_context(self, rows: ImpressionRows) -> np.ndarray:
        """Return the input `context` of the signature `score` for each of `rows`."""
        columns = {name: values[rows.record] for name, values in self.user_context.items()} | {"hour": rows.hour}
        return np.column_stack([columns[name] for name in CONTEXT_COLUMNS])

    def get_validation_mask(self) -> np.ndarray:
        """Return whether each record is held out for validation: every second one of the newest records is."""
        record_count = len(self.subject_indices)
        max_window_size = 2 * MAX_VALIDATION_ROWS * record_count // max(1, len(self.rows.record))
        window_size = min(int(VALIDATION_WINDOW_FRACTION * record_count), max_window_size)
        records = np.arange(record_count)
        return (records >= record_count - window_size) & (records % 2 == 1)


def estimate_user_biases(
    user_indices: np.ndarray, rows: ImpressionRows, logits: np.ndarray, user_count: int
) -> np.ndarray:
    """Return each user's logit bias: the log ratio of their observed clicks to the clicks that `logits` predict.

    A gamma prior shrinks the biases towards zero. Its strength is estimated from the overdispersion across users.
    `user_indices` has the user of each row, where 0 is unknown.
    """
    is_known_user = user_indices > 0
    observed_clicks = np.bincount(user_indices, rows.click_count * is_known_user, user_count)
    expected_clicks = np.bincount(user_indices, rows.impression_count * expit(logits) * is_known_user, user_count)
    expected_clicks *= observed_clicks.sum() / max(expected_clicks.sum(), 1e-9)
    excess_variance = np.sum((observed_clicks - expected_clicks) ** 2 - expected_clicks)
    prior_strength = np.sum(expected_clicks**2) / excess_variance if excess_variance > 0 else 1e9
    return np.log((observed_clicks + prior_strength) / (expected_clicks + prior_strength)).astype(np.float32)
