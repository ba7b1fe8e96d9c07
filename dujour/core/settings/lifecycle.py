"""The sections for the lifecycle of a model: `training`, `experiment`, `watch` and `serving`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dujour.core.base_model import FrozenModel
from dujour.core.settings.field_types import RecipeName, StringList
from dujour.core.settings.metrics import (
    BUILTIN_METRICS,
    MAX_BREAKDOWNS,
    MAX_GUARDRAILS,
    MAX_METRICS,
    CustomMetricName,
    Metric,
    MetricSettings,
)

MAX_CHALLENGERS = 9


class TrainingSettings(FrozenModel):
    """The recipes that are trained daily, and their limits."""

    recipes: list[RecipeName] = Field(
        ["bert", "youtube", "ranker"],
        description="The recipes that are trained daily, in addition to `popular`. recipes/NAME.toml adds or "
        "overrides a recipe.",
    )
    similar: RecipeName = Field(
        "bert", description="The recipe that provides similar users, similar places and published embeddings."
    )
    budget: float = Field(
        0,
        ge=0,
        description="The time limit in seconds for training one recipe. With 0, only early stopping and the step "
        "limit apply.",
    )
    seed: int = Field(
        0, ge=0, lt=2**31, description="The random seed for training and for the offline gate's user sample."
    )


class ExperimentSettings(FrozenModel):
    """The design of A/B tests. A running test stores its own copy."""

    metric: str = Field(
        "clicks",
        description='The metric that decides an A/B test: "clicks", "conversions", "time", "follows" or one of '
        "`metrics`.",
    )
    metrics: dict[CustomMetricName, MetricSettings] = Field(
        {},
        max_length=MAX_METRICS,
        description='Custom metrics by name, such as {revenue = {event = "conversion", value = "order_value", '
        'per = "user"}}.',
    )
    guardrails: StringList = Field(
        [], max_length=MAX_GUARDRAILS, description="The metrics that veto a challenger that significantly harms them."
    )
    guardrail_margin: float = Field(
        0.01, ge=0, lt=1, description="The relative loss in a guardrail that is tolerated: the non-inferiority margin."
    )
    breakdowns: StringList = Field(
        [],
        max_length=MAX_BREAKDOWNS,
        description='The dimensions of the exploratory results: "new_or_returning", "region", "user.NAME" or '
        '"context.NAME". If empty, the first two and the category, boolean and number attributes.',
    )
    window_hours: float = Field(
        0,
        ge=0,
        le=24 * 365,
        description="The attribution window after a list is served, in hours. 0 means a day, or a week for "
        "conversions.",
    )
    days: int = Field(14, ge=1, description="The planned duration of an A/B test, in days.")
    share: float = Field(
        0.5, gt=0, lt=1, description="A challenger's fraction of the users in its arm and the champion's."
    )
    ramp: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        [0.2, 0.5],
        description="The fraction of users enrolled on each of a test's first days. All users are enrolled after "
        "those.",
    )
    challengers: int = Field(1, ge=1, le=MAX_CHALLENGERS, description="The maximum number of challengers in one test.")
    alpha: float = Field(
        0.05,
        gt=0,
        lt=0.5,
        description="The significance level: the maximum probability of promoting a challenger that is no better.",
    )
    min_users: int = Field(100, ge=2, description="The minimum number of users in each arm for a decision.")
    min_days: int = Field(
        7, ge=1, description="The minimum number of days before a promotion, capped at the planned duration."
    )
    screen_days: int = Field(
        0,
        ge=0,
        description="The maximum duration in days of the interleaving pre-test that selects the challenger. 0 "
        "disables it.",
    )
    thompson: bool = Field(
        False,
        description="Whether Thompson sampling allocates traffic, with no final decision, until `dujour experiment "
        "stop`.",
    )
    approval: bool = Field(
        False, description="Whether a winner waits for manual approval, in Airflow or by `dujour experiment approve`."
    )
    expect_feedback: bool = Field(
        False,
        description="Whether `popular` starts as champion and A/B tests begin on the first day, without waiting for "
        "the first click.",
    )

    @model_validator(mode="after")
    def _validate_metric_names(self) -> Self:
        valid_names = [*BUILTIN_METRICS, *self.metrics]
        for key, name in [("metric", self.metric), *(("guardrails", name) for name in self.guardrails)]:
            if name not in valid_names:
                raise ValueError(
                    f"`{key}` names {name!r}; define it under [experiment.metrics], or use one of "
                    f"{', '.join(valid_names)}"
                )
        if self.get_metric().lower_is_better:
            raise ValueError(f"`metric` is {self.metric!r}, which has `lower_is_better`; only a guardrail may have it")
        return self

    @model_validator(mode="after")
    def _validate_guardrails(self) -> Self:
        for name in self.guardrails:
            if name == self.metric or self.guardrails.count(name) > 1:
                raise ValueError(f"{name!r} is repeated in `metric` and `guardrails`; remove it from `guardrails` once")
            if "follows" in (name, self.metric) and not self.get_metric(name).is_per_user:
                raise ValueError(
                    f"the guardrail {name!r} and the metric {self.metric!r} measure different lists, of users and of "
                    'places; define a guardrail with per = "user" instead'
                )
        if self.thompson and self.guardrails:
            raise ValueError(
                "Thompson sampling makes no decision that a guardrail could veto; run an A/B test, or remove "
                "`guardrails`"
            )
        return self

    def get_metric(self, name: str | None = None) -> Metric:
        """Return the built-in or custom metric `name`, or by default the one that decides the test."""
        name = name or self.metric
        return Metric(name, self.metrics.get(name))

    @property
    def role(self) -> Literal["champion", "similar"]:
        """The role that challengers compete for: "similar" if `metric` is "follows", and otherwise "champion"."""
        return "similar" if self.metric == "follows" else "champion"

    def get_enrolled_fraction(self, day: int) -> float:
        """Return the fraction of users enrolled on the test's 1-based `day`. It never decreases as `day` increases."""
        return max(self.ramp[:day]) if day <= len(self.ramp) else 1


class WatchSettings(FrozenModel):
    """Automatic rollback and notifications."""

    holdback: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="The fraction of users who stay on the previous release for a day, as the control group for a "
        "refresh.",
    )
    latency_ms: float = Field(
        250,
        gt=0,
        description="The latency per list, in milliseconds, above which a consistently slow release is rolled back or "
        "stopped.",
    )
    webhook: str = Field(
        "",
        pattern=r"^$|^https?://\S+$",
        description="The URL that is notified of promotions, rollbacks, stopped tests, approvals and alerts.",
    )


class ServingSettings(FrozenModel):
    """The API server."""

    min_neighbour_likes: int = Field(
        3, ge=1, description="The minimum number of likes for a user to be returned as a similar user."
    )
    barred_categories: StringList = Field([], description="The denylisted categories, whose places are never returned.")
    deadline_ms: float = Field(
        300,
        gt=0,
        description="The timeout in milliseconds for each call that a request makes to the online store, the model "
        "server or the journal.",
    )
    model_server: str = Field(
        "",
        description='The gRPC address of TensorFlow Serving, such as "127.0.0.1:8500". If empty, the API runs the '
        "models.",
    )
    model_server_path: str = Field(
        "", description="The path of store/releases as TensorFlow Serving sees it. If empty, it is the same path."
    )
    hosts: StringList = Field(
        [],
        description="The host names that the API accepts in the Host header, in addition to localhost and its own "
        "address.",
    )
