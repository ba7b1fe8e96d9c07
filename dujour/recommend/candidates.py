"""The values that pass between the stages of the request path. A place is addressed by its catalog row."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import repeat
from typing import NamedTuple

import numpy as np

from dujour.core.array_utils import EMPTY_INDICES
from dujour.core.context_values import ContextValue
from dujour.core.geography import Point
from dujour.ranking.history import UserHistory
from dujour.ranking.model_inputs import UserContext
from dujour.ranking.query import RankingQuery
from dujour.recommend.auction import Auction
from dujour.recommend.row_sets import RowSet, find_members, unite_rows
from dujour.registry.artifacts import ScoreType


class SourceName(StrEnum):
    """The candidate sources of the request path itself. A ranker's own sources are named in its `model.json`."""

    BOOSTED = "boosted"  # the most popular places that a scenario's boosts raise
    EXPLORATION = "exploration"
    MODEL = "model"  # the vector search of a release that does not name its sources
    NEARBY = "nearby"
    PINNED = "pinned"
    POPULAR = "popular"
    REQUESTED = "requested"  # the request's `allow` or `place_ids`
    VISITED = "visited"


class CandidateScope(NamedTuple):
    """The constraints that a request puts on its candidates."""

    allowed_rows: RowSet | None = None  # None allows every row. Ineligible rows are never returned, even if here.
    excluded_rows: np.ndarray = EMPTY_INDICES  # in ascending order
    # Set if `allowed_rows` comes from an explicit list of places, all of which are then candidates for a ranker.
    source_name: SourceName | None = None

    def build_mask(self, rows: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` may be listed. `is_eligible` is the catalog's mask."""
        mask = is_eligible[rows] & ~find_members(rows, self.excluded_rows)
        return np.asarray(mask if self.allowed_rows is None else mask & self.allowed_rows.contains_rows(rows))

    def exclude_rows(self, rows: np.ndarray) -> "CandidateScope":
        """Return a copy that also excludes `rows`."""
        return self._replace(excluded_rows=unite_rows([self.excluded_rows, rows]))


class ListAdjustments(NamedTuple):
    """What a scenario changes for individual places in one request."""

    boost_factors: np.ndarray | None = None  # by catalog row
    boosted_rows: RowSet | None = None  # the rows that the request's filters allow, and whose factor exceeds 1
    fatigue_factors: Mapping[int, float] = {}  # by catalog row
    pinned_rows: Sequence[int] = ()

    def compute_factors(self, rows: np.ndarray) -> np.ndarray:
        """Return the product of the boosts and the fatigue of each of `rows`."""
        factors = np.ones(len(rows)) if self.boost_factors is None else self.boost_factors[rows]
        if self.fatigue_factors:
            factors *= np.fromiter(map(self.fatigue_factors.get, rows.tolist(), repeat(1.0)), np.float64, len(rows))
        return factors


class RequestContext(NamedTuple):
    """The user and the circumstances that one list is for."""

    history: UserHistory = UserHistory()
    scope: CandidateScope = CandidateScope()
    user_id: str | None = None
    time: float | None = None  # in epoch seconds, or None for a list that is not for a particular time of day
    hour: int | None = None  # of `time`, in the workspace's time zone
    point: Point | None = None  # the user's position
    context: Mapping[str, ContextValue] = {}  # the event attributes that the request has values for
    adjustments: ListAdjustments = ListAdjustments()

    @property
    def model_inputs(self) -> UserContext:
        """The values that the model's signatures read."""
        return UserContext.from_history(self.history, self.user_id, self.hour, self.time)


class SourceResult(NamedTuple):
    """The rows that one candidate source proposes, best first."""

    rows: np.ndarray
    scores: np.ndarray | None = None  # None for a source that gives only an order


def merge_source_rows(sources: Mapping[str, SourceResult]) -> np.ndarray:
    """Return the distinct rows of `sources`, in ascending order."""
    return unite_rows(source.rows for source in sources.values())


def add_source(sources: dict[str, SourceResult], name: str, source: SourceResult) -> None:
    """Add `source` to `sources`. If that has `name` already, the rows of both are kept, without scores."""
    sources[name] = SourceResult(np.append(sources[name].rows, source.rows)) if name in sources else source


class Candidates(NamedTuple):
    """The candidates of one request. From the stage `rank` on, they are in rank order."""

    rows: np.ndarray  # distinct
    scores: np.ndarray  # one per row; zeros until they are ranked if `needs_second_stage` is set
    sources: Mapping[str, SourceResult]  # by name; a row may be in several, and they keep the rows that are dropped
    from_model: bool  # False if the model cannot serve the request, so that the list is the popularity fallback
    score_type: ScoreType = "order"
    needs_second_stage: bool = False
    is_filtered: bool = False  # whether the filter was pushed down into every source
    ranking_query: RankingQuery | None = None  # set if the release is a ranker that reads features
    auction: Auction | None = None

    def select_rows(self, indices: np.ndarray) -> "Candidates":
        """Return the candidates at `indices`, which is an array of indices or a boolean mask."""
        return self._replace(rows=self.rows[indices], scores=self.scores[indices])


NO_CANDIDATES = Candidates(EMPTY_INDICES, np.empty(0), {}, from_model=False, is_filtered=True)
