"""Validates recipes without importing TensorFlow. Runs as `python -m dujour_trainers.validate_recipes WORKSPACE`.

Standard input is a JSON list of `[name, model, settings, code]`. The first error is the last line of standard output.
"""

import json
import os
import sys
from pathlib import Path

from dujour.core.errors import UsageError
from dujour_trainers.code_importer import install_model_code
from dujour_trainers.models.registry import parse_recipe_settings


def main(workspace_directory: Path) -> None:
    entries = json.load(sys.stdin)
    os.chdir(workspace_directory)
    try:
        install_model_code({path: text for *_, code in entries for path, text in code.items()}, workspace_directory)
        for name, model, values, _ in entries:
            parse_recipe_settings(name, model, values)
    except UsageError as error:
        print(f"\n{json.dumps([error.cause, error.hint])}")  # A custom model may have printed part of a line.
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
