"""Plans a run: one day, one batch of the log and one set of recipes. Every step is a function of the run."""

from datetime import date, datetime
from pathlib import Path
from typing import Any

from dujour import __version__
from dujour.core.base_model import FrozenModel, compute_digest
from dujour.core.errors import DataValidationError, UsageError
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog, count_user_events
from dujour.data.validation.daily_statistics import compute_daily_statistics
from dujour.data.validation.results import read_validation_results
from dujour.data.validation.suite_files import compute_suite_digests
from dujour.deployment.state_store import load_active_recipes, read_state
from dujour.features.offline_store import read_online_state
from dujour.features.sql_views.files import SqlViewFile, compute_views_digest, read_view_files
from dujour.registry.recipes import Recipe, StoredRecipe

SNAPSHOT_DIRECTORY = "snapshot"

# These settings control where and when a run executes. They are not part of its id, so it resumes if they change.
_INFRASTRUCTURE_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("database", "schedule", "retention", "storage", "sagemaker", "spark"), True),
    "scenarios": True,  # Only requests read them.
    "serving": {"model_server", "model_server_path", "hosts"},
}


class PipelineRun(FrozenModel):
    """The inputs of one run of the daily pipeline."""

    id: str  # The day and a digest of the inputs, so that a repeated step finds its earlier output.
    day: date
    batch: int
    budget: float
    backfill: bool
    recipes: list[StoredRecipe]
    configured: list[str]  # The keys of `recipes`, except the champion's if its recipe has been edited since.
    interventions: int  # The deployment state's `intervention_count` when the run was planned.
    sql_views: tuple[SqlViewFile, ...] = ()

    def get_directory(self, workspace: Workspace) -> Path:
        return get_run_directory(workspace, self.id)

    def get_snapshot_directory(self, workspace: Workspace) -> Path:
        return self.get_directory(workspace) / SNAPSHOT_DIRECTORY


def get_run_directory(workspace: Workspace, run_id: str) -> Path:
    return workspace.paths.runs / run_id


def list_recipes_to_train(workspace: Workspace) -> list[Recipe]:
    """Return the active recipes and the champion's, which keeps its old settings until a challenger replaces it."""
    champion = read_state(workspace).champion
    recipes = {recipe.key: recipe for recipe in load_active_recipes(workspace).values()}
    if champion:
        recipes.setdefault(champion.recipe.key, champion.recipe)  # With equal keys, the user's file applies.
    return list(recipes.values())


def _has_rows(log: EventLog, day: date) -> bool:
    return day in log.days and bool(count_user_events(log.days[day]) or log.days[day]["quarantined"])


def has_log_arrived(workspace: Workspace, log: EventLog, day: date) -> bool:
    """Return whether `day` has been accepted, or has rows and is not far below its usual volume.

    Rows alone are not enough, because posted clicks arrive long before a late log file.
    """
    statistics = compute_daily_statistics(day, log.days, workspace.settings.checks.volume_ratio)
    is_low_volume = statistics.volume_distance > 1 and statistics.event_count < statistics.expected_event_count
    return day in read_validation_results(workspace).accepted or (_has_rows(log, day) and not is_low_volume)


def choose_day(
    workspace: Workspace, log: EventLog, requested_day: date | None = None, scheduled_at: datetime | None = None
) -> date:
    """Return `requested_day`, or else the day before `scheduled_at`, or else the latest complete day with events.

    Raises:
        UsageError: If the day has not ended.
        DataValidationError: If neither argument is provided, and no complete day has rows.
    """
    yesterday = workspace.clock.get_yesterday()
    day = requested_day or (workspace.clock.get_previous_day(scheduled_at) if scheduled_at else None)
    if day and day > yesterday:
        raise UsageError(f"{day} has not ended in {workspace.clock.zone}.", f"The latest complete day is {yesterday}.")
    if day is None:
        day = max((log_day for log_day in log.days if log_day <= yesterday and _has_rows(log, log_day)), default=None)
    if day is None:
        raise DataValidationError(
            "The log has no valid event on a complete day.",
            "Check `logs.events` in dujour.toml, and see `dujour quarantine` for rejected rows.",
        )
    return day


def plan_run(
    workspace: Workspace, log: EventLog, day: date, budget: float | None = None, *, backfill: bool = False
) -> PipelineRun:
    """Return the run of `day` on the latest batch of `log`. `budget` is in seconds, by default `training.budget`."""
    settings = workspace.settings
    recipes = list_recipes_to_train(workspace)
    budget = settings.training.budget if budget is None else budget
    accepted_days = read_validation_results(workspace).accepted
    state = read_state(workspace)
    recipe_keys = [recipe.key for recipe in recipes]
    result_settings = settings.model_dump(exclude=_INFRASTRUCTURE_SETTINGS)
    sql_views = read_view_files(workspace.paths.sql_views)
    views_digest = compute_views_digest(sql_views)
    inputs = [
        log.number,
        budget,
        backfill,
        recipe_keys,
        result_settings,
        accepted_days,
        state.deleted_user_count,
        views_digest,
        # A return to earlier views is a new run, because the features of the earlier run have been replaced.
        read_online_state(workspace).sql_views.get_next_revision(views_digest),
        __version__,
        *compute_suite_digests(workspace),
    ]
    return PipelineRun(
        id=f"{day}-{compute_digest(inputs)}",
        day=day,
        batch=log.number,
        budget=budget,
        backfill=backfill,
        recipes=recipes,
        configured=[recipe.key for recipe in load_active_recipes(workspace).values()],
        interventions=state.intervention_count,
        sql_views=sql_views,
    )
