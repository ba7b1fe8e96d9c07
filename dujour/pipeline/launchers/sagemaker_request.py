"""Translates a training job to SageMaker: its input channels, its request parameters and its output archive."""

import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dujour.core.base_model import compute_digest
from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.pipeline.launchers.sagemaker_client import JobDescription
from dujour.snapshot.training_job import RESULT_FILE, TrainingJob, TrainingResult
from dujour.storage import aws
from dujour.storage.atomic_files import STAGING_PREFIX, read_record, write_atomically, write_record
from dujour.storage.factory import get_store
from dujour.storage.s3_object import split_url

JOB_FILE = "/opt/ml/input/data/job/job.json"
_CONTAINER_ROOT = Path("../../..")  # /opt/ml, relative to the directory of JOB_FILE.
_MAX_RECIPE_NAME_LENGTH = 24


def get_job_name_prefix(workspace: Workspace) -> str:
    """Return the prefix that the names of all SageMaker jobs of `workspace` share."""
    return f"dujour-{compute_digest(workspace.settings.storage.url)}-"


@dataclass(frozen=True)
class JobRequest:
    """Holds the S3 locations and the request parameters of `job`, for all of its attempts."""

    workspace: Workspace
    job: TrainingJob

    def _get_s3_uri(self, path: Path) -> str:
        return f"{self.workspace.settings.storage.url}/{path.relative_to(self.workspace.paths.home).as_posix()}/"

    @property
    def directory(self) -> Path:
        """The directory of SageMaker-only files. Attempts share it, so each resumes from the last checkpoint."""
        return self.workspace.paths.sagemaker / self._job_digest

    @cached_property
    def _job_digest(self) -> str:
        return compute_digest(self._get_s3_uri(self.job.out))

    def get_job_name(self, attempt: int) -> str:
        """Return the job name of `attempt`. It is the same on every host, so that a retried task finds its job."""
        recipe_name = self.job.recipe.name[:_MAX_RECIPE_NAME_LENGTH].replace("_", "-")
        return f"{get_job_name_prefix(self.workspace)}{recipe_name}-{self._job_digest}-{attempt}"

    def upload_inputs(self) -> None:
        """Upload the job file, and the word vectors if the recipe's `words` setting is a local path."""
        job = self.job
        container_job = job.replace(
            snapshot=Path("../snapshot"),
            sources=[Path(f"../source{index}") for index in range(len(job.sources))],
            out=_CONTAINER_ROOT / "model/out",
            tensorboard=_CONTAINER_ROOT / "model/tensorboard",
            checkpoints=_CONTAINER_ROOT / "checkpoints",
            failure=_CONTAINER_ROOT / "output/failure",
            base=Path(),
            threads=0,
        )
        with get_store(self.workspace).write_atomically(self.directory / "job") as staging_directory:
            staging_directory.mkdir()
            words = job.recipe.settings.get("words")
            words_path = job.base / Path(words).expanduser() if words and isinstance(words, str) else None
            if words_path and words_path.exists():
                copy_path = staging_directory / f"local-{words_path.name}"
                if words_path.is_dir():
                    shutil.copytree(words_path, copy_path)
                else:
                    shutil.copyfile(words_path, copy_path)
                container_job = container_job.replace(recipe=job.recipe.with_overrides({"words": copy_path.name}))
            write_record(staging_directory / "job.json", container_job)

    def build_parameters(self, instance_type: str) -> dict[str, Any]:
        """Return the parameters of CreateTrainingJob, except for the job name."""
        settings = self.workspace.settings.sagemaker
        channels = {"job": self.directory / "job", "snapshot": self.job.snapshot}
        channels |= {f"source{index}": source for index, source in enumerate(self.job.sources)}
        max_runtime_seconds = max(1, round(settings.max_hours * 3600))
        stopping_condition = {"MaxRuntimeInSeconds": max_runtime_seconds}
        if settings.spot:
            stopping_condition["MaxWaitTimeInSeconds"] = 2 * max_runtime_seconds + round(settings.wait_minutes * 60)
        return {
            "RoleArn": settings.role,
            "AlgorithmSpecification": {
                "TrainingImage": settings.image,
                "TrainingInputMode": "File",
                "ContainerEntrypoint": ["python", "-P", "-m", "dujour_trainers"],
                "ContainerArguments": [JOB_FILE],
            },
            "InputDataConfig": [
                {
                    "ChannelName": name,
                    "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": self._get_s3_uri(path)}},
                }
                for name, path in channels.items()
            ],
            "OutputDataConfig": {"S3OutputPath": self._get_s3_uri(self.directory / "output")},
            "CheckpointConfig": {"S3Uri": self._get_s3_uri(self.directory / "checkpoints")},
            "ResourceConfig": {"InstanceType": instance_type, "InstanceCount": 1, "VolumeSizeInGB": settings.volume_gb},
            "EnableManagedSpotTraining": settings.spot,
            "StoppingCondition": stopping_condition,
            "ProfilerConfig": {"DisableProfiler": True},
        }

    def download_output(self, description: JobDescription, billed_seconds: int) -> bool:
        """Extract a completed job's output to the paths that local training uses. Return False if it was removed."""
        job = self.job
        job_name = description["TrainingJobName"]
        bucket, key = split_url(description["ModelArtifacts"]["S3ModelArtifacts"])
        if not get_store(self.workspace).has_path(self.directory / "output" / job_name):
            return False
        job.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=job.out.parent) as temporary_name:
            archive_path = Path(temporary_name) / "model.tar.gz"
            extracted_directory = Path(temporary_name) / "files"
            aws.get_aws_client("s3").download_file(bucket, key, str(archive_path))
            with tarfile.open(archive_path) as archive:
                archive.extractall(extracted_directory, filter="data")
            result_path = extracted_directory / "out" / RESULT_FILE
            if not result_path.exists():
                raise DujourError(
                    f"The SageMaker job {job_name} wrote no {RESULT_FILE}.",
                    "Set `sagemaker.image` to dujour's trainer image.",
                )
            result = read_record(result_path, TrainingResult)
            billing_details = {
                "sagemaker_job": job_name,
                "instance": description["ResourceConfig"]["InstanceType"],
                "capacity": "spot" if description.get("EnableManagedSpotTraining") else "on demand",
                "billed_seconds": float(billed_seconds),
            }
            write_record(result_path, result.replace(details=result.details | billing_details))
            for name, target_directory in (("tensorboard", job.tensorboard), ("out", job.out)):
                if (extracted_directory / name).exists():
                    shutil.rmtree(target_directory, ignore_errors=True)
                    with write_atomically(target_directory) as staging_path:
                        (extracted_directory / name).rename(staging_path)
        return True
