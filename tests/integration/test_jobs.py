"""Tests of training jobs in subprocesses: reproducibility, resumption, and the GPU code path on the CPU."""

import subprocess
import time

import numpy as np
import pytest

from dujour.core.errors import DujourError
from dujour.core.process import build_module_command
from dujour.features.training_examples import write_examples
from dujour.inference.export_validation import validate_export
from dujour.inference.loaded_model import LoadedModel
from dujour.pipeline.launchers.local import build_job_environment, run_local_job
from dujour.ranking.history import UserHistory
from dujour.recommend.candidates import RequestContext
from dujour.registry.recipes import Recipe
from dujour.snapshot.example_schema import EXAMPLES_DIRECTORY
from dujour.snapshot.training_job import MODEL_DIRECTORY, TrainingJob
from dujour.storage.atomic_files import write_record
from dujour_trainers.data.dataset import TrainingCatalog
from tests.support.helpers import RUN_DAY, wait_until
from tests.support.second_stage import score_all_places
from tests.unit.features.test_features import compute_features_at

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("shared_job_server")]


@pytest.fixture(scope="module")
def build_job(trained_sample, tmp_path_factory):
    """Return a job factory. Jobs with the same name share an output directory, so they are trained once."""
    directory = tmp_path_factory.mktemp("jobs")
    compute_features_at(trained_sample.workspace, RUN_DAY).write_tables(directory / "in")

    def create_job(name, model="bert", seed=0, **settings):
        recipe = Recipe(name=model, model=model, settings=settings)
        paths = {"snapshot": directory / "in", "out": directory / name, "tensorboard": directory / f"{name}-curves"}
        return TrainingJob(**paths, recipe=recipe, seed=seed, budget=0, threads=1)

    return create_job


def train_place_vectors(job):
    run_local_job(job)
    return np.load(job.out / MODEL_DIRECTORY / "place_vectors.npy")


def list_checkpoints(job):
    return sorted(job.out.parent.glob(f"{job.out.name}.*.checkpoint"))


def kill_after_checkpoint(job, min_step):
    job_file = job.out.with_suffix(".json")
    write_record(job_file, job.replace(checkpoint_seconds=0.05))
    command = build_module_command("dujour_trainers", job_file)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=build_job_environment(job)) as process:
        steps = (int(line.split()[2].rstrip(",")) for line in process.stderr if ": step " in line)
        assert any(reached_step >= min_step for reached_step in steps)
        earlier_paths = list_checkpoints(job)
        time.sleep(0.3)
        wait_until(lambda: list_checkpoints(job) != earlier_paths)
        process.kill()
    assert not job.out.exists()


SETTINGS = {"steps": 500, "layer_keep": 0.7, "batch_events": 512}


@pytest.mark.parametrize(("step", "resume_range"), [(40, range(40, 300)), (350, range(301, 500))])
def test_killed_job_resumes_from_checkpoint_to_identical_model(build_job, step, resume_range):
    killed_job = build_job(f"killed-{step}", **SETTINGS)
    kill_after_checkpoint(killed_job, step)
    details = run_local_job(killed_job).details
    assert details["steps"] == 500
    assert details["resumed_at"] in resume_range
    np.testing.assert_array_equal(train_place_vectors(killed_job), train_place_vectors(build_job("whole", **SETTINGS)))
    assert not list(killed_job.out.parent.glob(f"{killed_job.out.name}.*.checkpoint"))


def write_random_impressions(snapshot):
    rng = np.random.default_rng(0)
    place_ids = TrainingCatalog.from_snapshot(snapshot).place_ids.to_pylist()
    user_fields = {"user_id": [""], "home_region": [""], "gender": [""], "age": [-1]}
    impression_fields = {"hour": [12] * 10, "position": [1] * 10, "shown": [1] * 10, "seconds": [0] * 10}
    records = (
        {"asker": [f"s{index}"], "place_id": rng.choice(place_ids, 10), "clicks": rng.integers(2, size=10)}
        | user_fields
        | impression_fields
        for index in range(300)
    )
    write_examples(snapshot / EXAMPLES_DIRECTORY / f"{RUN_DAY}.tfrecord", records)


def test_killed_ranker_job_resumes_to_identical_model(build_job):
    source_job = build_job("source", "popular")
    run_local_job(source_job)
    write_random_impressions(source_job.snapshot)
    recipe = Recipe(name="clicks", model="clicks", settings={"steps": 400, "text": False}, sources=[source_job.recipe])
    complete_job, killed_job = (
        build_job(name).replace(recipe=recipe, sources=[source_job.out]) for name in ("ranker", "killed")
    )
    kill_after_checkpoint(killed_job, 60)
    assert "resumed_at" in run_local_job(killed_job).details.keys() - run_local_job(complete_job).details.keys()
    request = RequestContext(UserHistory(["p1-1"]))
    scores = (score_all_places(job.out / MODEL_DIRECTORY, job.snapshot, request) for job in (complete_job, killed_job))
    np.testing.assert_array_equal(*scores)


def test_job_with_different_seed_ignores_checkpoint_and_trains_different_model(build_job):
    kill_after_checkpoint(build_job("reseeded", **SETTINGS), 40)
    reseeded_job = build_job("reseeded", seed=1, **SETTINGS)
    assert "resumed_at" not in run_local_job(reseeded_job).details
    assert not np.allclose(
        train_place_vectors(reseeded_job), train_place_vectors(build_job("whole", **SETTINGS)), atol=0.01
    )


def test_job_fails_on_non_finite_loss(build_job):
    diverging_job = build_job("diverging", learning_rate=1e30)
    with pytest.raises(DujourError, match="loss is nan"):
        run_local_job(diverging_job)
    assert not diverging_job.out.exists()


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "tolerance"),
    [
        ("bert", "2 CPU, XLA", {"devices": 2, "xla": True}, 1e-2),  # Rounding alone gives up to 1.3e-3.
        ("gru", "2 CPU", {"devices": 2}, 1e-3),
        ("youtube", "1 CPU, XLA", {"xla": True}, 1e-3),
        ("youtube", "2 CPU, XLA, bfloat16", {"devices": 2, "xla": True, "mixed_precision": True}, 0.1),
    ],
)
def test_gpu_code_path_matches_default_path(build_job, model, hardware, settings, tolerance):
    """Dropout is disabled, because XLA and each device draw their own random numbers."""
    default_job = build_job(model, model, steps=40, dropout=0)
    accelerated_job = build_job(f"{model} {hardware}", model, steps=40, dropout=0, **settings)
    initial_vectors = train_place_vectors(build_job(f"{model}-start", model, steps=1, dropout=0))
    assert run_local_job(accelerated_job).details["hardware"] == hardware
    assert np.linalg.norm(
        train_place_vectors(accelerated_job) - train_place_vectors(default_job)
    ) < tolerance * np.linalg.norm(train_place_vectors(default_job) - initial_vectors)
    validate_export(LoadedModel(accelerated_job.out / MODEL_DIRECTORY))
