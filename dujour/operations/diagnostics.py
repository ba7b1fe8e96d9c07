"""Checks each service that a workspace uses. A check returns a summary, or raises a DujourError with a hint."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dujour import __version__
from dujour.core.errors import DujourError
from dujour.core.settings import AttributeSettings
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.ingest.attribute_checks import check_attributes
from dujour.data.ingest.report import describe_held_change
from dujour.data.readers.database.partition import DatabasePartition
from dujour.data.readers.database.source_names import is_sql_source
from dujour.data.readers.input_files import FORMAT_HINT
from dujour.data.readers.sources import find_configured_inputs
from dujour.data.stored_frames import find_frame_files
from dujour.data.validation.suite_files import list_suite_files
from dujour.deployment.state_store import read_state
from dujour.deployment.webhook import count_undelivered_messages
from dujour.features.feast.health import ERROR_MESSAGES, StoreStatus, get_store_status
from dujour.features.offline_store import read_online_state
from dujour.pipeline.dag_validation import validate_dag_file
from dujour.pipeline.recipe_validation import validate_recipes
from dujour.registry.model_code import is_class_path
from dujour.registry.recipes import expand_sources, load_configured_recipes
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import write_atomically
from dujour.storage.factory import get_store

MIN_FREE_BYTES = 1 << 30
_REDIS_TIMEOUT_SECONDS = 5
_ECR_IMAGE_PATTERN = re.compile(r"(\d{12})\.dkr\.ecr\.([\w-]+)\.amazonaws\.com(?:\.cn)?/([^:@]+)(?::([^@]+)|@(.+))?")


class DiagnosticResult(NamedTuple):
    """The outcome of one check. The field names are the keys that `dujour doctor --json` prints."""

    check: str
    ok: bool
    found: str
    remedy: str = ""


def _check_recipes(workspace: Workspace) -> str:
    recipes = load_configured_recipes(workspace)
    validate_recipes(recipes.values(), workspace.root)
    custom_recipes = [recipe for recipe in expand_sources(recipes.values()) if is_class_path(recipe.model)]
    summary = ", ".join(recipes)
    if not custom_recipes:
        return summary
    from dujour.operations.model_check import check_custom_models

    return f"{summary}. {check_custom_models(workspace, custom_recipes)}"


def _check_log_sources(workspace: Workspace) -> str:
    summaries = []
    for schema in workspace.settings.schema.input_tables:
        source = getattr(workspace.settings.logs, schema.name)
        inputs = find_configured_inputs(workspace.settings, schema, workspace.root)
        if is_sql_source(source):
            row_count = sum(partition.row_count for partition in inputs if isinstance(partition, DatabasePartition))
            summaries.append(f"{row_count:,} rows of {schema.name} in the database")
        elif inputs:
            summaries.append(f"{len(inputs):,} files of {schema.name}")
        elif source:
            raise DujourError(
                f"{source} matches no file in a supported format.", f"Correct `logs.{schema.name}`. {FORMAT_HINT}"
            )
        frame_count = len(find_frame_files(workspace, schema.name))
        if frame_count:
            summaries.append(f"{frame_count:,} stored frames of {schema.name}")
    return ", ".join(summaries) or "Only posted events are read."


def _check_stored_log(workspace: Workspace) -> str:
    log = EventLog.open(workspace)
    if log.held_changes:
        messages = [describe_held_change(name, change.findings) for name, change in log.held_changes.items()]
        raise DujourError(" ".join(messages))
    return f"It has {len(log.days):,} days, and no held table update."


def _check_suites(workspace: Workspace) -> str:
    from dujour.operations.suite_check import check_suites

    return check_suites(workspace)


def _check_sql_views(workspace: Workspace) -> str:
    from dujour.features.sql_views.validation import check_sql_views

    return check_sql_views(workspace)


def _check_scenarios(workspace: Workspace) -> str:
    from dujour.operations.scenario_check import check_scenarios

    return check_scenarios(workspace)


def _check_disk(workspace: Workspace) -> str:
    probe_path = workspace.paths.write_probe
    try:
        with write_atomically(probe_path) as staging_path:
            staging_path.touch()
        probe_path.unlink(missing_ok=True)
    except OSError as error:
        hint = "Grant this user write permission, or if `storage.url` is set, change `storage.cache`."
        raise DujourError(f"{workspace.paths.data} cannot be written: {error.strerror}.", hint) from None
    free_bytes = shutil.disk_usage(workspace.paths.data).free
    summary = f"{free_bytes / 2**30:,.1f} GB are free at {workspace.paths.data}."
    if free_bytes < MIN_FREE_BYTES:
        raise DujourError(summary, "Free disk space, or lower `retention.days`.")
    return summary


def _check_bucket(workspace: Workspace) -> str:
    from dujour.storage import aws
    from dujour.storage.s3_object import S3Object, split_url

    store = get_store(workspace)
    store.has_path(workspace.paths.state)
    url = workspace.settings.storage.url
    probe_address = store.get_address(workspace.paths.write_probe)
    probe = S3Object(*split_url(f"{probe_address}-{uuid.uuid4().hex}"))
    with aws.translate_aws_errors(url):
        first_version = probe.compare_and_swap(None, b"1")
        probe.compare_and_swap(first_version, b"2")
        ignores_conditions = probe.compare_and_swap(None, b"3") or probe.compare_and_swap(first_version, b"4")
        aws.get_aws_client("s3").delete_object(Bucket=probe.bucket, Key=probe.key)
    if ignores_conditions:
        raise DujourError(
            f"{url} ignores conditional writes.", "Use an object store that supports If-Match and If-None-Match."
        )
    return f"{url} allows listing, writing and deleting, and supports conditional writes."


def _check_releases(workspace: Workspace) -> str:
    state = read_state(workspace)
    release_numbers = sorted(set(state.version_labels.values()))
    if not release_numbers:
        return "No release is deployed yet."
    for number in release_numbers:
        ReleaseRegistry(workspace).fetch_verified(number)
    return f"The checksums of {', '.join(map(str, release_numbers))} are valid. The last run was for {state.day}."


def _check_redis(workspace: Workspace) -> str:
    from redis import RedisError

    from dujour.core.redis_connection import connect_redis

    try:
        info = connect_redis(workspace.settings.features.redis, _REDIS_TIMEOUT_SECONDS).info()
    except RedisError as error:
        raise DujourError(f"Redis cannot be used: {error}", "Start it, or correct `features.redis`.") from None
    if info.get("maxmemory") and info["maxmemory_policy"].startswith("allkeys"):
        raise DujourError("Redis evicts keys when it reaches `maxmemory`.", "Set its `maxmemory-policy` to noeviction.")
    if workspace.settings.storage.url and not (info.get("aof_enabled") or info.get("connected_slaves")):
        raise DujourError("Redis would lose posted events in a restart.", "Set its `appendonly` to yes.")
    return f"Version {info['redis_version']}, using {info['used_memory_human']}."


def _check_online_store(workspace: Workspace) -> str:
    day = read_online_state(workspace).day
    if day is None:
        return "No day has been loaded yet."
    status = get_store_status(workspace, day)
    if status is not StoreStatus.READY:
        raise DujourError(*ERROR_MESSAGES[status])
    return f"It holds the features of {day}."


def _check_model_server(workspace: Workspace) -> str:
    from dujour.inference.backends import get_model_server_client

    address = workspace.settings.serving.model_server
    champion = read_state(workspace).champion
    releases_path = workspace.settings.serving.model_server_path or workspace.paths.releases
    readiness = get_model_server_client(address).get_readiness(champion.release if champion else 1)
    if readiness == "unreachable":
        raise DujourError(
            f"The model server at {address} is unreachable.",
            "Start TensorFlow Serving, or correct `serving.model_server`. The server opens no port until it finds the "
            f"releases at {releases_path}: correct its mount or `serving.model_server_path`, and restart it.",
        )
    if champion and readiness != "available":
        raise DujourError(
            f"{address} has not loaded release {champion.release}.",
            "It must poll store/models.config, and have the releases mounted at `serving.model_server_path`.",
        )
    return f"{address} has loaded release {champion.release}." if champion else f"{address} is reachable."


def _check_sagemaker(workspace: Workspace) -> str:
    from dujour.pipeline.launchers.sagemaker_client import check_access
    from dujour.pipeline.launchers.sagemaker_request import get_job_name_prefix
    from dujour.storage import aws

    settings = workspace.settings.sagemaker
    image_match = _ECR_IMAGE_PATTERN.fullmatch(settings.image)
    if not image_match:
        raise DujourError(
            f"{settings.image} is not in ECR.", "Push the trainer image, and set `sagemaker.image` to its URI."
        )
    account, region, repository, tag, image_digest = image_match.groups()
    with aws.translate_aws_errors("SageMaker"):
        check_access(f"{get_job_name_prefix(workspace)}doctor")
        client_meta = aws.get_aws_client("sagemaker").meta
    if region != client_meta.region_name:
        raise DujourError(
            f"The image is in {region}, and jobs in {client_meta.region_name}.", "Set AWS_DEFAULT_REGION."
        )
    valid_instance_types = client_meta.service_model.shape_for("TrainingInstanceType").enum
    for instance_type in settings.instances:
        if instance_type not in valid_instance_types:
            raise DujourError(
                f"{instance_type} is not an instance type in the installed boto3.", "Correct `sagemaker.instances`."
            )
    with aws.translate_aws_errors("`sagemaker.image`"):
        image_id = {"imageDigest": image_digest} if image_digest else {"imageTag": tag or "latest"}
        aws.get_aws_client("ecr").describe_images(registryId=account, repositoryName=repository, imageIds=[image_id])
    with aws.translate_aws_errors("`sagemaker.role`"):
        role = aws.get_aws_client("iam").get_role(RoleName=settings.role.rpartition("/")[2])["Role"]
    if "sagemaker.amazonaws.com" not in str(role["AssumeRolePolicyDocument"]):
        raise DujourError(
            "SageMaker may not assume `sagemaker.role`.", "Add sagemaker.amazonaws.com to its trust policy."
        )
    return "The image and the role exist, and jobs can be described."


def _check_spark(workspace: Workspace) -> str:
    from dujour.data.engines.factory import open_engine

    # Spark pickles a nested function by value. A module-level one is pickled by name, which another version may lack.
    def read_version(_: int) -> str:
        import duckdb  # noqa: F401  # Every task on an executor needs it.

        import dujour

        return dujour.__version__

    with open_engine(workspace.settings):
        from pyspark import SparkContext  # `open_engine` has verified that it is installed, and started the context.

        [executor_version] = SparkContext.getOrCreate().parallelize([0], 1).map(read_version).collect()
    if executor_version != __version__:
        raise DujourError(f"The executors have dujour {executor_version}.", f"Install {__version__} on them.")
    return f"An executor of {workspace.settings.spark.master} ran dujour {executor_version}."


def _check_webhook(workspace: Workspace) -> str:
    undelivered_count = count_undelivered_messages(workspace)
    if undelivered_count:
        raise DujourError(
            f"{undelivered_count} messages are undelivered.", "Check `watch.webhook`. The next run sends them."
        )
    return "No message is pending. No test message was sent."


def run_diagnostics(workspace: Workspace) -> Iterator[DiagnosticResult]:
    """Yield the result of each check that applies to the settings of `workspace`."""
    settings = workspace.settings
    checks: dict[str, tuple[bool, Callable[[Workspace], str]]] = {
        "recipes": (True, _check_recipes),
        "DAG": (workspace.paths.dags.is_dir(), validate_dag_file),
        "logs": (True, _check_log_sources),
        "attributes": (settings.attributes != AttributeSettings(), check_attributes),
        "stored log": (True, _check_stored_log),
        "checks": (bool(list_suite_files(workspace)), _check_suites),
        "SQL features": (workspace.paths.sql_views.is_dir(), _check_sql_views),
        "scenarios": (bool(settings.scenarios), _check_scenarios),
        "disk": (True, _check_disk),
        "S3": (bool(settings.storage.url), _check_bucket),
        "releases": (True, _check_releases),
        "Redis": (bool(settings.features.redis), _check_redis),
        "online store": (True, _check_online_store),
        "model server": (bool(settings.serving.model_server), _check_model_server),
        "SageMaker": (bool(settings.sagemaker.image), _check_sagemaker),
        "Spark": (bool(settings.spark.master), _check_spark),
        "webhook": (bool(settings.watch.webhook), _check_webhook),
    }
    for name, (is_enabled, run_check) in checks.items():
        try:
            if is_enabled:
                yield DiagnosticResult(name, True, run_check(workspace))
        except DujourError as error:
            yield DiagnosticResult(name, False, error.cause, error.hint)
        except OSError as error:
            yield DiagnosticResult(name, False, f"{error}.", "Check that the path exists, and its permissions.")
