"""An upgrade that changes packaged defaults, or renames settings that the user never set, is not an edit."""

import json
import os
import re
import shutil
import subprocess

import pytest

from dujour.core.base_model import compute_digest
from dujour.core.workspace import get_resource_path
from dujour.pipeline.run import PipelineRun
from dujour.registry.recipes import load_recipe
from tests.support.helpers import RUN_DAY, SampleWorkspace, build_cli_command, get_day, run_cli, run_cli_json

# Regular expressions over the source files, and their replacements in the next version.
SOURCE_CHANGES = {
    r"window_days = \[7, 28, 91, 0\]": "window_days = [14, 0]",
    r"\bregion_weights\b(?!\":)": "region_boosts",  # Quoted keys are the frozen table of initial defaults.
    r"\bmin_days\b": "minimum_days",
    r"(alpha: float = Field\(\s*)0\.05": r"\g<1>0.2",
    r"(recipes: list\[RecipeName\] = Field\(\s*)\[\"bert\", \"youtube\", \"ranker\"\]": r'\1["bert"]',
}


def build_next_version(source_directory):
    """Copy the source with SOURCE_CHANGES applied, and return the environment that imports the copy."""
    for name in ("dujour", "trainers", "feature_repo"):
        shutil.copytree(get_resource_path(name), source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    paths = [*source_directory.rglob("*.py"), *source_directory.rglob("*.toml")]
    for pattern, replacement in SOURCE_CHANGES.items():
        matching_paths = [path for path in paths if re.search(pattern, path.read_text())]
        assert matching_paths, pattern
        for path in matching_paths:
            path.write_text(re.sub(pattern, replacement, path.read_text()))
    return os.environ | {"PYTHONPATH": f"{source_directory}{os.pathsep}{source_directory / 'trainers'}"}


def read_trained_settings(workspace, release):
    return json.loads((workspace.paths.data / "releases" / str(release) / "manifest.json").read_text())["recipe"][
        "settings"
    ]


@pytest.mark.long
def test_upgrade_keeps_blocked_recipes_running_experiment_and_rollback_targets(tmp_path):
    sample = SampleWorkspace(tmp_path / "workspace")
    sample.initialize_workspace()
    for name in ("bert", "youtube", "ranker"):  # The default recipe names, with the cheapest model.
        sample.write_recipe(name, model="popular")
    (sample.root / "simulated-time").write_text(f"{get_day(1)}T02:00:00+00:00")
    run_cli(sample.root, "run", "--day", RUN_DAY)
    sample.write_recipe("popular", window_days=[7])  # From now on, the champion is trained from its stored recipe.
    run_cli(sample.root, "experiment", "start", "bert")
    run_cli(sample.root, "experiment", "stop")
    old_status = run_cli_json(sample.root, "experiment", "start", "youtube")
    old_experiment = run_cli_json(sample.root, "experiment", "show")["experiment"]
    environment = build_next_version(tmp_path / "source")

    def run_next_version(*arguments):
        process = subprocess.run(
            build_cli_command(sample.root, *arguments, "--json"), env=environment, capture_output=True
        )
        assert process.returncode == 0, process.stderr.decode()
        return json.loads(process.stdout)

    sample.write_log(get_day(1))
    (sample.root / "simulated-time").write_text(f"{get_day(2)}T02:00:00+00:00")
    status = run_next_version("run", "--day", get_day(1))
    experiment = run_next_version("experiment", "show")["experiment"]
    assert (experiment["id"], experiment["outcome"], len(experiment["looks"])) == (old_experiment["id"], None, 1)
    assert experiment["policy"]["alpha"] == 0.05
    assert status["barred"] == old_status["barred"]
    assert (status["champion"]["recipe"], status["champion"]["day"]) == ("popular", str(get_day(1)))

    new_settings = read_trained_settings(sample.workspace, status["champion"]["release"])
    old_settings = read_trained_settings(sample.workspace, old_status["champion"]["release"])
    assert new_settings == {"window_days": [14, 0], "region_boosts": [0, 4, 16, 64]}
    assert old_settings == {"window_days": [7, 28, 91, 0], "region_weights": [0, 4, 16, 64]}
    assert "window_days" not in (sample.workspace.paths.data / "state.json").read_text()

    assert run_next_version("rollback")["champion"] == old_status["champion"]
    # Starting an experiment unblocks a recipe only if the stored key still equals the recipe's key.
    assert run_next_version("experiment", "start", "bert")["barred"] == {}


def test_recipe_key_ignores_value_equal_to_default(tmp_path):
    (tmp_path / "youtube.toml").write_text("width = 64")
    assert load_recipe("clicks", tmp_path).key == load_recipe("clicks").key
    (tmp_path / "youtube.toml").write_text("width = 32")
    assert load_recipe("clicks", tmp_path).key != load_recipe("clicks").key


def test_recipe_key_equals_released_key(tmp_path):
    """Blocked recipes and running experiments are stored under these keys, which version 0.1.0 computed."""
    (tmp_path / "custom.toml").write_text('model = "clicks"\nsources = ["als"]\nimpression_days = 7\nwidth = 16')
    expected_keys = [
        "als-5609039e13",
        "bert-81e859fd46",
        "blend-ae38812bf6",
        "clicks-c1f3a2ce91",
        "custom-f367c9d50e",
        "gru-a3be788fd6",
        "latent-caf665cac7",
        "neumf-c2852a3f8e",
        "popular-3fa83a3792",
        "random-7440a417cc",
        "sasrec-ce4ad62b3d",
        "topics-a81576d2fd",
        "youtube-712369ec32",
    ]
    assert [load_recipe(key.split("-")[0], tmp_path).key for key in expected_keys] == expected_keys


def test_run_planned_by_released_version_keeps_recipe_keys():
    """Airflow holds an unfinished run as JSON. Version 0.1.0 wrote resolved settings only."""
    settings = {"width": 8, "iterations": 15}
    recipe_fields = {"name": "als", "model": "als", "settings": settings, "sources": [], "impression_days": 0}
    key = f"als-{compute_digest(['als', settings])}"
    run_fields = {"id": "run", "day": str(RUN_DAY), "batch": 1, "budget": 0, "backfill": False, "interventions": 0}
    run = PipelineRun.model_validate_json(json.dumps(run_fields | {"recipes": [recipe_fields], "configured": [key]}))
    [recipe] = run.recipes
    assert (recipe.key, recipe.overrides) == (key, {"width": 8})
