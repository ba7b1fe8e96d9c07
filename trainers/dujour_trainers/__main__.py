"""The entry point of a training job, shared by local runs, SageMaker and `dujour evaluate`."""

import json
import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from dujour import __version__
from dujour.core.errors import DujourError, UsageError
from dujour.core.process import import_tensorflow, install_sigterm_handler, log_to_stderr, reduce_gc_frequency
from dujour.snapshot.training_job import TrainingJob
from dujour.storage.atomic_files import read_record, write_text
from dujour_trainers.gpu import preload_cusolver, validate_gpu_count
from dujour_trainers.privileges import drop_privileges


def _exit_on_stdin_close() -> None:
    """Block until standard input closes, as it does when the parent process exits, and then exit."""
    os.read(0, 1)
    os._exit(1)


def _run_job_file(job_file: Path) -> None:
    job = read_record(job_file, TrainingJob).resolve_paths(job_file.parent)
    os.chdir(job.base)
    reduce_gc_frequency()
    preload_cusolver()
    tf = import_tensorflow()
    validate_gpu_count(len(tf.config.list_physical_devices("GPU")))
    from dujour_trainers.job import run_job

    install_sigterm_handler()
    if job.tethered:
        threading.Thread(target=_exit_on_stdin_close, daemon=True).start()
    log_to_stderr(prefix=f"{job.recipe.name}: ")
    tf.config.threading.set_intra_op_parallelism_threads(job.threads)
    tf.config.threading.set_inter_op_parallelism_threads(job.threads)
    threadpool_limits(job.threads or None)  # A fork's libraries were loaded without the job's environment.
    run_job(job)


def main(job_file: Path) -> None:
    """Run the job. On any exception, write its failure file: the cause, and then the remedy as the last line."""
    job_fields = json.loads(job_file.read_text(encoding="utf-8"))  # The schema may differ between versions.
    failure_path = job_file.absolute().parent / job_fields.get("failure", "job.error")
    job_version = job_fields.get("version", __version__)
    try:
        drop_privileges(job_file)
        if job_version != __version__:
            raise UsageError(
                f"The trainer has version {__version__}, but the job has version {job_version}.", "Rebuild the image."
            )
        _run_job_file(job_file)
    except DujourError as error:
        write_text(failure_path, f"{error.cause}\n{error.hint}")
        sys.exit(error.exit_code)
    except Exception as error:
        # The exception precedes its traceback, because SageMaker reports only the first 1,024 characters.
        summary = f"Training {job_fields['recipe']['name']} failed with {type(error).__name__}: {error}"
        with suppress(OSError):
            write_text(failure_path, f"{summary}\n{''.join(traceback.format_tb(error.__traceback__))}")
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
