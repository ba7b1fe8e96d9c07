"""Per-user impression and response counts, from the event log, an external file or a simulation."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class UserTotals(NamedTuple):
    """Three matrices of shape [arm, user]. The champion is row 0."""

    days: np.ndarray  # the number of days with an impression
    impressions: np.ndarray
    responses: np.ndarray


@dataclass(frozen=True)
class Observations:
    """Columns with one row per user, arm and day that has an impression or a response.

    `user` is a zero-based index, and `arm` is an index into `arms`. `guardrail_responses` has, by the name of each
    guardrail, the column that replaces `responses` for it.
    """

    arms: Sequence[str]
    user: np.ndarray
    arm: np.ndarray
    day: np.ndarray
    impressions: np.ndarray
    responses: np.ndarray
    guardrail_responses: Mapping[str, np.ndarray] = field(default_factory=dict)

    def replace(self, **columns: Any) -> "Observations":
        """Return a copy with `columns` replaced."""
        return dataclasses.replace(self, **columns)

    def select_rows(self, rows: np.ndarray) -> "Observations":
        """Return the subset that `rows` selects, as a boolean mask or an array of indices."""
        user, arm, day, impressions, responses = (
            column[rows] for column in (self.user, self.arm, self.day, self.impressions, self.responses)
        )
        guardrail_responses = {name: column[rows] for name, column in self.guardrail_responses.items()}
        return Observations(self.arms, user, arm, day, impressions, responses, guardrail_responses)

    @property
    def user_count(self) -> int:
        return int(self.user.max(initial=-1)) + 1

    def sum_by_user(self, min_user_count: int = 0) -> UserTotals:
        """Return the totals over all days, padded with zeros to at least `min_user_count` columns."""
        arm_count = len(self.arms)
        user_count = max(min_user_count, self.user_count)
        cell_indices = self.arm.astype(np.int64) * user_count + self.user

        def sum_cells(weights: np.ndarray) -> np.ndarray:
            return np.bincount(cell_indices, weights, arm_count * user_count).reshape(arm_count, user_count)

        return UserTotals(sum_cells(self.impressions > 0), sum_cells(self.impressions), sum_cells(self.responses))

    def iter_cumulative_totals(self) -> Iterator[tuple[int, UserTotals]]:
        """Yield each day that has rows, in ascending order, with the totals up to the end of that day."""
        user_count = self.user_count
        order = np.argsort(self.day, kind="stable")
        days, start_indices = np.unique(self.day[order], return_index=True)
        cumulative_totals = self.select_rows(order[:0]).sum_by_user(user_count)
        for day, rows in zip(days.tolist(), np.split(order, start_indices[1:]), strict=False):
            day_totals = self.select_rows(rows).sum_by_user(user_count)
            cumulative_totals = UserTotals(*map(np.add, cumulative_totals, day_totals))
            yield day, cumulative_totals

    def normalize_daily_rates(self) -> "Observations":
        """Rescale the responses so that every day has the overall rate.

        An arm then gains nothing from having had more traffic on days with a high rate.
        """
        _, day_indices = np.unique(self.day, return_inverse=True)
        daily_rates = np.bincount(day_indices, self.responses) / np.bincount(day_indices, self.impressions)
        overall_rate = self.responses.sum() / max(1, self.impressions.sum())
        divisors = np.where(daily_rates > 0, daily_rates, 1)[day_indices]
        return self.replace(responses=self.responses * overall_rate / divisors)
