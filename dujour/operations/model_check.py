"""The check of `dujour doctor` that trains each custom model once, on a small snapshot."""

import tempfile
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.features.compute import FeatureTables
from dujour.features.offline_store import open_offline_day, read_offline_table, read_online_state
from dujour.pipeline.launchers.local import run_local_job
from dujour.pipeline.run import SNAPSHOT_DIRECTORY
from dujour.registry.recipes import Recipe
from dujour.snapshot.generated import write_generated_snapshot
from dujour.snapshot.layout import SnapshotInfo
from dujour.snapshot.training_job import TrainingJob

MAX_USER_COUNT = 2000
BUDGET_SECONDS = 5


def _read_users_with_likes(workspace: Workspace, day: date) -> pa.Table:
    """Return the features on `day` of the first MAX_USER_COUNT users who have a like."""
    offline_users = open_offline_day(workspace, "users", day)
    users = offline_users.schema.empty_table()
    for batch in offline_users.iter_batches(batch_size=MAX_USER_COUNT):
        users = pa.concat_tables([users, pa.table(batch).filter(pc.field("like_count") > 0)])
        if len(users) >= MAX_USER_COUNT:
            break
    return users.slice(0, MAX_USER_COUNT)


def _write_snapshot(workspace: Workspace, output_directory: Path) -> str:
    """Write the last run's places and MAX_USER_COUNT of its users, and return a description of the data.

    The data is generated instead if no run has published the features of the declared attributes.
    """
    settings = workspace.settings
    day = read_online_state(workspace).day
    if day:
        places = read_offline_table(workspace, "places", day)
        users = _read_users_with_likes(workspace, day)
        attributes = settings.attributes
        if {*attributes.places} <= {*places.column_names} and {*attributes.users} <= {*users.column_names}:
            info = SnapshotInfo(
                as_of=workspace.clock.get_day_end(day).timestamp(),
                timezone=settings.logs.timezone,
                rating_scale=settings.logs.rating_scale,
                max_likes=settings.features.max_likes,
                attributes=attributes.replace(weight=""),
            )
            FeatureTables(users, places, {}, pa.table({}), info).write_tables(output_directory)
            return f"a sample of the features of {day}"
    write_generated_snapshot(output_directory, settings.attributes)
    return "generated data"


def check_custom_models(workspace: Workspace, recipes: list[Recipe]) -> str:
    """Run a local training job for each of `recipes`, and return a summary.

    Raises:
        DujourError: If a job fails.
    """
    with tempfile.TemporaryDirectory(prefix="dujour-") as temporary_name:
        directory = Path(temporary_name)
        data_description = _write_snapshot(workspace, directory / SNAPSHOT_DIRECTORY)
        for recipe in recipes:
            job = TrainingJob(
                snapshot=directory / SNAPSHOT_DIRECTORY,
                out=directory / recipe.key,
                tensorboard=directory / "tensorboard",
                recipe=recipe,
                seed=workspace.settings.training.seed,
                budget=BUDGET_SECONDS,
                base=workspace.root,
            )
            try:
                run_local_job(job)
            except DujourError as error:
                raise DujourError(f"{recipe.name}, on {data_description}: {error.cause}", error.hint) from None
    return f"{', '.join(recipe.name for recipe in recipes)} trained on {data_description}."
