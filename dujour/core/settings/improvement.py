"""The section `improvement`."""

from pydantic import Field

from dujour.core.base_model import FrozenModel


class ImprovementSettings(FrozenModel):
    """Retests, automatic tuning and the global holdout."""

    retest_growth: float = Field(
        0.25,
        gt=0,
        description="A recipe that lost is tested again once the log has gained this fraction of the events of the 90 "
        "days before its loss.",
    )
    tuning_budget: float = Field(
        1800, gt=0, description="The time limit in seconds for all trials of the weekly tuning run."
    )
    holdout: float = Field(
        0,
        ge=0,
        le=0.5,
        description="The fraction of users who always get `popular`, as the control group for the total lift. 0 "
        "disables it.",
    )
