"""The specification and the outputs of a training job. `layout` describes its input, the snapshot.

OUT/model/, OUT/probe/    the model and the evaluation model
OUT/window/               of a ranker's source only: the model at the cutoff of window 0
OUT/result.json           written last
"""

from pathlib import Path

from dujour import __version__
from dujour.core.base_model import FrozenModel
from dujour.registry.recipes import Recipe

MODEL_DIRECTORY = "model"
RESULT_FILE = "result.json"

MIN_TRAINING_STEPS = 40  # a network with fewer optimizer steps is untrained. No time budget stops one earlier.


class TrainingJob(FrozenModel):
    """The specification of a training job. In its JSON file, paths are relative to that file's directory."""

    snapshot: Path
    out: Path
    tensorboard: Path
    recipe: Recipe
    seed: int
    budget: float  # seconds; 0 for none
    threads: int = 0  # 0 for every core
    checkpoint_seconds: float = 60
    sources: list[Path] = []  # the `out` of each of the recipe's sources
    is_source: bool = False  # whether a ranker reads this job's output, so that it also exports OUT/window
    base: Path = Path()  # the directory against which relative paths in the recipe are resolved
    checkpoints: Path | None = None  # a directory; by default the parent of `out`
    failure: Path = Path("job.error")  # the file to which an error message is written
    version: str = __version__
    tethered: bool = False  # whether to exit when standard input closes, so that the job cannot outlive a killed run

    def resolve_paths(self, base_directory: Path) -> "TrainingJob":
        """Return a copy with every path resolved against `base_directory`."""
        paths = {name: (base_directory / value).resolve() for name, value in self if isinstance(value, Path)}
        return self.replace(**paths, sources=[(base_directory / source).resolve() for source in self.sources])


class TrainingResult(FrozenModel):
    train_seconds: float
    details: dict[str, float | str]
    curve: list[dict[str, float]] = []  # a sample of the reported metrics, each with its `step`
    step_count: int | None = None  # optimizer steps from scratch, without fine-tuning; None if it is not a network
