"""The metrics of A/B tests: the tables `[experiment.metrics.NAME]`, and the built-in metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dujour.core.base_model import FrozenModel
from dujour.core.columns import AttributeType
from dujour.core.schema import EventKind
from dujour.core.settings.attributes import AttributeSettings

MAX_METRICS = 50
MAX_GUARDRAILS = 10
MAX_BREAKDOWNS = 12

OWN_VALUE_COLUMNS = ("rating", "dwell_seconds")

USER_TYPE_DIMENSION = "new_or_returning"
REGION_DIMENSION = "region"
OWN_USER_TYPES = {"gender": AttributeType.CATEGORY, "age": AttributeType.NUMBER}

# The name of each built-in metric -> its label, and the format string for a value.
BUILTIN_METRICS = {
    "clicks": ("click rate", "{:.2%}"),
    "conversions": ("conversion rate", "{:.2%}"),
    "time": ("dwell time per impression", "{:.2f} s"),
    "follows": ("follow rate", "{:.2%}"),
}


def _reject_builtin_name(name: str) -> str:
    if name in BUILTIN_METRICS:
        raise ValueError(f"{name!r} is a built-in metric; choose another name, such as {name}_per_user")
    return name


CustomMetricName = Annotated[
    str, Field(pattern=r"^[a-z](_?[a-z0-9])*$", max_length=64), AfterValidator(_reject_builtin_name)
]


class MetricSettings(FrozenModel):
    """The definition of a custom metric: the count of events, or the sum of their `value`."""

    event: Annotated[
        list[EventKind],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1),
    ]
    value: str = ""  # A numeric column of events. If it is empty, each event counts as 1.
    per: Literal["user", "impression"] = "user"
    cap_quantile: float = Field(0.99, ge=0.5, le=1)  # of the nonzero per-user totals, pooled over the arms
    lower_is_better: bool = False

    @model_validator(mode="after")
    def _validate_follow_unit(self) -> Self:
        if "follow" in self.event and self.per == "impression":
            raise ValueError(
                'a "follow" has no place impression; set per = "user", or use the built-in metric "follows"'
            )
        return self


@dataclass(frozen=True)
class Metric:
    """A metric's name, with its `definition` if it is a custom metric."""

    name: str
    definition: MetricSettings | None = None

    @property
    def is_per_user(self) -> bool:
        return self.definition is not None and self.definition.per == "user"

    @property
    def lower_is_better(self) -> bool:
        return self.definition is not None and self.definition.lower_is_better

    @property
    def label(self) -> str:
        """The name of the rate in messages, such as "click rate" or "revenue per user"."""
        if self.definition is None:
            return BUILTIN_METRICS[self.name][0]
        unit = f"per {self.definition.per}"
        return f"{self.name.replace('_', ' ').removesuffix(f' {unit}')} {unit}"

    def format_rate(self, rate: float) -> str:
        """Return `rate` as text. A custom metric has two decimals from 1, and three significant digits below it."""
        if self.definition is None:
            return BUILTIN_METRICS[self.name][1].format(rate)
        return f"{rate:,.2f}" if abs(rate) >= 1 else f"{rate:.3g}"


def validate_attribute_references(
    metrics: Mapping[str, MetricSettings], dimensions: list[str], attributes: AttributeSettings
) -> None:
    """Raise ValueError if a `value` in `metrics`, or one of `dimensions`, is not in `attributes`."""
    for name, definition in metrics.items():
        value = definition.value
        if value and value not in OWN_VALUE_COLUMNS and attributes.events.get(value) is not AttributeType.NUMBER:
            raise ValueError(
                f'experiment.metrics.{name}.value is {value!r}; declare it as a "number" under [attributes.events]'
            )
    valid_dimensions = [
        USER_TYPE_DIMENSION,
        REGION_DIMENSION,
        *(f"user.{name}" for name in attributes.users | OWN_USER_TYPES),
        *(f"context.{name}" for name in attributes.context_types),
    ]
    for dimension in dimensions:
        if dimension not in valid_dimensions:
            raise ValueError(
                f"experiment.breakdowns lists {dimension!r}; declare the attribute, or use one of "
                f"{', '.join(valid_dimensions)}"
            )
