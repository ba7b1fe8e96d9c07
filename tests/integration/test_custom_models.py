"""A custom model in a workspace, through the real commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dujour.deployment.state_store import read_state
from dujour.operations.diagnostics import run_diagnostics
from dujour.pipeline.launchers.local import run_local_job
from dujour.pipeline.run import list_recipes_to_train
from dujour.registry.releases import ReleaseRegistry, find_newest_releases
from dujour.snapshot.generated import PLACE_COUNT, write_generated_snapshot
from dujour.snapshot.training_job import MODEL_DIRECTORY, TrainingJob
from tests.support import custom_models
from tests.support.helpers import RUN_DAY, get_group_index, run_cli, run_cli_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def promoted_sample(trained_sample, tmp_path_factory):
    """Return a workspace whose champion is the custom model `svd`, which is also the source of `ranker`."""
    sample = trained_sample.copy(tmp_path_factory.mktemp("custom"))
    (sample.root / "acme").mkdir()
    shutil.copyfile(custom_models.__file__, sample.root / "acme" / "models.py")
    sample.write_recipe("svd", model="acme.models:SvdModel", width=6)
    sample.write_recipe("ranker", sources=["svd"])
    sample.update_settings("training", recipes=["svd", "ranker"], similar="svd")
    run_cli(sample.root, "promote", "popular")
    run_cli(sample.root, "run", "--day", RUN_DAY, "--budget", 4)
    run_cli(sample.root, "promote", "svd")
    return sample


@pytest.fixture
def sample(promoted_sample, tmp_path):
    return promoted_sample.copy(tmp_path)


def edit_model(sample, old_text, new_text):
    path = Path(sample.root, "acme", "models.py")
    path.write_text(path.read_text().replace(old_text, new_text))


def test_model_passes_the_gate_and_is_a_source(sample):
    releases = find_newest_releases(ReleaseRegistry(sample.workspace).list_manifests())

    assert releases["svd"].offline.passed
    assert releases["svd"].has_user_embeddings
    assert "explained_variance" in releases["svd"].curve[0]
    assert [source.key for source in releases["ranker"].recipe.sources] == [releases["svd"].recipe.key]


def test_release_is_served_without_the_code(sample):
    shutil.rmtree(sample.root / "acme")

    response = run_cli_json(sample.root, "recommend", "u2-2", "-k", 5)

    assert response["recipe"] == "svd"
    assert [get_group_index(place["place_id"]) for place in response["places"]] == [2] * 5


def test_edit_of_the_code_ends_the_test_of_it(sample):
    run_cli(sample.root, "experiment", "start", "ranker")
    challenger_key = read_state(sample.workspace).arms["challenger"].recipe.key

    edit_model(sample, "svd.components_.T", "svd.components_.T * 2")

    assert challenger_key not in {recipe.key for recipe in list_recipes_to_train(sample.workspace)}


def test_champion_is_retrained_with_its_own_code_after_an_edit(sample, tmp_path):
    edit_model(sample, "svd.components_.T", "1 / 0")
    edited_recipe, champion_recipe = (recipe for recipe in list_recipes_to_train(sample.workspace) if recipe.code)
    write_generated_snapshot(tmp_path / "snapshot", sample.workspace.settings.attributes)
    paths = {name: tmp_path / name for name in ("snapshot", "out", "tensorboard")}

    run_local_job(TrainingJob(**paths, recipe=champion_recipe, seed=0, budget=0, base=sample.root))

    assert edited_recipe.key != champion_recipe.key == read_state(sample.workspace).champion.recipe.key
    assert np.load(tmp_path / "out" / MODEL_DIRECTORY / "place_vectors.npy").shape == (PLACE_COUNT, 7)


def test_doctor_and_run_report_an_exception_and_the_champion_stays(sample):
    sample.update_settings("training", recipes=["svd"])
    edit_model(sample, "svd.components_.T", "data.places['price']")
    champion = read_state(sample.workspace).champion

    diagnostic = next(run_diagnostics(sample.workspace))
    run_output = " ".join(run_cli(sample.root, "run", "--day", RUN_DAY, exit_code=1).stderr.split())

    message = f"acme.models:SvdModel failed in `fit`, with KeyError at {sample.root}/acme/models.py, line 18: 'price'."
    assert (diagnostic.ok, diagnostic.remedy) == (False, "Correct the code.")
    assert diagnostic.found == f"svd, on a sample of the features of {RUN_DAY}: The model {message}"
    assert message in run_output
    assert read_state(sample.workspace).champion == champion
