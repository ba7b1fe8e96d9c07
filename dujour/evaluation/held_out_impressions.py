"""Scores a model on the impressions after the offline gate's cutoff date, by per-user AUC."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.group_auc import compute_user_aucs
from dujour.core.settings import Settings
from dujour.data.journal.interactions import Interaction
from dujour.ranking.history import UserHistory, list_history_columns
from dujour.recommend.candidates import RequestContext
from dujour.recommend.catalog import Catalog
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import score_places
from dujour.recommend.user_context import build_history
from dujour.snapshot.example_reader import parse_contexts, read_examples
from dujour.snapshot.example_schema import MAX_POSITION

MAX_USER_COUNT = 5000
MAX_CLICK_WEIGHT = 10
PROPENSITY_ITERATIONS = 50
_REQUEST_KEY = ["record", "hour", "context"]


def _flatten_impressions(records: pa.Table) -> pd.DataFrame:
    """Return one row per impression, with the index of its `record` and a code for its `user`."""
    column_names = ("place_id", "hour", "position", "shown", "clicks")
    impressions = pa.table({name: pc.list_flatten(records[name]) for name in column_names}).to_pandas()
    # Not `pd.factorize`, which truncates a string at the NUL character that starts every session key.
    user_codes = pc.list_flatten(records["asker"]).combine_chunks().dictionary_encode().indices.to_numpy()
    impressions["record"] = pc.list_parent_indices(records["place_id"]).to_numpy()
    impressions["user"] = user_codes[impressions["record"]]
    return impressions


def _estimate_click_weights(impressions: pd.DataFrame) -> np.ndarray:
    """Return each row's inverse propensity, from the model `click rate = position effect * place effect`.

    Without these weights, the model that ordered the logged lists would get the credit for position bias.
    """
    positions, _ = pd.factorize(impressions["position"].clip(upper=MAX_POSITION))
    places, _ = pd.factorize(impressions["place_id"])
    impression_counts = impressions["shown"].to_numpy()
    click_counts = impressions["clicks"].to_numpy()
    click_rate = (click_counts.sum() + 1) / (impression_counts.sum() + 1)

    def fit_effects(groups: np.ndarray, other_effects: np.ndarray) -> np.ndarray:
        expected_counts = np.bincount(groups, impression_counts * click_rate * other_effects)
        return np.asarray((np.bincount(groups, click_counts) + 1) / (expected_counts + 1))[groups]

    place_effects = np.ones(len(impressions))
    for _ in range(PROPENSITY_ITERATIONS):
        position_effects = fit_effects(positions, place_effects)
        place_effects = fit_effects(places, position_effects)
    return np.minimum(1 / position_effects, MAX_CLICK_WEIGHT)


def _build_request_context(record: dict[str, list], hour: int) -> RequestContext:
    """Convert an example record, in which a missing value is an empty string or a negative age."""
    [age] = record["age"]
    history = UserHistory(
        liked=record["liked"],
        seen=record["liked"],
        home_region=record["home_region"][0] or None,
        age=None if age < 0 else age,
        gender=record["gender"][0] or None,
    )
    return RequestContext(history, user_id=record["user_id"][0] or None, hour=None if hour < 0 else hour)


def _group_interactions(events: pa.Table) -> dict[str, list[Interaction]]:
    """Return each user's rows of `events`, in the same order."""
    interactions: dict[str, list[Interaction]] = {}
    for event in events.to_pylist():
        interaction = Interaction(event["place_id"], event["event"], event["rating"], event["occurred_at"])
        interactions.setdefault(event["user_id"], []).append(interaction)
    return interactions


@dataclass(frozen=True)
class HeldOutImpressions:
    """The impressions of users who have both a click and a non-click, with their features as of the day before."""

    catalog: Catalog
    requests: list[RequestContext]  # each is a user in one hour of one day, with one request context
    request_days: list[str]  # the ISO date of each request, which is the name of its file
    impressions: pd.DataFrame  # sorted by `request`, which indexes `requests`

    @classmethod
    def from_files(cls, files: Sequence[Path], catalog: Catalog, seed: int) -> "HeldOutImpressions | None":
        """Read the example `files`, excluding the barred places of `catalog`. Return None if no user is scorable."""
        daily_records = []
        for path in files:
            table = read_examples([path])
            if table is not None:
                daily_records.append(table.append_column("day", pa.repeat(path.stem, len(table))))
        if not daily_records:
            return None
        records = pa.concat_tables(daily_records)
        impressions = _flatten_impressions(records)
        contexts, impressions["context"] = parse_contexts(records)
        impressions["weight"] = _estimate_click_weights(impressions)
        barred_ids = catalog.features["place_id"].filter(catalog.exclusions.is_barred).to_pylist()
        impressions = impressions[~impressions["place_id"].isin(barred_ids)]

        totals = impressions.groupby("user")[["shown", "clicks"]].sum()
        scorable_users = totals.index[(totals["clicks"] > 0) & (totals["clicks"] < totals["shown"])]
        if scorable_users.empty:
            return None
        sampled_users = np.random.default_rng(seed).permutation(scorable_users)[:MAX_USER_COUNT]
        impressions = impressions[impressions["user"].isin(sampled_users)].sort_values(_REQUEST_KEY)
        impressions["request"] = impressions.groupby(_REQUEST_KEY).ngroup()

        requests = impressions.drop_duplicates("request")
        request_records = records.select(["day", "user_id", "liked", "home_region", "age", "gender"])
        request_records = request_records.take(requests["record"].to_numpy())
        request_contexts = [
            _build_request_context(record, hour)._replace(context=contexts[context_index])
            for record, hour, context_index in zip(
                request_records.to_pylist(), requests["hour"].tolist(), requests["context"].tolist(), strict=True
            )
        ]
        return cls(catalog, request_contexts, request_records["day"].to_pylist(), impressions)

    def replay_histories(self, users: pa.Table, events: pa.Table, settings: Settings) -> "HeldOutImpressions":
        """Return a copy in which each request is at the start of its hour, with the user's history at that time.

        A ranker's features need both. A session, or a user in neither table, keeps the history of the example record.

        Args:
            users: The user features at the cutoff: `user_id` and the result of `list_history_columns`.
            events: The events since the cutoff, in the format of `snapshot.layout.EVENTS_FILE`.
            settings: The time zone and the settings of a history.
        """
        user_ids = pa.array({request.user_id for request in self.requests if request.user_id}, pa.string())
        users = users.select(["user_id", *list_history_columns(users.column_names)]).filter(
            pc.is_in(users["user_id"], user_ids)
        )
        features_by_user = {row["user_id"]: row for row in users.to_pylist()}
        interactions_by_user = _group_interactions(events.filter(pc.is_in(events["user_id"], user_ids)))
        zone = ZoneInfo(settings.logs.timezone)
        requests = []
        for request, day in zip(self.requests, self.request_days, strict=True):
            start_time = datetime.combine(date.fromisoformat(day), time(request.hour or 0), zone).timestamp()
            features = features_by_user.get(request.user_id, {})
            interactions = interactions_by_user.get(request.user_id or "", [])
            history = request.history
            if features or interactions:
                earlier_count = bisect_left(interactions, start_time, key=lambda interaction: interaction.timestamp)
                history = build_history(self.catalog, settings, features, interactions[:earlier_count])
            requests.append(request._replace(history=history, time=None if request.hour is None else start_time))
        return replace(self, requests=requests)

    def _predict_scores(self, recommender: Recommender) -> np.ndarray:
        """Return a score per impression. A place that the model cannot score gets the median."""
        rows = self.impressions["place_id"].map(recommender.catalog.rows)
        request_starts = np.flatnonzero(np.diff(self.impressions["request"])) + 1
        rows_by_request = np.split(rows.fillna(0).to_numpy(np.int64), request_starts)
        scores = np.concatenate(list(score_places(recommender, self.requests, rows_by_request)))
        is_scored = rows.notna().to_numpy() & ~np.isnan(scores)
        return np.where(is_scored, scores, np.median(scores[is_scored]) if is_scored.any() else 0)

    def compute_user_aucs(self, recommender: Recommender) -> np.ndarray:
        """Return one value per user, in the same order for every model. Their mean is the position-debiased AUC."""
        return self.evaluate_scores(self._predict_scores(recommender))

    def evaluate_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the position-debiased AUC per user of `scores`, which has one value per row of `impressions`."""
        users = self.impressions["user"].to_numpy()
        click_counts = self.impressions["clicks"].to_numpy()
        non_click_counts = self.impressions["shown"].to_numpy() - click_counts
        weighted_clicks = click_counts * self.impressions["weight"].to_numpy()
        aucs = compute_user_aucs(users, scores, weighted_clicks, weighted_clicks + non_click_counts)
        # A user's AUC is normalized by their own clicks, which cancels their mean weight, so that is applied again.
        _, user_indices = np.unique(users, return_inverse=True)
        user_weights = np.bincount(user_indices, weighted_clicks) / np.bincount(user_indices, click_counts)
        return np.asarray(0.5 + (aucs - 0.5) * user_weights / user_weights.mean())
