"""The sections for infrastructure: `schedule`, `retention`, `storage`, `sagemaker` and `spark`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from dujour.core.base_model import FrozenModel
from dujour.core.settings.field_types import RecipeName, StringList


class ScheduleSettings(FrozenModel):
    """The Airflow schedules and retries."""

    cron: str = Field(
        "0 2 * * *",
        description="The cron schedule, in `logs.timezone`, on which Airflow runs the previous day. If empty, runs "
        "are manual.",
    )
    maintenance: str = Field(
        "30 * * * *", description="The cron schedule of the maintenance DAG, in UTC. If empty, runs are manual."
    )
    tuning: str = Field(
        "0 12 * * 0",
        description="The cron schedule, in `logs.timezone`, of the DAG that tunes the champion and proposes a "
        "challenger. If empty, runs are manual.",
    )
    wait_hours: float = Field(
        6, ge=0, description="The number of hours that a scheduled run waits for the day's logs before it fails."
    )
    retries: int = Field(
        2,
        ge=0,
        description="The number of retries of a failed task. Rejected data and invalid settings are not retried.",
    )
    retry_seconds: float = Field(60, ge=0, description="The delay before each retry, in seconds.")


class RetentionSettings(FrozenModel):
    """How long maintenance keeps old files."""

    days: int = Field(14, ge=2, description="The number of days for which unused releases and run files are kept.")
    feature_days: int = Field(
        0, ge=0, description="The number of days of features that the offline store keeps. 0 keeps all."
    )


class StorageSettings(FrozenModel):
    """A workspace that hosts share on S3."""

    url: Annotated[str, BeforeValidator(lambda url: str(url).rstrip("/"))] = Field(
        "",
        pattern=r"^$|^s3://[a-z0-9][a-z0-9.-]+(/[\w.=-]+)*$",
        description='The S3 location of a shared workspace, such as "s3://bucket/dujour". If empty, the workspace is '
        "local.",
    )
    cache: str = Field(
        "",
        description="The directory in which this host caches files from `storage.url`. If empty, it is the workspace "
        "directory.",
    )
    lease_seconds: float = Field(
        60, ge=1, description="The number of seconds after which the locks of an unresponsive host expire."
    )


class SageMakerSettings(FrozenModel):
    """Training jobs on SageMaker."""

    image: str = Field(
        "", description="The URI of the trainer image in ECR. If empty, training runs on the task's host."
    )
    role: str = Field("", description="The ARN of the IAM role for training jobs.")
    instances: StringList = Field(
        ["ml.g5.xlarge", "ml.g6.xlarge", "ml.g5.2xlarge"],
        min_length=1,
        description="The instance types, in order of preference. The next is tried when one has no capacity.",
    )
    spot: bool = Field(
        True, description="Whether jobs use spot instances. An interrupted job resumes from its checkpoint."
    )
    max_hours: float = Field(6, gt=0, le=120, description="The maximum run time of a job, in hours.")
    wait_minutes: float = Field(
        20, gt=0, description="The number of minutes that a job waits for capacity of one instance type."
    )
    volume_gb: int = Field(100, ge=1, description="The size of a job's disk, in GB.")
    local: list[RecipeName] = Field(
        ["popular"], description="The recipes that need no GPU, and train on the task's host instead."
    )


class SparkSettings(FrozenModel):
    """Spark as the query engine."""

    master: str = Field(
        "",
        description='The Spark master for ingest, validation and features, such as "spark://host:7077" or "yarn". If '
        "empty, DuckDB runs them.",
    )
    config: dict[str, str | int | bool] = Field(
        {}, description='The Spark configuration properties, such as {"spark.executor.memory" = "16g"}.'
    )
