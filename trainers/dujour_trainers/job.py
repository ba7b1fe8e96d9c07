"""Runs a training job: trains a recipe on a snapshot, and writes the model directories."""

import gc
import logging
import math
import shutil
from functools import cache
from pathlib import Path

import keras
import tensorflow as tf

from dujour import __version__
from dujour.core.base_model import compute_digest
from dujour.registry.artifacts import WINDOW_MODEL
from dujour.snapshot.training_job import MIN_TRAINING_STEPS, RESULT_FILE, TrainingJob, TrainingResult
from dujour.storage.atomic_files import write_atomically, write_record
from dujour_trainers.code_importer import install_model_code
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.export import export_model
from dujour_trainers.models.base import MetricReporter, TimeBudget, Trainer
from dujour_trainers.models.registry import get_trainer_class, parse_recipe_settings
from dujour_trainers.stages import plan_stages
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.lr_schedule import RESERVED_SECONDS
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend

logger = logging.getLogger(__name__)

MAX_CURVE_POINTS = 100


def _create_reporter(tensorboard_directory: Path, curve: list[dict[str, float]]) -> MetricReporter:
    """Return a function that logs a step's metrics, writes them for TensorBoard and appends them to `curve`."""
    # The writer is created lazily, because creating it freezes TensorFlow's device configuration.
    get_writer = cache(lambda: tf.summary.create_file_writer(str(tensorboard_directory)))

    def report_metrics(step: int, metrics: dict[str, float]) -> None:
        writer = get_writer()
        finite_metrics = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
        curve.append({"step": step} | finite_metrics)
        logger.info("step %d, %s", step, ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        with writer.as_default():
            for name, value in metrics.items():
                tf.summary.scalar(name, value, step=step)
        writer.flush()

    return report_metrics


def _create_checkpoint(job: TrainingJob) -> Checkpoint:
    """Return the checkpoint of `job`, whose filename has a digest of everything that training depends on."""
    file_sizes = [(path.name, path.stat().st_size) for path in sorted(job.snapshot.rglob("*.*"))]
    digest = compute_digest([job.recipe.key, job.seed, job.budget, file_sizes, __version__])
    directory = job.checkpoints or job.out.parent
    return Checkpoint(directory / f"{job.out.name}.{digest}.checkpoint", job.checkpoint_seconds)


def _warn_if_budget_is_too_small(job: TrainingJob, trainer: Trainer, budget: TimeBudget) -> None:
    if budget.remaining_seconds < RESERVED_SECONDS and trainer.step_count == MIN_TRAINING_STEPS:
        logger.warning(
            "The budget of %.3g s allows too few steps, so training exceeded it to reach the minimum of %d steps. "
            "Raise `training.budget` or `--budget` for a better model.",
            job.budget,
            MIN_TRAINING_STEPS,
        )


def _train_stages(job: TrainingJob, trainer: Trainer, checkpoint: Checkpoint, output_directory: Path) -> float:
    """Train from scratch in the first stage and fine-tune in the others, and export the model after each.

    Returns:
        The seconds of training, which exclude the exports.
    """
    total_seconds = job.budget or math.inf
    train_seconds = 0.0
    cutoff_timestamp = None
    for stage in plan_stages(job, trainer.eval_budget_fraction):
        budget = TimeBudget(stage.deadline_fraction * total_seconds - train_seconds)
        trainer.stage = stage
        likes = trainer.read_likes(stage.snapshot)
        if cutoff_timestamp is None:
            trainer.fit(likes, budget, checkpoint)
            _warn_if_budget_is_too_small(job, trainer, budget)
        else:
            trainer.fine_tune(likes, cutoff_timestamp, budget)
        train_seconds += budget.elapsed_seconds
        cutoff_timestamp = int(likes.timestamps.max(initial=0))
        if stage.name == WINDOW_MODEL and trainer.step_count == 0:  # There is no trained network to fine-tune.
            cutoff_timestamp = None
        export_model(trainer.build_servable(), trainer.catalog, output_directory / stage.name)
        gc.collect()  # The export holds a table with a row per place, in a reference cycle.
    return train_seconds


def run_job(job: TrainingJob) -> None:
    """Train `job.recipe` on `job.snapshot`, and write the model and the result to `job.out` atomically.

    Raises:
        DujourError: If the recipe's settings are invalid, an input cannot be read, or training diverges.
    """
    install_model_code(job.recipe.code, job.base)
    settings = parse_recipe_settings(job.recipe.name, job.recipe.model, job.recipe.settings)
    trainer_class = get_trainer_class(job.recipe.model)
    checkpoint = _create_checkpoint(job)
    if not checkpoint.path.exists():
        shutil.rmtree(job.tensorboard, ignore_errors=True)
    curve: list[dict[str, float]] = []
    report_metrics = _create_reporter(job.tensorboard, curve)
    keras.utils.set_random_seed(job.seed)

    catalog = TrainingCatalog.from_snapshot(job.snapshot)
    trainer = trainer_class(settings, catalog, job.seed, report_metrics, TensorFlowBackend.from_settings)
    trainer.download_resources()
    with write_atomically(job.out) as staging_directory:
        train_seconds = _train_stages(job, trainer, checkpoint, staging_directory)
        curve_stride = len(curve) // MAX_CURVE_POINTS + 1
        result = TrainingResult(
            train_seconds=round(train_seconds, 2),
            details=trainer.details,
            curve=curve[::curve_stride],
            step_count=trainer.step_count,
        )
        write_record(staging_directory / RESULT_FILE, result)
    for checkpoint_path in checkpoint.path.parent.glob(f"{job.out.name}.*.checkpoint"):
        checkpoint_path.unlink()
