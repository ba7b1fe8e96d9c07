"""Runs a training job in a subprocess."""

import logging
import os
import tempfile
from collections import deque
from pathlib import Path

from dujour.core.errors import DujourError, UsageError, detect_disk_full_error
from dujour.core.process import cancellation_event
from dujour.pipeline.launchers.fork_server import open_fork_server
from dujour.snapshot.training_job import RESULT_FILE, TrainingJob, TrainingResult
from dujour.storage.atomic_files import read_record, write_record

logger = logging.getLogger(__name__)

_OUTPUT_TAIL_LINES = 30


def run_local_job(job: TrainingJob) -> TrainingResult:
    """Run `job` unless its result exists. Progress lines are logged, and other output is kept for the error message.

    Raises:
        DujourError: If the job fails, is killed or is cancelled.
    """
    if not (job.out / RESULT_FILE).exists():
        with tempfile.TemporaryDirectory(prefix="dujour-") as temporary_name:
            job_path = Path(temporary_name) / "job.json"
            job = job.replace(tethered=True, failure=job_path.with_suffix(".error")).resolve_paths(Path.cwd())
            write_record(job_path, job)
            _run_subprocess(job, job_path)
    return read_record(job.out / RESULT_FILE, TrainingResult)


def build_job_environment(job: TrainingJob) -> dict[str, str]:
    """Return this process's environment, with BLAS and OpenMP limited to `job.threads` unless that is 0."""
    limits = {"OPENBLAS_NUM_THREADS": str(job.threads), "OMP_NUM_THREADS": str(job.threads)} if job.threads else {}
    return os.environ | limits


def _run_subprocess(job: TrainingJob, job_path: Path) -> None:
    output_tail: deque[str] = deque(maxlen=_OUTPUT_TAIL_LINES)

    def handle_line(line: str) -> None:
        if cancellation_event.is_set():
            raise DujourError("The run was cancelled.")
        if line.startswith(f"{job.recipe.name}: "):
            logger.info("%s", line.rstrip())
        else:
            output_tail.append(line)

    with open_fork_server() as server:
        exit_code = server.run_job(job_path, build_job_environment(job), handle_line)
    if job.failure.exists():
        error_class = UsageError if exit_code == UsageError.exit_code else DujourError
        cause, _, hint = job.failure.read_text(encoding="utf-8").rpartition("\n")
        raise detect_disk_full_error(cause) or error_class(cause, hint)
    if exit_code < 0:
        raise DujourError(
            f"Training {job.recipe.name} was killed by signal {-exit_code}.",
            "Unless it was stopped manually, the host probably ran out of memory. Run the day again.",
        )
    if exit_code:
        output = "".join(output_tail)
        raise detect_disk_full_error(output) or DujourError(f"Training {job.recipe.name} failed:\n{output}")
