"""The stored results of the A/B gate: statistics, boundaries, decisions and their reasons."""

from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

from pydantic import ConfigDict, Field

from dujour.core.base_model import FrozenModel

Decision = Literal["continue", "promote", "hold", "reject", "invalid"]
GuardrailStatus = Literal["passed", "inconclusive", "failed"]
LiftInterval = tuple[float, float | None]  # An upper limit of None is unbounded.

EXPLORATORY_NOTE = (
    "Exploratory: these intervals are not corrected for multiple comparisons or daily analyses, and decide nothing."
)


class _AliasedModel(FrozenModel):
    """A model whose aliases are its keys in stored files and in JSON output."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class ArmStatistics(_AliasedModel):
    """The statistics of one arm. A response is one unit of the metric, such as a click or a second of dwell time."""

    users: int = 0
    impression_count: Annotated[float, Field(alias="shown")] = 0
    responses: float = 0
    responders: int = 0
    bot_count: Annotated[int, Field(alias="robots")] = 0  # Bots are excluded from the other fields.
    rate: float = 0  # responses per impression or per user, adjusted for the users' pre-period behavior (CUPED)
    variance: float = 0  # of `rate`


class GuardrailResult(FrozenModel):
    """The comparison of a challenger with the champion on one guardrail metric."""

    metric: str
    status: GuardrailStatus
    champion: ArmStatistics
    challenger: ArmStatistics
    z: float | None = None
    lift: float | None = None
    interval: LiftInterval | None = None


class Segment(FrozenModel):
    """The comparison on the deciding metric among the users with one `value` of a dimension."""

    value: str
    champion_users: int
    challenger_users: int
    champion_rate: float
    challenger_rate: float
    lift: float | None = None  # None if the segment has too few responders
    interval: LiftInterval | None = None  # The fixed-horizon interval at the level `alpha`.


class Breakdown(FrozenModel):
    """The results by one dimension, such as "region" or "context.device". They never affect a decision."""

    dimension: str
    segments: list[Segment]
    exploratory: Literal[True] = True


class InterimAnalysis(FrozenModel):
    """One day's comparison of the challenger `arm` with the champion, in a group sequential test."""

    arm: str
    day: int
    decision: Decision
    reason: str
    champion: ArmStatistics
    challenger: ArmStatistics
    promote_above: float
    reject_below: float
    z: float | None = None
    lift: float | None = None  # the difference in `rate`, as a fraction of the champion's
    # The confidence interval of `lift`. Its limits match the two boundaries, so it is valid at whichever analysis ends
    # the experiment.
    interval: LiftInterval | None = None
    guardrails: list[GuardrailResult] = []
    breakdowns: list[Breakdown] = []  # An experiment keeps them only in the newest analysis of each arm.

    @property
    def is_vetoed(self) -> bool:
        return any(guardrail.status == "failed" for guardrail in self.guardrails)


def append_analyses(stored: Sequence[InterimAnalysis], new: Sequence[InterimAnalysis]) -> list[InterimAnalysis]:
    """Return `stored` followed by `new`, without the breakdowns that `new` supersedes."""
    updated_arms = {analysis.arm for analysis in new}
    kept = [analysis.replace(breakdowns=[]) if analysis.arm in updated_arms else analysis for analysis in stored]
    return [*kept, *new]


class LiftEstimate(Protocol):
    @property
    def lift(self) -> float | None: ...

    @property
    def interval(self) -> LiftInterval | None: ...


def format_lift(estimate: LiftEstimate) -> str:
    """Return the lift and its interval, such as "+5.0% (+1.2% to +9.1%)", or "" if there is no estimate."""
    if estimate.lift is None or estimate.interval is None:
        return ""
    lower_bound, upper_bound = estimate.interval
    upper_text = "or more" if upper_bound is None else f"to {upper_bound:+.1%}"
    return f"{estimate.lift:+.1%} ({lower_bound:+.1%} {upper_text})"


class OnlineEvaluation(_AliasedModel):
    """The results of the logged impressions and their feedback, up to the end of a run's day."""

    has_feedback: bool = False
    release: int | None = None  # the champion's release
    collapse: str | None = None  # a summary of the statistics, if that release's response rate has collapsed
    experiment: str | None = None  # the experiment's id, if an interim analysis was due
    interim_analyses: Annotated[list[InterimAnalysis], Field(alias="looks")] = []
    # By role, from Thompson sampling.
    traffic_fractions: Annotated[dict[str, float] | None, Field(alias="shares")] = None
    # The `experiment`, `interim_analyses` and `traffic_fractions` of each scenario's experiment, by scenario.
    scenarios: dict[str, "OnlineEvaluation"] = {}
