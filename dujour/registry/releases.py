"""The registry of releases, each a recipe trained on one day. It is also TensorFlow Serving's model repository."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import RootModel

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.registry.recipes import Recipe
from dujour.storage.atomic_files import read_record, write_record
from dujour.storage.base import MANIFEST_FILE
from dujour.storage.factory import get_store
from dujour.storage.local_store import Store
from dujour.storage.replicated_record import ReplicatedRecord

USER_VECTORS_FILE = "user_vectors.npy"


class SimilarUsersGateResult(FrozenModel):
    """The offline gate's result for the similar users of a release's evaluation model."""

    scores: dict[str, float]
    passed: bool
    reason: str


class OfflineGateResult(FrozenModel):
    """The offline gate's result for a release's evaluation model."""

    cut: date | None = None  # the cutoff date: the last day of the evaluation model's training data
    scores: dict[str, float] = {}
    worse_than: list[Literal["popular", "serving", "source"]] = []  # "source" is one of a ranker's own retrievers.
    supersedes: list[str] = []  # the keys of a ranker's sources, if none of them is significantly better than it
    beats: list[str] = []  # the keys of that day's recipes than which it is significantly better
    reason: str
    is_trained: bool = True  # False for a network that took fewer than `MIN_TRAINING_STEPS` optimizer steps
    similar: SimilarUsersGateResult | None = None  # set for the recipe that serves similar users

    @property
    def passed(self) -> bool:
        return self.is_trained and not self.worse_than

    @property
    def reasons(self) -> str:
        return f"{self.reason} {self.similar.reason}" if self.similar else self.reason


class Manifest(FrozenModel):
    format: Literal[1, 2] = 2  # Format 1 has no `overrides` in its recipe, which derives them.
    number: int = 0
    recipe: Recipe  # with the settings that it was trained with, whatever the defaults are now
    day: date
    run: str
    batch: int
    seed: int
    version: str
    created: datetime
    train_seconds: float
    training: dict[str, float | str]
    curve: list[dict[str, float]] = []
    offline: OfflineGateResult
    recall: dict[str, float] = {}  # the recall@10 of each vector index, against exact search
    drift: dict[str, float] = {}  # the mean cosine distance of its vectors from those published before, by view
    checksums: dict[str, str] = {}
    pending_checksums: dict[str, str] = {}  # Also valid, for the files that `dujour forget` is replacing.

    @property
    def has_user_embeddings(self) -> bool:
        return USER_VECTORS_FILE in self.checksums


def find_newest_releases(manifests: Iterable[Manifest]) -> dict[str, Manifest]:
    """Return each recipe's newest release by recipe name: of those with the latest `day`, the last one published.

    A backfill publishes an earlier day under a higher number, so the number alone does not identify it.
    """
    sorted_manifests = sorted(manifests, key=lambda manifest: (manifest.day, manifest.number))
    return {manifest.recipe.name: manifest for manifest in sorted_manifests}


class _ReleaseCounter(RootModel[int]):
    root: int = 0


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class ReleaseRegistry:
    """Publishes, lists and verifies the numbered releases of `workspace`."""

    workspace: Workspace

    @property
    def directory(self) -> Path:
        return self.workspace.paths.releases

    def get_path(self, number: int) -> Path:
        return self.directory / str(number)

    @property
    def _store(self) -> Store:
        return get_store(self.workspace)

    def read_manifest(self, number: int) -> Manifest:
        return self._store.read_record(self.get_path(number) / MANIFEST_FILE, Manifest)

    def list_manifests(self) -> list[Manifest]:
        """Return the manifest of every release, in ascending order of number."""
        paths = self._store.fetch_files(self._store.list_files(self.directory, f"[0-9]*/{MANIFEST_FILE}"))
        return sorted((read_record(path, Manifest) for path in paths), key=lambda manifest: manifest.number)

    def _allocate_number(self) -> int:
        """Return an unused release number. The counter has its own file, so a deleted release's is never reused."""
        latest_number = self._store.get_latest_number(self.directory)

        def increment_counter(counter: _ReleaseCounter) -> _ReleaseCounter:
            return _ReleaseCounter(max(counter.root, latest_number) + 1)

        return self._store.update_record(
            self.workspace.paths.release_counter, _ReleaseCounter(), increment_counter
        ).root

    def publish_release(
        self, model_directory: Path, manifest: Manifest, finalize: Callable[[Path], Mapping[str, Any] | None]
    ) -> Manifest:
        """Copy `model_directory` to a new release atomically, and return its manifest with the number and checksums.

        `finalize` receives the staging directory before the release is visible. It may validate the copy, add files to
        it, and return values for fields of `manifest`.
        """
        # Releases without a state file mean that the state was lost, so an empty state precedes the first release.
        if not self._store.get_latest_number(self.directory):
            ReplicatedRecord(self.workspace, self.workspace.paths.state, FrozenModel()).create_record(FrozenModel())
        number = self._allocate_number()
        with self._store.write_atomically(self.get_path(number)) as staging_path:
            shutil.copytree(model_directory, staging_path)
            manifest_fields = finalize(staging_path) or {}
            manifest = manifest.replace(**manifest_fields)
            paths = sorted(path for path in staging_path.rglob("*") if path.is_file())
            checksums = {path.relative_to(staging_path).as_posix(): compute_checksum(path) for path in paths}
            manifest = manifest.replace(number=number, checksums=checksums)
            write_record(staging_path / MANIFEST_FILE, manifest)
        return manifest

    def _find_corrupt_files(self, number: int) -> list[Path]:
        """Pull the release `number`, and return the paths that are missing or do not match their checksums."""
        directory = self._store.pull_path(self.get_path(number))
        manifest = self.read_manifest(number)
        corrupt_paths = [
            directory / name
            for name, checksum in manifest.checksums.items()
            if not (directory / name).is_file()
            or compute_checksum(directory / name) not in (checksum, manifest.pending_checksums.get(name))
        ]
        if corrupt_paths and self.read_manifest(number) != manifest:  # `dujour forget` replaced a file meanwhile.
            return self._find_corrupt_files(number)
        return corrupt_paths

    def fetch_verified(self, number: int) -> Path:
        """Verify the checksums of the release `number`, and return its local directory.

        A corrupt local copy of a file on S3 is downloaded again.

        Raises:
            DujourError: If a stored file is missing or corrupt.
        """
        corrupt_paths = self._find_corrupt_files(number)
        if corrupt_paths and self._store.shared:
            for path in corrupt_paths:
                path.unlink(missing_ok=True)
            corrupt_paths = self._find_corrupt_files(number)
        if corrupt_paths:
            relative_path = corrupt_paths[0].relative_to(self.get_path(number))
            raise DujourError(
                f"Release {number} is damaged: {relative_path} is missing or does not match its checksum.",
                "Restore it from a backup, or let the next day's run replace it.",
            )
        return self.get_path(number)
