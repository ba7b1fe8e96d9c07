"""A mock of SageMaker's training API that runs each job's command in a directory with the layout of /opt/ml.

Unlike moto, it rejects duplicate job names, stops jobs, stores checkpoints on S3, and uploads a stopped job's output.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from werkzeug import Response

from dujour.storage.s3_object import split_url

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
MAX_JOB_NAME_LENGTH = 63
DEFAULT_QUOTA = 20


class SageMakerApiError(Exception):
    """An API error whose arguments are the AWS error code and, optionally, the message."""


class MockTrainingJob(threading.Thread):
    """Runs one training job, with an optional injected `fault`.

    `fault` is None, "no capacity", "never starts", "interrupted", or "stopped" (just as the job finishes).
    """

    def __init__(self, sagemaker, request, fault):
        super().__init__(daemon=True)
        self.sagemaker = sagemaker
        self.request = request
        self.fault = fault
        self.stop_requested = threading.Event()
        self.name = request["TrainingJobName"]
        self.started_at = time.time()
        self.model_url = f"{request['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{self.name}/output/model.tar.gz"
        self.status = {
            "TrainingJobStatus": "InProgress",
            "SecondaryStatus": "Starting",
            "CreationTime": self.started_at,
        }

    def _download_prefix(self, url, directory):
        bucket, prefix = split_url(url)
        directory.mkdir(parents=True)
        for entry in self.sagemaker.s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ()):
            path = directory / entry["Key"].removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            self.sagemaker.s3.download_file(bucket, entry["Key"], str(path))

    def _forward_logs(self, lines):
        stream = {"logGroupName": LOG_GROUP, "logStreamName": f"{self.name}/algo-1-{time.time_ns()}"}
        self.sagemaker.logs.create_log_stream(**stream)
        for line in filter(str.strip, lines):
            event = {"timestamp": int(time.time() * 1000), "message": line.rstrip()}
            self.sagemaker.logs.put_log_events(**stream, logEvents=[event])

    def _run_on_new_instance(self, ml_directory):
        """Run the job's command, and return its final secondary status, or None after a spot interruption."""
        request = self.request
        checkpoint_url = self.request["CheckpointConfig"]["S3Uri"]
        for channel in request["InputDataConfig"]:
            self._download_prefix(
                channel["DataSource"]["S3DataSource"]["S3Uri"], ml_directory / "input/data" / channel["ChannelName"]
            )
        self._download_prefix(checkpoint_url, ml_directory / "checkpoints")
        for name in ("model", "output", "code"):
            (ml_directory / name).mkdir()
        algorithm = request["AlgorithmSpecification"]
        command = [
            argument.replace("/opt/ml", str(ml_directory))
            for argument in algorithm["ContainerEntrypoint"] + algorithm["ContainerArguments"]
        ]
        environment = {"PATH": str(Path(sys.executable).parent), "HF_HUB_OFFLINE": os.environ["HF_HUB_OFFLINE"]}
        self.status["SecondaryStatus"] = "Training"
        outcome = None
        pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=ml_directory / "code", env=environment, **pipe_options) as process:
            log_thread = threading.Thread(target=self._forward_logs, args=[process.stdout])
            log_thread.start()
            while process.poll() is None:
                has_timed_out = time.time() > self.started_at + request["StoppingCondition"]["MaxRuntimeInSeconds"]
                if not outcome and (self.stop_requested.wait(0.1) or has_timed_out):
                    outcome = "MaxRuntimeExceeded" if has_timed_out else "Stopped"
                    process.terminate()
                if self.fault == "interrupted" and any(ml_directory.glob("checkpoints/*.checkpoint")):
                    process.kill()
                    process.wait()
                    for path in ml_directory.glob("checkpoints/*.checkpoint"):
                        self.sagemaker.s3.upload_file(str(path), *split_url(checkpoint_url + path.name))
                    outcome = "Interrupted"
                    self.fault = None
            log_thread.join()
        if outcome == "Interrupted":
            return None
        if process.returncode and not outcome:
            failure_path = ml_directory / "output/failure"
            failure_text = failure_path.read_text() if failure_path.exists() else ""
            self.status["FailureReason"] = f"AlgorithmError: {failure_text}, exit code: {process.returncode}"
            return "Failed"
        with tarfile.open(ml_directory / "model.tar.gz", "w:gz") as archive:
            for path in (ml_directory / "model").iterdir():
                archive.add(path, path.name)
        self.sagemaker.s3.upload_file(str(ml_directory / "model.tar.gz"), *split_url(self.model_url))
        self.status["ModelArtifacts"] = {"S3ModelArtifacts": self.model_url}
        return outcome or ("Stopped" if self.fault == "stopped" else "Completed")

    def run(self):
        outcome = None
        try:
            if self.fault == "no capacity":
                outcome = "Failed"
                self.status["FailureReason"] = "CapacityError: Unable to provision."
            elif self.fault == "never starts":
                self.stop_requested.wait()
                outcome = "Stopped"
            while outcome is None:
                outcome = self._run_on_new_instance(Path(tempfile.mkdtemp(dir=self.sagemaker.instances_directory)))
                self.status["BillableTimeInSeconds"] = round(time.time() - self.started_at)
        finally:
            status = {"MaxRuntimeExceeded": "Stopped", None: "Failed"}.get(outcome, outcome)
            self.status |= {"TrainingJobStatus": status, "SecondaryStatus": outcome or status}


class SageMakerMock:
    """Handles SageMaker API requests. Each new job takes its fault from the front of `job_faults`."""

    def __init__(self, aws_mock, instances_directory):
        self.instances_directory = instances_directory
        self.request_lock = threading.Lock()
        self.jobs = {}
        self.job_faults = deque()
        self.quotas = {}
        self.rejection_count = 0
        self.s3, self.logs = (aws_mock.create_client(service, "TrainingRole") for service in ("s3", "logs"))
        self.logs.create_log_group(logGroupName=LOG_GROUP)
        self.overlapping_jobs = []  # jobs that started while another with the same checkpoints was running

    @property
    def running_jobs(self):
        return [job for job in self.jobs.values() if job.status["TrainingJobStatus"] in ("InProgress", "Stopping")]

    def _enforce_quota(self, instance_type):
        quota = self.quotas.get(instance_type, DEFAULT_QUOTA)
        usage = sum(job.request["ResourceConfig"]["InstanceType"] == instance_type for job in self.running_jobs)
        if usage >= quota:
            self.rejection_count += 1
            raise SageMakerApiError(
                "ResourceLimitExceeded",
                f"The account-level service limit '{instance_type} for training job usage' is {quota} Instances, "
                f"with current utilization of {usage} Instances and a request delta of 1 Instances.",
            )

    def CreateTrainingJob(self, **request):
        name = request["TrainingJobName"]
        limits = request["StoppingCondition"]
        if name in self.jobs:
            raise SageMakerApiError("ResourceInUse")
        self._enforce_quota(request["ResourceConfig"]["InstanceType"])
        is_spot = request["EnableManagedSpotTraining"]
        max_wait_seconds = limits.get("MaxWaitTimeInSeconds", 0)
        if (
            len(name) > MAX_JOB_NAME_LENGTH
            or "_" in name
            or is_spot != (max_wait_seconds >= limits["MaxRuntimeInSeconds"])
        ):
            raise SageMakerApiError("ValidationException")
        self.overlapping_jobs += [
            name for job in self.running_jobs if job.request["CheckpointConfig"] == request["CheckpointConfig"]
        ]
        self.jobs[name] = MockTrainingJob(self, request, self.job_faults.popleft() if self.job_faults else None)
        self.jobs[name].start()
        return {"TrainingJobArn": name}

    def DescribeTrainingJob(self, TrainingJobName):
        if TrainingJobName not in self.jobs:
            raise SageMakerApiError("ValidationException")
        return self.jobs[TrainingJobName].request | self.jobs[TrainingJobName].status

    def StopTrainingJob(self, TrainingJobName):
        if self.DescribeTrainingJob(TrainingJobName)["TrainingJobStatus"] != "InProgress":
            raise SageMakerApiError("ValidationException")
        self.jobs[TrainingJobName].status["TrainingJobStatus"] = "Stopping"
        self.jobs[TrainingJobName].stop_requested.set()
        return {}

    def handle_request(self, request):
        try:
            operation = getattr(self, request.headers["X-Amz-Target"].removeprefix("SageMaker."))
            with self.request_lock:
                return Response(json.dumps(operation(**json.loads(request.get_data()))))
        except SageMakerApiError as error:
            return build_sagemaker_error(error.args[0], message=error.args[-1])

    def close(self):
        for job in self.running_jobs:
            with suppress(SageMakerApiError):
                self.StopTrainingJob(job.name)
            job.join()
        self.jobs = {}
        self.job_faults = deque()
        self.quotas = {}
        self.rejection_count = 0
        self.overlapping_jobs = []


def build_sagemaker_error(code, status=400, message=""):
    return Response(json.dumps({"__type": code, "message": message or code}), status)
