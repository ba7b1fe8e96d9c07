"""An alert: a code with parameters. `alert_text` renders it."""

from enum import StrEnum, auto
from typing import Any

from dujour.core.base_model import FrozenModel, compute_digest


class AlertCode(StrEnum):
    """The kind of a problem. The value is the `code` of the JSON output, the webhook and Prometheus."""

    RECORD_UNREADABLE = auto()
    ONLINE_STORE_EMPTY = auto()
    ONLINE_STORE_UNREACHABLE = auto()
    RELEASE_NOT_LOADED = auto()
    STALE_DAY = auto()
    RUN_TIMED_OUT = auto()
    RUN_KILLED = auto()
    RUN_STALLED = auto()
    STEP_FAILED = auto()
    TUNING_FAILED = auto()
    DAY_REJECTED = auto()
    DAY_NOT_RUN = auto()
    TABLE_HELD = auto()
    ROLLED_BACK = auto()
    REFRESH_BLOCKED = auto()
    APPROVAL_PENDING = auto()
    EXPERIMENT_SUSPENDED = auto()
    VARIANT_MISSING = auto()
    WEBHOOK_FAILING = auto()
    CLICK_RATE_DROP = auto()
    EMPTY_LISTS = auto()
    SHORT_LISTS = auto()
    FALLBACK_RISE = auto()
    FAILURE_FALLBACKS = auto()
    COVERAGE_DROP = auto()
    SCORE_DRIFT = auto()
    FEATURE_DRIFT = auto()

    @property
    def severity(self) -> str:
        """The severity label: `critical` for an outage, and otherwise `warning`."""
        return "critical" if self in _CRITICAL_CODES else "warning"


_CRITICAL_CODES = {
    AlertCode.RECORD_UNREADABLE,
    AlertCode.ONLINE_STORE_EMPTY,
    AlertCode.ONLINE_STORE_UNREACHABLE,
    AlertCode.RELEASE_NOT_LOADED,
}


class Alert(FrozenModel):
    """One occurrence of a problem.

    Attributes:
        code: The kind of the problem.
        occurrence: Distinguishes it from other occurrences of `code`. It is constant while the problem lasts.
        scenario: The scenario that it affects, if it is limited to one.
        parameters: The values that its text and remedy refer to.
        detail: An error message. It may quote the user's data, so it is not sent to the webhook.
    """

    code: AlertCode
    occurrence: str
    scenario: str | None = None
    parameters: dict[str, Any] = {}
    detail: str = ""

    @property
    def id(self) -> str:
        return f"{self.code}-{compute_digest([self.occurrence, self.scenario])}"


def create_alert(
    code: AlertCode, occurrence: object, scenario: str | None = None, detail: str = "", **parameters: Any
) -> Alert:
    return Alert(code=code, occurrence=str(occurrence), scenario=scenario, parameters=parameters, detail=detail)
