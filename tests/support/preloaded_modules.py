"""What the forks of `forked_processes` inherit: the large imports, and one server for their training jobs."""

import gc
from contextlib import ExitStack

import feast.infra.offline_stores.dask  # noqa: F401
import great_expectations  # noqa: F401

import dujour.cli.main
import dujour.features.feast.repository
import dujour.inference.tf_serving_client
import dujour.operations.diagnostics
import dujour.operations.manual_actions
import dujour.operations.status
import dujour.operations.workspace_creation
import dujour.pipeline.daily_run
import dujour.recommend.service  # noqa: F401
from dujour.core.process import import_tensorflow
from dujour.pipeline.launchers.fork_server import share_fork_server

_exit_stack = ExitStack()  # It is never closed. The job server exits with this process, which holds its socket.
_exit_stack.enter_context(share_fork_server())
import_tensorflow()  # It runs no operation, so each fork starts its own thread pools.
gc.freeze()  # A full collection in a fork would copy every memory page of these modules.
