"""Tests of loading a SavedModel."""

import shutil

import pytest

from dujour.core.errors import DujourError
from dujour.deployment.state_store import read_state
from dujour.inference.export_validation import validate_export
from dujour.inference.loaded_model import LoadedModel
from dujour.registry.releases import ReleaseRegistry


@pytest.mark.slow
@pytest.mark.parametrize("missing_name", ["variables", "saved_model.pb"])
def test_validate_export_raises_dujour_error_for_incomplete_export(trained_sample, tmp_path, missing_name):
    release_directory = ReleaseRegistry(trained_sample.workspace).get_path(
        read_state(trained_sample.workspace).similar.release
    )
    shutil.copytree(release_directory, tmp_path / "model", ignore=shutil.ignore_patterns(missing_name))
    with pytest.raises(DujourError, match="Cannot load the SavedModel"):
        validate_export(LoadedModel(tmp_path / "model"))
