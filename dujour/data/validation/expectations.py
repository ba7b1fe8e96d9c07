"""dujour's own Great Expectations suites."""

from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple

import pandas as pd

from dujour.core.schema import EVENT_KINDS, SCHEMA
from dujour.core.settings import Settings
from dujour.data.validation.daily_statistics import DailyStatistics
from dujour.data.validation.suite_runner import SuiteRunner, import_great_expectations


class Finding(NamedTuple):
    """A failed check. A `critical` one fails its day, and any other is a warning."""

    check: str
    critical: bool
    text: str


class _Threshold(NamedTuple):
    check: str
    critical: bool
    bounds: dict[str, float]
    text: str


def _build_thresholds(settings: Settings) -> dict[str, _Threshold]:
    """Return the threshold of each checked field of DailyStatistics."""
    max_quarantined = settings.checks.max_quarantined
    return {
        "event_count": _Threshold("empty", True, {"min_value": 1}, "it has no events"),
        "quarantined_fraction": _Threshold(
            "quarantined",
            True,
            {"max_value": max_quarantined},
            "{quarantined_fraction:.0%} of its rows are quarantined",
        ),
        "volume_distance": _Threshold(
            "volume",
            True,
            {"max_value": 1},
            "it has {event_count:,} events, where about {expected_event_count:,.0f} are expected",
        ),
        "unknown_place_fraction": _Threshold(
            "unknown_places",
            False,
            {"max_value": 0.2},
            "{unknown_place_fraction:.0%} of its events are at places that the places table lacks",
        ),
        "event_kind_shift": _Threshold(
            "mix", False, {"max_value": 0.3}, "its distribution of event types has shifted by {event_kind_shift:.0%}"
        ),
        "rated_shift": _Threshold(
            "ratings", False, {"max_value": 0.3}, "its fraction of rated events has shifted by {rated_shift:.0%}"
        ),
        "attribute_loss": _Threshold(
            "attributes",
            False,
            {"max_value": 0.5},
            "it has {attribute_loss:.0%} fewer values of the attribute {lost_attribute} than expected",
        ),
    }


def _build_expectations(suite: list[tuple[str, dict[str, Any]]]) -> list[Any]:
    """Return an Expectation for each class name with its keyword arguments."""
    expectation_classes = import_great_expectations().expectations
    return [getattr(expectation_classes, class_name)(**arguments) for class_name, arguments in suite]


def validate_statistics(
    runner: SuiteRunner, statistics_by_day: Mapping[date, DailyStatistics], settings: Settings
) -> dict[date, list[Finding]]:
    """Return each day's findings. Each day is one row, so that years of history need only one validation run."""
    days = list(statistics_by_day)
    thresholds = _build_thresholds(settings)
    suite = [
        (
            "ExpectColumnValuesToBeBetween",
            {"column": name, "severity": "critical" if threshold.critical else "warning", **threshold.bounds},
        )
        for name, threshold in thresholds.items()
    ]
    findings: dict[date, list[Finding]] = {day: [] for day in days}
    frame = pd.DataFrame(statistics_by_day.values())
    for result in runner.run_suite("dujour_daily_statistics", _build_expectations(suite), frame, "days", "COMPLETE"):
        threshold = thresholds[result.expectation_config.kwargs["column"]]
        failed_indices = result.result.get("unexpected_index_list")
        if not failed_indices:
            for day in days:
                findings[day].append(Finding(threshold.check, True, f"the {threshold.check} check raised an error"))
            continue
        for index in failed_indices:
            day = days[index]
            text = threshold.text.format(**statistics_by_day[day]._asdict())
            findings[day].append(Finding(threshold.check, threshold.critical, text))
    return findings


def validate_rows(runner: SuiteRunner, rows: Any, settings: Settings) -> list[Finding]:
    """Check the schema, nulls and value ranges of one day's stored `rows` under the current `settings`."""
    min_rating, max_rating = settings.logs.rating_scale
    suite: list[tuple[str, dict[str, Any]]] = [
        ("ExpectTableColumnsToMatchSet", {"column_set": list(SCHEMA.events.names), "exact_match": False}),
        ("ExpectColumnValuesToNotBeNull", {"column": "timestamp"}),
        ("ExpectColumnValuesToNotBeNull", {"column": "event"}),
        ("ExpectColumnValuesToBeInSet", {"column": "event", "value_set": list(EVENT_KINDS)}),
        ("ExpectColumnValuesToBeBetween", {"column": "rating", "min_value": min_rating, "max_value": max_rating}),
        ("ExpectColumnValuesToBeBetween", {"column": "dwell_seconds", "min_value": 0}),
    ]
    results = runner.run_suite("dujour_events", _build_expectations(suite), rows, "events", "BOOLEAN_ONLY")
    configs = [result.expectation_config for result in results]
    failures = [(config.kwargs.get("column", "schema"), config.type) for config in configs]
    return [Finding(name, True, f"its {name} fails {expectation_type}") for name, expectation_type in failures]
