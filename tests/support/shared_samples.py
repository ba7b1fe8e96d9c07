"""Builds each sample workspace once for all pytest-xdist workers."""

import os
import shutil
from contextlib import contextmanager

from filelock import FileLock

from tests.support.helpers import SampleWorkspace


@contextmanager
def lock_shared_sample(build_sample, tmp_path_factory):
    """Yield the workspace of `build_sample(root)` under an exclusive lock. The first worker to need it builds it."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    root = session_directory / "samples" / build_sample.__name__ / "sample"
    completion_marker = root.with_name("complete")
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_name("lock")):
        if not completion_marker.exists():
            shutil.rmtree(root, ignore_errors=True)  # Another worker's build may have failed.
            build_sample(root)
            completion_marker.touch()
        yield SampleWorkspace(root)


def copy_shared_sample(build_sample, tmp_path_factory):
    """Return this worker's copy of the workspace of `build_sample`.

    Workers do not share one copy, because even a reader creates and removes lock files and SQLite's WAL files.
    """
    with lock_shared_sample(build_sample, tmp_path_factory) as sample:
        return sample.copy(tmp_path_factory.mktemp(build_sample.__name__))
