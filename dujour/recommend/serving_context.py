"""Everything that a request reads, in one immutable object."""

from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property

import numpy as np

from dujour.core.clock import Clock
from dujour.core.settings import Settings
from dujour.data.journal.base import Journal
from dujour.deployment.assignment import VariantAssignment, assign_variant
from dujour.deployment.state import DeploymentState
from dujour.deployment.variant import Variant, list_variants
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.recommend.catalog import Catalog
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.exclusions import UserExclusions
from dujour.recommend.history_index import HistoryIndexCache
from dujour.recommend.posted_row_cache import PostedRowCache
from dujour.recommend.scenarios import ScenarioIndex
from dujour.recommend.user_embeddings import UserEmbeddingIndex


@dataclass(frozen=True)
class ServingContext:
    """A consistent snapshot of the state, catalog, features and models that serve requests."""

    settings: Settings
    state: DeploymentState
    day: date  # the day of the online features
    catalog: Catalog
    features: OnlineFeatureReader
    journal: Journal
    roles: dict[str, DeployedModel]
    bids: np.ndarray  # one per catalog row, or NaN
    clock: Clock
    user_exclusions: UserExclusions
    posted_rows: PostedRowCache  # It is shared by all contexts, and its users apply as soon as it has read them.
    history_indexes: HistoryIndexCache = field(default_factory=HistoryIndexCache)  # A reload starts with none.

    @cached_property
    def has_ranker(self) -> bool:
        """Whether the model of some role reads features, and so needs each user's visits."""
        return any(model.recommender.ranking_index for model in self.roles.values())

    @cached_property
    def user_columns(self) -> tuple[str, ...]:
        """The users' declared attributes and SQL features that the model of some role reads."""
        return tuple({name for model in self.roles.values() for name in model.recommender.user_columns})

    @cached_property
    def scenario_index(self) -> ScenarioIndex:
        return ScenarioIndex(self.catalog, self.settings.scenarios)

    @cached_property
    def _variants_by_scenario(self) -> dict[str, dict[str, Variant]]:
        return {scenario: list_variants(self.settings, scenario) for scenario in self.state.scenarios}

    def replace_user_exclusions(self, exclusions: UserExclusions) -> "ServingContext":
        """Return a copy with `exclusions`, whose users are also hidden from the indexes of similar users."""
        models_by_role = {
            role: replace(model, user_index=exclude_hidden_users(model.user_index, exclusions))
            for role, model in self.roles.items()
        }
        return replace(self, user_exclusions=exclusions, roles=models_by_role)

    def assign_variant(self, scenario: str, subject_id: str | None) -> VariantAssignment:
        """Return the variant of `scenario` for `subject_id`. With None, it is the one that serves outside a test."""
        if scenario not in self.state.scenarios:
            return VariantAssignment()
        return assign_variant(subject_id, self.state, scenario, self._variants_by_scenario[scenario])


def exclude_hidden_users(
    user_index: UserEmbeddingIndex | None, exclusions: UserExclusions
) -> UserEmbeddingIndex | None:
    return user_index.exclude_users(exclusions.find_hidden_ids(user_index.ids)) if user_index else None
