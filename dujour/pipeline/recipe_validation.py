"""Validates recipe settings in a subprocess, because the library does not import the trainers."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path

from dujour.core.errors import DujourError, UsageError
from dujour.core.process import build_module_command
from dujour.registry.recipes import Recipe, expand_sources


def validate_recipes(recipes: Iterable[Recipe], workspace_directory: Path) -> None:
    """Check the settings of `recipes` and of their sources, and import custom models, as a training job would.

    Raises:
        UsageError: If a recipe has an unknown key or an invalid value, or its custom model cannot be imported.
    """
    entries = [(recipe.name, recipe.model, recipe.settings, recipe.code) for recipe in expand_sources(recipes)]
    process = subprocess.run(
        build_module_command("dujour_trainers.validate_recipes", workspace_directory.resolve()),
        input=json.dumps(entries, default=str),
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode == UsageError.exit_code:
        raise UsageError(*json.loads(process.stdout.splitlines()[-1]))
    if process.returncode:
        raise DujourError(f"Recipe validation exited with code {process.returncode}:\n{process.stderr}")
