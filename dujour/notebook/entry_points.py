"""The functions `dujour.init`, `dujour.open` and `dujour.evaluate`."""

import os
import sys
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from dujour.core.errors import DataValidationError, UsageError
from dujour.core.paths import WorkspacePaths
from dujour.core.settings import parse_settings
from dujour.data.ingest.preview_text import describe_preview
from dujour.notebook import worker_calls
from dujour.notebook.arguments import EvaluateArguments, parse_arguments
from dujour.notebook.inputs import KEYWORD_HINT, KEYWORD_ORIGIN, TableSource, build_setting_values, stage_sources
from dujour.notebook.worker_process import call_in_worker
from dujour.notebook.workspace import Workspace
from dujour.operations.workspace_creation import create_workspace


def _collect_sources(events: TableSource, places: TableSource | None, users: TableSource | None) -> dict[str, Any]:
    if events is None:
        raise UsageError("`events` is None.", "Pass a DataFrame or a path.")
    return {"events": events, "places": places, "users": users}


def init(
    directory: str | os.PathLike[str],
    events: TableSource,
    places: TableSource | None = None,
    users: TableSource | None = None,
    *,
    columns: Mapping[str, Hashable | list[Hashable]] | None = None,
    attributes: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Workspace:
    """Create a workspace, as `dujour init` does, and print a summary of each table to standard error.

    A frame is copied into the workspace. A path is recorded in the settings, and is read again by each run.

    Args:
        directory: The directory of the new workspace.
        events: A DataFrame with a user, a place and a timestamp in each row, or the path of a file, a directory or a
            glob.
        places: The optional table of places, in the same form.
        users: The optional table of users, in the same form.
        columns: Your column labels by dujour's column names, such as `{"place_id": "venue"}`.
        attributes: The types of your own columns by table, such as `{"places": {"price_level": "number"}}`.
        quiet: If True, this call and the workspace's methods print nothing.
        **settings: Keys of the `[logs]` section, such as `timezone="Asia/Seoul"`, and other sections of `dujour.toml`
            as dicts, such as `training={"recipes": ["bert"]}`.

    Returns:
        The new workspace. Its `run` method trains the models.

    Raises:
        UsageError: If `directory` is a workspace already, or an argument is invalid.
        DataValidationError: If a table cannot be read or lacks a required column, or no event is valid. Nothing is
            created then.
    """
    root = Path(directory).expanduser().resolve()
    if WorkspacePaths(root).settings.exists():
        raise UsageError(f"{root} is already a workspace.", "Open it with `dujour.open`, or pass another directory.")
    values = build_setting_values({"columns": columns, "attributes": attributes, **settings})
    with stage_sources(_collect_sources(events, places, users), values["logs"]["columns"]) as staged:
        values["logs"] |= staged.files
        try:
            previews = create_workspace(root, values, KEYWORD_ORIGIN, staged.frames)
        except DataValidationError as error:
            raise DataValidationError(error.cause, f"{error.hint} {KEYWORD_HINT}") from None
    if not quiet:
        lines = [f"{name}: {line}" for name, preview in previews.items() for line in describe_preview(preview)]
        if any(preview.unused or preview.suggested for preview in previews.values()):
            lines.append(KEYWORD_HINT)
        print(staged.replace_frame_paths("\n".join(lines)), file=sys.stderr)
    return Workspace(root, quiet=quiet)


def open(directory: str | os.PathLike[str] = ".", *, quiet: bool = False) -> Workspace:
    """Open a workspace that `dujour.init` or the command `dujour init` has created.

    Args:
        directory: The directory that has `dujour.toml`.
        quiet: If True, the workspace's methods print nothing.

    Returns:
        The workspace.

    Raises:
        UsageError: If `directory` is not a workspace, or a setting is invalid.
    """
    return Workspace(directory, quiet=quiet)


def evaluate(
    events: TableSource,
    model: str,
    *,
    places: TableSource | None = None,
    users: TableSource | None = None,
    split: Literal["time", "last"] = "time",
    task: Literal["discovery", "next-visit"] = "discovery",
    budget: float | None = None,
    seed: int | None = None,
    directory: str | os.PathLike[str] = ".",
    columns: Mapping[str, Hashable | list[Hashable]] | None = None,
    attributes: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train one model on `events` and score it on held-out events, as `dujour evaluate` does. Nothing is stored.

    Args:
        events: A DataFrame of events, or the path of a file, a directory or a glob.
        model: The name of a packaged recipe, such as "bert", or of one in the `recipes` directory of `directory`.
        places: The optional table of places, in the same form as `events`.
        users: The optional table of users, in the same form.
        split: "time" holds out the last days, and "last" each user's last event.
        task: "discovery" scores the new places that users like, and "next-visit" each next visit, to any place.
        budget: The maximum training time, in seconds. Default: no limit.
        seed: The random seed of training. Default: 0.
        directory: The directory that has your recipes and the modules of your models. It needs no `dujour.toml`.
        columns: As in `dujour.init`.
        attributes: As in `dujour.init`.
        quiet: If True, progress is not printed to standard error.
        **settings: As in `dujour.init`.

    Returns:
        The figures of `dujour evaluate --json`.

    Raises:
        UsageError: If an argument or the recipe is invalid.
        DataValidationError: If a table cannot be read, or has too few events for the split.
        DujourError: If training fails.
    """
    arguments = parse_arguments(EvaluateArguments, model=model, split=split, task=task, budget=budget)
    values = build_setting_values({"columns": columns, "attributes": attributes, **settings})
    training_values = {"budget": arguments.budget, "seed": seed}
    provided_values = {name: value for name, value in training_values.items() if value is not None}
    values["training"] = {"budget": 0} | values.get("training", {}) | provided_values
    with stage_sources(_collect_sources(events, places, users), values["logs"]["columns"]) as staged:
        values["logs"] |= staged.files | {name: str(path) for name, path in staged.frames.items()}
        figures = call_in_worker(
            worker_calls.evaluate_model,
            parse_settings(values, KEYWORD_ORIGIN),
            model,
            split,
            task,
            Path(directory).expanduser().resolve(),
            quiet=quiet,
        )
    json_figures: dict[str, Any] = to_jsonable_python(figures)
    return json_figures
