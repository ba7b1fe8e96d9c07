"""A ranker's source is trained once, and exports a model at each cutoff."""

from datetime import timedelta

import numpy as np
import pytest

from dujour.pipeline.launchers.local import run_local_job
from dujour.registry.recipes import Recipe
from dujour.snapshot.training_job import TrainingJob
from dujour_trainers.stages import plan_stages
from tests.support.helpers import RUN_DAY
from tests.unit.features.test_features import compute_features_at


def create_job(directory, is_source):
    recipe = Recipe(name="youtube", model="youtube", settings={"steps": 40})
    paths = {"snapshot": directory / "snapshot", "out": directory / "out", "tensorboard": directory / "tensorboard"}
    return TrainingJob(**paths, recipe=recipe, seed=0, budget=0, threads=1, is_source=is_source)


@pytest.mark.parametrize(
    ("subdirectories", "is_source", "expected_deadlines"),
    [
        ([], True, {"model": 1}),
        (["probe", "windows/0"], False, {"probe": 0.8, "model": 1}),
        (["windows/0"], True, {"window": 0.75, "model": 1}),
        (["probe", "windows/0"], True, {"window": 0.6, "probe": 0.8, "model": 1}),
    ],
)
def test_stages_share_one_budget(tmp_path, subdirectories, is_source, expected_deadlines):
    for name in subdirectories:
        (tmp_path / "snapshot" / name).mkdir(parents=True)
    stages = plan_stages(create_job(tmp_path, is_source), eval_budget_fraction=0.8)
    assert [stage.name for stage in stages] == list(expected_deadlines)
    assert [stage.deadline_fraction for stage in stages] == pytest.approx(list(expected_deadlines.values()))


@pytest.mark.slow
def test_source_exports_a_different_model_at_each_cutoff(trained_sample, tmp_path):
    job = create_job(tmp_path, is_source=True)
    for name, days_before in (("", 0), ("probe", 2), ("windows/0", 4)):
        compute_features_at(trained_sample.workspace, RUN_DAY - timedelta(days_before)).write_tables(
            job.snapshot / name
        )
    result = run_local_job(job)
    window, probe, final = (np.load(job.out / name / "place_vectors.npy") for name in ("window", "probe", "model"))
    assert window.shape == probe.shape == final.shape
    assert not np.allclose(window, probe)
    assert not np.allclose(probe, final)
    assert result.step_count == 40
    assert result.details["steps"] >= 3 * 40
