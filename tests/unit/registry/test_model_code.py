"""A custom model's code is part of its recipe, and recipe validation reports the mistakes in it."""

import pytest
from pydantic import TypeAdapter

from dujour.core.errors import UsageError
from dujour.pipeline.recipe_validation import validate_recipes
from dujour.registry.model_code import MAX_CODE_BYTES
from dujour.registry.recipes import StoredRecipe, load_recipe

MODEL_SOURCE = """
from dujour_trainers.custom import EmbeddingModel, ModelSettings

print("imported", end="")

class Model(EmbeddingModel):
    class Settings(ModelSettings):
        width: int = 8

    def fit(self, data): ...
"""
PACKAGE_FILES = {
    "acme/__init__.py": "",
    "acme/models/svd.py": f"import numpy\nfrom .. import helpers\n{MODEL_SOURCE}",
    "acme/helpers.py": "def scale():\n    from acme.constants import SCALE\n    import acme.models.svd\n",
    "acme/constants.py": "SCALE = 1\n",
    "acme/unused.py": "raise RuntimeError\n",
}
RECIPE_FILES = {
    "recipes/own.toml": 'model = "acme.models.svd:Model"',
    "recipes/ranker.toml": 'sources = ["own"]',
}


def write_files(directory, files):
    for relative_path, text in files.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(text)


@pytest.mark.parametrize("package_directory", ["workspace", "site-packages"])
def test_key_changes_with_each_imported_file_only(tmp_path, monkeypatch, package_directory):
    write_files(tmp_path / "workspace", RECIPE_FILES)
    write_files(tmp_path / package_directory, PACKAGE_FILES)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def load_keys():
        return {load_recipe(name, tmp_path / "workspace" / "recipes").key for name in ("own", "ranker")}

    for relative_path, text in PACKAGE_FILES.items():
        previous_keys = load_keys()
        write_files(tmp_path / package_directory, {relative_path: f"{text}EDITED = True\n"})
        assert len(load_keys() - previous_keys) == (0 if relative_path == "acme/unused.py" else 2)


def test_key_is_independent_of_location_and_line_endings(tmp_path):
    write_files(tmp_path / "unix", RECIPE_FILES | PACKAGE_FILES)
    windows_files = {path: "\ufeff" + text.replace("\n", "\r\n") for path, text in PACKAGE_FILES.items()}
    write_files(tmp_path / "windows", RECIPE_FILES | windows_files)

    assert len({load_recipe("own", tmp_path / name / "recipes").key for name in ("unix", "windows")}) == 1


def test_stored_recipe_imports_without_its_files(tmp_path):
    write_files(tmp_path / "workspace", RECIPE_FILES | PACKAGE_FILES)
    recipe = load_recipe("ranker", tmp_path / "workspace" / "recipes")
    adapter = TypeAdapter(StoredRecipe)

    stored_recipe = adapter.validate_json(adapter.dump_json(recipe, round_trip=True))

    assert stored_recipe == recipe
    validate_recipes([stored_recipe], tmp_path)


def test_code_over_the_limit_is_refused(tmp_path):
    write_files(tmp_path, RECIPE_FILES | PACKAGE_FILES | {"acme/constants.py": "#" * MAX_CODE_BYTES})

    with pytest.raises(UsageError, match=r"exceed 1,000,000 bytes, at .*constants.py"):
        load_recipe("own", tmp_path / "recipes")


@pytest.mark.parametrize(
    ("recipe_text", "source", "expected_message"),
    [
        ('model = "acme.typo:Model"', "", r"own.toml.*`acme.typo` .* not found. Create acme/typo.py"),
        ('model = "own:Typo"', MODEL_SOURCE, r"own.toml.*own.py has no class Typo. Define it"),
        ('model = "own.Model"', MODEL_SOURCE, r"own.toml .*package.module:Class"),
        ('model = "own:Model"', "class Model: ...", r"Model in .*own.py is not a custom model. Subclass"),
        ('model = "own:Model"', MODEL_SOURCE.replace("fit", "train"), r"Model in .*own.py is abstract. Implement"),
        ('model = "own:Model"', "\nclass Model(", r"own:Model .* SyntaxError at .*own.py, line 2"),
        ('model = "own:Model"', "import absent_library", r"own.py, line 1: .* Install `absent_library`"),
        ('model = "own:Model"\nwidht = 4', MODEL_SOURCE, r"Model in .*own.py .* widht: unknown key.* declares: width"),
        ('model = "own:Model"\nwidth = "a"', MODEL_SOURCE, r"own.toml.* width: Input should be a valid integer"),
        ('model = "own:Model"\nsources = ["als"]', MODEL_SOURCE, "own:Model does not support `sources`"),
        ('model = "random:Model"', MODEL_SOURCE, r"random.py has the name of the library module `random`. Rename"),
    ],
)
def test_validation_names_the_mistake_and_the_remedy(tmp_path, recipe_text, source, expected_message):
    write_files(tmp_path, {"recipes/own.toml": recipe_text, "own.py": source, "random.py": source})

    with pytest.raises(UsageError, match=expected_message):
        validate_recipes([load_recipe("own", tmp_path / "recipes")], tmp_path)
