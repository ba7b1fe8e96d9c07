"""Runs modules in forks of a server that has imported the large libraries, which takes ten seconds."""

import multiprocessing
import os
import runpy
import sys
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

_REPOSITORY_ROOT = Path(__file__).parents[2]


@cache
def _start_fork_server():
    """Start the server, and return its multiprocessing context."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "tests.support.preloaded_modules"])
    with chdir(_REPOSITORY_ROOT):  # The server finds `tests` in its working directory, and ignores an ImportError.
        forkserver.ensure_running()
    return context


def _run_module(module_name, arguments, environment, working_directory, output_paths):
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    sys.argv = [module_name, *map(str, arguments)]
    runpy.run_module(module_name, run_name="__main__")


def start_module(module_name, arguments, environment=None, output_paths=()):
    """Start the equivalent of `python -m MODULE_NAME ARGUMENTS`, and return its `multiprocessing.Process`.

    Args:
        module_name: The module to run as `__main__`.
        arguments: The command-line arguments, which are converted to strings.
        environment: The environment variables, by default this process's.
        output_paths: The files for standard output and standard error. By default both are inherited.
    """
    process = _start_fork_server().Process(
        target=_run_module, args=[module_name, arguments, dict(environment or os.environ), Path.cwd(), output_paths]
    )
    process.start()
    return process
