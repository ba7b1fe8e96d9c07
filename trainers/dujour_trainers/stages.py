"""The stages of a training job. Each trains on the data up to a later cutoff, and exports a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dujour.registry.artifacts import EVAL_MODEL, WINDOW_MODEL
from dujour.snapshot.layout import get_window_directory
from dujour.snapshot.training_job import MODEL_DIRECTORY, TrainingJob

WINDOW_BUDGET_FRACTION = 0.75  # The window stage's deadline, as a fraction of the next stage's.


@dataclass(frozen=True)
class TrainingStage:
    name: str  # the subdirectory of the job's output: WINDOW_MODEL, EVAL_MODEL or MODEL_DIRECTORY
    snapshot: Path  # the directory of the feature tables at this stage's cutoff
    root_snapshot: Path  # the job's snapshot, which contains the other stages' and the windows
    sources: Mapping[str, Path]  # the output directory of each source's job, by recipe name, in the recipe's order
    deadline_fraction: float  # the fraction of the job's time budget that may have elapsed when this stage ends


def plan_stages(job: TrainingJob, eval_budget_fraction: float) -> list[TrainingStage]:
    """Return the stages of `job`, from the earliest cutoff to the whole snapshot.

    There is an evaluation stage if the snapshot has an EVAL_MODEL subdirectory. A ranker's source starts at window 0,
    so that the ranker can train on its scores for events that it has not seen.
    """
    sources = {recipe.name: directory for recipe, directory in zip(job.recipe.sources, job.sources, strict=True)}
    stages = [TrainingStage(MODEL_DIRECTORY, job.snapshot, job.snapshot, sources, 1.0)]
    eval_snapshot = job.snapshot / EVAL_MODEL
    if eval_snapshot.is_dir():
        stages.insert(0, TrainingStage(EVAL_MODEL, eval_snapshot, job.snapshot, sources, eval_budget_fraction))
    window_snapshot = get_window_directory(job.snapshot, 0)
    if job.is_source and window_snapshot.is_dir():
        deadline_fraction = WINDOW_BUDGET_FRACTION * stages[0].deadline_fraction
        stages.insert(0, TrainingStage(WINDOW_MODEL, window_snapshot, job.snapshot, sources, deadline_fraction))
    return stages
