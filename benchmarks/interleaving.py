"""Estimate the sample sizes that an A/B test and interleaving need to distinguish models in the simulated city."""

import tempfile
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from benchmarks.runner import pin_saved_names
from benchmarks.training import CITY_SIZE, write_simulated_logs
from dujour.core.experiment_results import ArmStatistics
from dujour.core.settings import Settings
from dujour.core.workspace import Workspace
from dujour.experiments.estimators import compute_arm_statistics, compute_paired_statistics
from dujour.experiments.observations import UserTotals
from dujour.experiments.simulation import CLICK_RATE_ALPHA
from dujour.local.simulator import CitySimulator
from dujour.pipeline.evaluate import prepare_snapshot, train_and_load_model
from dujour.recommend.catalog import Catalog
from dujour.recommend.interleaving import interleave_team_draft
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import iter_lists
from dujour.recommend.user_context import build_request_contexts
from dujour.registry.recipes import load_recipe

LIST_LENGTH = 10
BUDGET_SECONDS = 30
DAILY_ACTIVE_FRACTION = 0.4
POWER_Z_SUM = 2.8  # z for a two-sided 5% level, plus z for 80% power
ListsByUser = dict[str, list[str]]


@pin_saved_names("lists_of")
def compute_lists(model: str, *, runner: object) -> ListsByUser:
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), Settings(logs=write_simulated_logs(Path(directory), *CITY_SIZE)))
        features = prepare_snapshot(workspace, "last")[0].train_features
        loaded_model, _ = train_and_load_model(workspace, load_recipe(model), BUDGET_SECONDS)
    catalog = Catalog.from_table(features.places)
    requests = build_request_contexts(catalog, features.users)
    lists = (
        [catalog.ids[row] for row in candidates.rows]
        for candidates in iter_lists(Recommender(catalog, loaded_model), requests, LIST_LENGTH)
    )
    return dict(zip(features.users["user_id"].to_pylist(), lists, strict=True))


def _compute_sample_size(expected: list[ArmStatistics], sampled: list[ArmStatistics], user_count: int) -> float:
    """Return the user count for 80% power in a single analysis.

    The effect size comes from `expected`, which is computed from click probabilities and has no sampling noise.
    """
    return (
        POWER_Z_SUM**2
        * user_count
        * (sampled[0].variance + sampled[1].variance)
        / (expected[1].rate - expected[0].rate) ** 2
    )


def compare_sample_sizes(
    champion: ListsByUser, challenger: ListsByUser, days: int, has_user_bias: bool
) -> dict[str, Any]:
    """Return the effect size and the required user count of both designs.

    With `has_user_bias`, users' click propensity varies about as much as in the gate's simulations.
    """
    city = CitySimulator(*CITY_SIZE[:2])
    rng = np.random.default_rng(0)
    draft_rng = Random(0)
    user_indices = [int(user[1:]) - 1 for user in champion]
    user_bias = (
        rng.gamma(CLICK_RATE_ALPHA, 1 / CLICK_RATE_ALPHA, len(user_indices))
        if has_user_bias
        else np.ones(len(user_indices))
    )
    ab_counts, interleaved_counts = np.zeros(
        (2, 3, 2, len(user_indices))
    )  # impressions, expected and sampled clicks by arm and user

    def record_impressions(counts: np.ndarray, row: int, teams: dict[str, int | None]) -> None:
        probabilities = np.minimum(1, user_bias[row] * city.compute_click_probabilities(user_indices[row], list(teams)))
        for team, probability, click in zip(
            teams.values(), probabilities, rng.random(len(probabilities)) < probabilities, strict=True
        ):
            if team is not None:
                counts[:, team, row] += 1, probability, click

    for row, user in enumerate(champion):
        lists = champion[user], challenger[user]
        for _ in range(rng.binomial(days, DAILY_ACTIVE_FRACTION)):
            for arm in (0, 1):
                record_impressions(ab_counts, row, dict.fromkeys(lists[arm], arm))
            record_impressions(interleaved_counts, row, interleave_team_draft(lists, LIST_LENGTH, draft_rng))
    # Every user is in both arms here, so a real test would need twice as many for the same variance.
    ab_statistics = [
        compute_arm_statistics(UserTotals(ab_counts[0] / LIST_LENGTH, ab_counts[0], clicks)) for clicks in ab_counts[1:]
    ]
    paired_statistics = [
        compute_paired_statistics(
            UserTotals(np.maximum(1, interleaved_counts[0] / LIST_LENGTH), interleaved_counts[0], clicks)
        )
        for clicks in interleaved_counts[1:]
    ]
    return {
        "lift": ab_statistics[0][1].rate / ab_statistics[0][0].rate - 1,
        "preference": paired_statistics[0][1].rate / paired_statistics[0][0].rate - 1,
        "ab": _compute_sample_size(*ab_statistics, 2 * len(user_indices)),
        "interleaving": _compute_sample_size(*paired_statistics, len(user_indices)),
    }
