"""The functions that run in a worker process. Each imports the pipeline there, and not in the caller's process."""

from datetime import date
from pathlib import Path
from typing import Any, Literal

from dujour.core.paths import WorkspacePaths
from dujour.core.settings import Settings
from dujour.core.workspace import Workspace


def ingest_tables(root: Path, files: dict[str, str], frame_paths: dict[str, Path]) -> dict[str, Any]:
    """Store `frame_paths`, ingest them and `files`, both by table name, and return the ingest report."""
    from dujour.data.stored_frames import store_frames
    from dujour.pipeline.steps.ingest import ingest_sources

    workspace = Workspace.open(root)
    store_frames(workspace, frame_paths)
    return ingest_sources(workspace, **{name: [path] for name, path in files.items()}).model_dump(mode="json")


def run_day(root: Path, day: date | None, budget: float | None) -> None:
    from dujour.pipeline import daily_run

    daily_run.run_day(Workspace.open(root), day, budget)


def promote_by_name(root: Path, name: str, scenario: str | None) -> None:
    from dujour.operations import manual_actions

    manual_actions.promote_by_name(Workspace.open(root), name, scenario)


def roll_back(root: Path, scenario: str | None) -> None:
    from dujour.operations import manual_actions

    manual_actions.roll_back(Workspace.open(root), scenario)


def delete_users(root: Path, user_ids: list[str]) -> int:
    from dujour.pipeline import user_deletion

    return user_deletion.delete_users(Workspace.open(root), user_ids)


def evaluate_model(
    settings: Settings, model: str, split: Literal["time", "last"], task: str, base_directory: Path
) -> dict[str, Any]:
    """Return the figures of `dujour evaluate --json`."""
    from dujour.pipeline.evaluate import evaluate_next_visits, evaluate_recipe
    from dujour.pipeline.evaluation_summary import summarize_report
    from dujour.registry.recipes import load_recipe

    recipe = load_recipe(model, WorkspacePaths(base_directory).recipes)
    evaluate = evaluate_next_visits if task == "next-visit" else evaluate_recipe
    return summarize_report(model, split, evaluate(settings, recipe, split, base_directory)).to_dict()
