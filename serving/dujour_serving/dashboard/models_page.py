"""The models page: offline metrics by day, training curves and the retained releases."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dujour.core.workspace import Workspace
from dujour.deployment.state_store import read_state
from dujour.registry.releases import Manifest, ReleaseRegistry, find_newest_releases
from dujour_serving.dashboard.charts import build_chart
from dujour_serving.dashboard.pagination import compute_pagination
from dujour_serving.dashboard.roles import get_role_title, get_serving_arms

RELEASES_PER_PAGE = 20


def build_models_page(workspace: Workspace, page: int) -> dict[str, Any]:
    """Return the variables of `models.html`: metrics by day, training curves, and the releases of `page`."""
    manifests = ReleaseRegistry(workspace).list_manifests()
    state = read_state(workspace)
    newest_by_recipe = find_newest_releases(manifests)
    roles_by_release = defaultdict(list)
    for role, arm in get_serving_arms(state).items():
        roles_by_release[arm.release].append(get_role_title(role))
    pagination = compute_pagination(len(manifests), RELEASES_PER_PAGE, page)

    def build_daily_series(get_metric: Callable[[Manifest], float | None]) -> dict[str, dict[Any, float]]:
        series: dict[str, dict[Any, float]] = {recipe_name: {} for recipe_name in newest_by_recipe}
        for manifest in manifests:
            value = get_metric(manifest)
            if value is not None:
                series[manifest.recipe.name][manifest.day] = value
        return series

    def build_step_series(metric_name: str) -> dict[str, dict[Any, float]]:
        return {
            recipe_name: {point["step"]: point[metric_name] for point in manifest.curve if metric_name in point}
            for recipe_name, manifest in newest_by_recipe.items()
        }

    ndcg_series = build_daily_series(lambda manifest: manifest.offline.scores.get("ndcg@10"))
    coverage_series = build_daily_series(lambda manifest: manifest.offline.scores.get("coverage"))
    drift_series = build_daily_series(lambda manifest: manifest.drift.get("user_vectors"))
    daily_charts = [
        build_chart("NDCG@10 on held-out days", ndcg_series, ".3f"),
        build_chart("Coverage@10 of the catalog", coverage_series, ".0%"),
        build_chart("Drift of user embeddings", drift_series, ".2f"),
    ]
    training_charts = [
        build_chart("Training loss", build_step_series("loss"), ".3g", x_name="step"),
        build_chart("Validation score", build_step_series("validation"), ".3g", x_name="step"),
    ]
    return {
        "daily_charts": daily_charts,
        "training_charts": training_charts,
        "manifests": pagination.select_items(manifests[::-1]),
        "pagination": pagination,
        "roles_by_release": roles_by_release,
        "recipe_names": list(newest_by_recipe),
    }
