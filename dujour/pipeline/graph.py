"""Declares the daily steps that follow ingest. `dujour run` executes them, and the DAG creates a task for each."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter

import pyarrow as pa

from dujour.core.process import cancellation_event
from dujour.core.workspace import Workspace
from dujour.deployment.run_status import StepStatus, get_step_lock_path, record_step_status
from dujour.monitoring.notifications import send_alerts
from dujour.pipeline.run import PipelineRun, list_recipes_to_train
from dujour.pipeline.steps import ab_gate, features, monitor, offline_gate, promote, release, train, validate
from dujour.pipeline.user_deletion import erase_after_step
from dujour.registry.recipes import Recipe, expand_sources
from dujour.storage.cache_eviction import evict_stale_copies
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

_SIGNAL_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class PipelineStep:
    """A node of the graph. `name` is also its Airflow task id, and `dependencies` are the names of upstream steps."""

    name: str
    dependencies: tuple[str, ...]
    action: Callable[[Workspace, PipelineRun], None]
    runs_in_backfill: bool = False
    runs_after_failure: bool = False  # It runs even if another step fails, and no step may depend on it.

    def __call__(self, workspace: Workspace, run: PipelineRun) -> None:
        """Run the step. It is idempotent, and a concurrent call waits for the lock and then finds the output."""
        if run.backfill and not self.runs_in_backfill:
            return
        try:
            self._run_action(workspace, run)
        except Exception:
            send_alerts(workspace)
            raise
        send_alerts(workspace)

    def _run_action(self, workspace: Workspace, run: PipelineRun) -> None:
        evict_stale_copies(workspace)
        step_names = [step.name for step in _build_steps_for_recipes(run.recipes)]
        status = StepStatus(step=self.name, run=run.id, day=run.day, steps=step_names)
        status_recorder = nullcontext() if run.backfill else record_step_status(workspace, status)
        with (
            get_store(workspace).acquire_lock(get_step_lock_path(workspace, status)),
            erase_after_step(workspace),
            status_recorder,
        ):
            self.action(workspace, train.exclude_failed_proposals(workspace, run))
        pa.default_memory_pool().release_unused()  # The next step's training jobs need the memory.


def build_steps(workspace: Workspace) -> list[PipelineStep]:
    """Return the steps for the recipes that `workspace` currently trains."""
    return _build_steps_for_recipes(list_recipes_to_train(workspace))


def _build_steps_for_recipes(recipes: Sequence[Recipe]) -> list[PipelineStep]:
    dependencies_by_recipe: dict[str, set[str]] = {}
    for recipe in expand_sources(recipes):
        dependencies = dependencies_by_recipe.setdefault(recipe.base_name, {"features"})
        dependencies.update(f"train_{source.base_name}" for source in recipe.sources)
    training_steps = [
        PipelineStep(f"train_{name}", tuple(sorted(dependencies)), partial(train.train_recipe, recipe_name=name))
        for name, dependencies in dependencies_by_recipe.items()
    ]
    return [
        PipelineStep("validate", (), validate.validate_log, runs_in_backfill=True),
        PipelineStep("features", ("validate",), features.build_features, runs_in_backfill=True),
        *training_steps,
        PipelineStep("offline_gate", tuple(step.name for step in training_steps), offline_gate.evaluate_models),
        PipelineStep("release", ("offline_gate",), release.publish_releases),
        PipelineStep("ab_gate", ("features",), ab_gate.analyze_experiment),
        PipelineStep("promote", ("release", "ab_gate"), promote.promote_releases),
        PipelineStep("monitor", ("features",), monitor.record_metrics, runs_after_failure=True),
    ]


def _wait_for_steps(futures: Sequence[Future[None]]) -> None:
    """Wait until all `futures` are done. Once one has failed, cancel those that have not started."""
    for index, future in enumerate(futures):
        # Python runs a signal's handler on the main thread. If the signal reached another thread, a wait with no
        # timeout would never wake for it.
        while not future.done():
            wait([future], _SIGNAL_POLL_SECONDS)
        if not future.cancelled() and future.exception():
            for later_future in futures[index:]:
                later_future.cancel()


def _run_concurrently(workspace: Workspace, run: PipelineRun, steps: Sequence[PipelineStep]) -> None:
    worker_count = len(steps) if workspace.settings.sagemaker.image else train.get_cpu_count()
    # The import is last, so that it uses an idle CPU and none of a job's time budget.
    actions: list[Callable[[Workspace, PipelineRun], None]] = [*steps, offline_gate.preload_tensorflow]
    futures: list[Future[None]] = []
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            futures.extend(pool.submit(action, workspace, run) for action in actions)
            _wait_for_steps(futures)
        except (KeyboardInterrupt, SystemExit):
            cancellation_event.set()
            pool.shutdown(cancel_futures=True)
            raise
    for future in futures:
        future.result()  # A cancelled future always follows a failed one.


def _run_in_order(workspace: Workspace, run: PipelineRun, steps: Sequence[PipelineStep]) -> None:
    """Run `steps` in topological order. Independent steps run concurrently."""
    steps_by_name = {step.name: step for step in steps}
    sorter = TopologicalSorter({name: step.dependencies for name, step in steps_by_name.items()})
    sorter.prepare()
    while ready_names := sorter.get_ready():
        ready_steps = [steps_by_name[name] for name in ready_names]
        active_names = [step.name for step in ready_steps if step.runs_in_backfill or not run.backfill]
        if active_names:
            logger.info("%s: %s ...", run.day, ", ".join(active_names))
        if len(ready_steps) == 1:  # A single step runs on this thread, so that Ctrl-C interrupts it immediately.
            ready_steps[0](workspace, run)
        else:
            _run_concurrently(workspace, run, ready_steps)
        sorter.done(*ready_names)


def run_steps(workspace: Workspace, run: PipelineRun, steps: Sequence[PipelineStep] = ()) -> None:
    """Run `steps`, by default those of `build_steps`. Those with `runs_after_failure` come last, in any case."""
    steps = steps or build_steps(workspace)
    final_steps = [step for step in steps if step.runs_after_failure]
    try:
        _run_in_order(workspace, run, [step for step in steps if not step.runs_after_failure])
    except Exception:
        for step in final_steps:
            with suppress(Exception):  # Its status has the error, which must not mask the first one.
                step(workspace, run)
        raise
    for step in final_steps:
        step(workspace, run)
