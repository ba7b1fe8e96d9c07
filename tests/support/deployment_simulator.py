"""Simulates daily runs on a deployment state in memory, without training."""

import itertools
from datetime import UTC, datetime

from dujour.core.experiment_results import ArmStatistics, InterimAnalysis, OnlineEvaluation
from dujour.core.settings import ExperimentSettings, Settings
from dujour.deployment.assignment import assign_arm
from dujour.deployment.promotion_policy import DailyRunContext, apply_daily_run, create_arm
from dujour.deployment.state import DeploymentState
from dujour.registry.recipes import Recipe
from dujour.registry.releases import USER_VECTORS_FILE, Manifest, OfflineGateResult
from tests.support.helpers import get_day

NOW = datetime(2026, 4, 1, tzinfo=UTC)


class DeploymentSimulator:
    """Simulates daily runs. A recipe significantly beats another if its score is more than 0.1 higher."""

    def __init__(self, **experiment_config):
        self.state = DeploymentState()
        self.settings = Settings(experiment=ExperimentSettings(**experiment_config))
        self.release_numbers = itertools.count(1)
        self.day_offsets = itertools.count()
        self.event_counts = {}  # by day. It is empty unless a test fills it, so no loss expires.
        self.superseded_names = {}  # a ranker's name -> the names of the sources that it supersedes
        self.recipes = {name: Recipe(name=name, model=name) for name in ("popular", "bert", "youtube")}

    def _build_analyses(self, decisions, day):
        """Return an analysis for each active challenger from the space-separated `decisions`, with increasing rates."""
        experiment = self.state.running_experiment
        return [
            InterimAnalysis(
                arm=arm,
                decision=decision,
                reason="",
                day=(day - experiment.pre_period_end).days,
                z=rate,
                champion=ArmStatistics(),
                challenger=ArmStatistics(rate=rate),
                promote_above=2,
                reject_below=-2,
            )
            for rate, (arm, decision) in enumerate(
                zip(experiment.active_challengers if experiment else (), decisions.split(), strict=False)
            )
        ]

    def run_day(
        self,
        decisions="",
        has_feedback=False,
        blocked=(),
        similar=None,
        is_rerun=False,
        evaluation_fields=None,
        **scores,
    ):
        scores = {"popular": 0.1, "bert": 0.3, "youtube": 0.25} | scores
        day = self.state.day if is_rerun else get_day(next(self.day_offsets))
        state = self.state
        active_recipes = [*self.recipes.values(), *state.proposed_recipes.values()]
        recipes = {
            recipe.key: recipe for recipe in [*active_recipes, *([state.champion.recipe] if state.champion else [])]
        }
        scores = {recipe.name: scores[recipe.base_name] for recipe in recipes.values()} | scores
        self.releases = {
            key: Manifest.model_construct(
                number=next(self.release_numbers),
                recipe=recipe,
                day=day,
                checksums={} if recipe.name == "popular" else {USER_VECTORS_FILE: ""},
                offline=OfflineGateResult(
                    scores={"ndcg@10": scores[recipe.name]},
                    worse_than=["serving"] if recipe.name in blocked else [],
                    beats=[other.key for other in recipes.values() if scores[recipe.name] > scores[other.name] + 0.1],
                    supersedes=[self.recipes[name].key for name in self.superseded_names.get(recipe.name, [])],
                    reason="",
                    similar=similar,
                ),
            )
            for key, recipe in recipes.items()
        }
        evaluation = OnlineEvaluation(
            has_feedback=has_feedback,
            release=state.champion.release if state.champion else None,
            experiment=state.experiment.id if state.experiment else None,
        ).replace(interim_analyses=self._build_analyses(decisions, day), **evaluation_fields or {})
        configured_keys = {recipe.key for recipe in active_recipes}
        self.run_context = DailyRunContext(
            NOW, day, self.settings, configured_keys, day, self.releases, evaluation, self.event_counts
        )
        self.state = apply_daily_run(state, self.run_context).replace(day=day, revision=state.revision + 1)
        return self.serving_recipes

    def get_latest_arm(self, name):
        return create_arm(self.releases[self.recipes[name].key])

    def assign_users(self, role="champion"):
        return [assign_arm(str(user), self.state, role) for user in range(4000)]

    @property
    def serving_recipes(self):
        return tuple(arm.recipe.name for role, arm in self.state.arms.items() if role != "similar")

    @property
    def release_ages(self):
        return {role: (self.state.day - arm.day).days for role, arm in self.state.arms.items()}
