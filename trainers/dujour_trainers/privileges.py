"""Lets the trainer image start as root, as SageMaker's mounts require, and train as another user."""

import os
import pwd
from pathlib import Path

USER_VARIABLE = "DUJOUR_TRAINER_USER"
_SAGEMAKER_JOB_FILE = "input/data/job/job.json"  # relative to /opt/ml
_SAGEMAKER_OUTPUT_DIRECTORIES = ("model", "checkpoints", "output")


def drop_privileges(job_file: Path) -> None:
    """If this process is root and USER_VARIABLE is set, give that user SageMaker's outputs, and switch to it."""
    user_name = os.environ.get(USER_VARIABLE)
    if not user_name or os.geteuid() != 0:
        return
    user = pwd.getpwnam(user_name)
    if job_file.match(_SAGEMAKER_JOB_FILE):
        for name in _SAGEMAKER_OUTPUT_DIRECTORIES:
            directory = job_file.parents[3] / name
            directory.mkdir(exist_ok=True)
            for path in (directory, *directory.rglob("*")):
                os.lchown(path, user.pw_uid, user.pw_gid)
    os.initgroups(user_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    os.environ["HOME"] = user.pw_dir  # Keras, Numba and Hugging Face write their caches there.
