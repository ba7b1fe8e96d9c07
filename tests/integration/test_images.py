"""The API and a training job run with only the distributions that their images install."""

import os
import pwd
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

import grimp
import httpx
import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.utils import canonicalize_name

from dujour.core.process import build_module_command
from dujour.pipeline.launchers.local import run_local_job
from dujour.registry.recipes import load_recipe
from dujour.snapshot.training_job import TrainingJob
from tests.support.helpers import RUN_DAY, run_api_server
from tests.support.images import ROOT, create_image_environment, read_group_requirements, resolve_image_distributions
from tests.unit.features.test_features import compute_features_at

# Modules that an image's package can reach in the import graph, but only through code that runs in the pipeline.
PIPELINE_ONLY_IMPORTS = {
    "api": {"great_expectations", "openpyxl", "py4j", "pyspark"},
    "trainer": {"pytest"},
}


@pytest.fixture
def use_image(tmp_path, monkeypatch):
    """Return a function that makes `build_module_command` use the environment of an image."""

    def switch_interpreter(image_name):
        monkeypatch.setattr(sys, "executable", str(create_image_environment(image_name, tmp_path / image_name)))
        monkeypatch.delenv("PYTHONPATH", raising=False)

    return switch_interpreter


def run_module(*arguments, **options):
    return subprocess.run(build_module_command(*arguments), capture_output=True, text=True, **options)


def test_package_depends_on_every_group_and_each_requirement_is_listed_once():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    expected_names = {canonicalize_name(entry.name) for name in groups for entry in read_group_requirements(name)}

    dependencies = ProjectMetadata(str(ROOT), PluginManager()).core.dependencies_complex.values()

    listed_count = sum(isinstance(entry, str) for entries in groups.values() for entry in entries)
    assert {canonicalize_name(requirement.name) for requirement in dependencies} == expected_names
    assert listed_count == len(expected_names)


@pytest.mark.parametrize(("image_name", "package"), [("api", "dujour_serving"), ("trainer", "dujour_trainers")])
def test_image_has_every_import_of_its_package_and_no_pipeline_tool(image_name, package):
    graph = grimp.build_graph("dujour", package, include_external_packages=True, cache_dir=None)
    graph.remove_import(importer="dujour", imported="dujour.notebook")  # It is imported on first use.
    distributions = resolve_image_distributions(image_name)
    available_modules = {
        module
        for module, names in metadata.packages_distributions().items()
        if distributions.intersection(map(canonicalize_name, names))
    }

    imported_modules = {name for name in graph.find_upstream_modules(package, as_package=True) if "dujour" not in name}

    assert imported_modules - available_modules - sys.stdlib_module_names <= PIPELINE_ONLY_IMPORTS[image_name]
    assert not distributions & {"apache-airflow", "great-expectations", "optuna", "pyspark"}


@pytest.mark.slow
def test_api_image_serves_lists_events_and_dashboard(located_sample, tmp_path, use_image):
    root = located_sample.copy(tmp_path).root
    use_image("api")
    key = run_module("dujour", "-C", root, "keys", "add", "owner", "--scope", "admin", check=True).stdout.strip()
    run_module("dujour", "-C", root, "promote", "ranker", check=True)

    server = run_api_server(root, "--workers", 1, key=key)  # An argument selects a new interpreter, not a fork.
    with server as client, httpx.Client(base_url=client.url, auth=("", key)) as browser:
        headers = {"Authorization": f"Bearer {key}"}
        list_url = f"{client.url}/v1/users/newcomer/recommendations"
        place_id = httpx.get(list_url, headers=headers).json()["places"][0]["place_id"]
        event = {"user_id": "newcomer", "place_id": place_id, "event": "like"}
        httpx.post(f"{client.url}/v1/events", json={"events": [event]}, headers=headers).raise_for_status()
        response = httpx.get(list_url, headers=headers).json()
        page_paths = ("/", "/dashboard/data", "/dashboard/models", "/dashboard/explorer?user=newcomer", "/metrics")
        statuses = {path: browser.get(path, timeout=60).status_code for path in page_paths}

    assert (response["source"], response["recipe"]) == ("model", "ranker")
    assert place_id not in [place["place_id"] for place in response["places"]]
    assert statuses == dict.fromkeys(page_paths, 200)
    refused_process = run_module("dujour", "-C", root, "tune", "bert", "--budget", 1)
    assert "`optuna` is not installed" in refused_process.stderr
    assert "Traceback" not in refused_process.stderr


@pytest.mark.slow
def test_trainer_image_runs_a_job(trained_sample, tmp_path, use_image):
    paths = {name: tmp_path / name for name in ("snapshot", "out", "tensorboard")}
    compute_features_at(trained_sample.workspace, RUN_DAY).write_tables(paths["snapshot"])
    recipe = load_recipe("blend").with_overrides({"steps": 40})  # It uses Keras, implicit and scikit-learn.
    use_image("trainer")

    result = run_local_job(TrainingJob(**paths, recipe=recipe, seed=0, budget=0, threads=1))

    assert result.step_count == 40
    assert "No module named feast" in run_module("feast").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can change its user.")
def test_trainer_drops_privileges_and_writes_the_failure_file_for_any_exception():
    with tempfile.TemporaryDirectory() as directory_name:
        ml_directory = Path(directory_name)
        ml_directory.chmod(0o755)
        job_file = ml_directory / "input/data/job/job.json"
        job_file.parent.mkdir(parents=True)
        paths = dict.fromkeys(("snapshot", "out", "tensorboard", "base"), Path("absent"))
        job = TrainingJob(**paths, recipe=load_recipe("bert"), seed=0, budget=0, failure="../../../output/failure")
        job_file.write_text(job.model_dump_json())
        (ml_directory / "checkpoints").mkdir()
        (ml_directory / "checkpoints" / "restored.checkpoint").touch()

        process = run_module("dujour_trainers", job_file, env=os.environ | {"DUJOUR_TRAINER_USER": "nobody"})

        written_paths = (ml_directory / "output/failure", ml_directory / "checkpoints/restored.checkpoint")
        assert process.returncode == 1
        assert written_paths[0].read_text().startswith("Training bert failed with FileNotFoundError")
        assert {path.stat().st_uid for path in written_paths} == {pwd.getpwnam("nobody").pw_uid}
