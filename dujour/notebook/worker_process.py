"""Calls a function in a new interpreter, as a command would run.

The pipeline's libraries change their process's environment, logging and signal handlers, and hold gigabytes of
memory. `multiprocessing` is not an option, because it imports the caller's script again.
"""

import pickle
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dujour.core.errors import DujourError
from dujour.core.process import build_module_command, install_sigterm_handler, log_to_stderr, reduce_gc_frequency

T = TypeVar("T")

_CALL_FILE = "call.pickle"
_RESULT_FILE = "result.pickle"
_OUTPUT_TAIL_LINES = 30


def call_in_worker(function: Callable[..., T], *arguments: Any, quiet: bool) -> T:
    """Return `function(*arguments)`, evaluated in a subprocess. An interrupt of the caller stops the subprocess.

    Args:
        function: A module-level function. Its arguments and its result must be picklable.
        *arguments: The function's arguments.
        quiet: If False, the output of the subprocess is copied to `sys.stderr`.

    Raises:
        DujourError: The function's error, or one with the end of its output if the subprocess crashes.
    """
    output_tail: deque[str] = deque(maxlen=_OUTPUT_TAIL_LINES)
    with tempfile.TemporaryDirectory(prefix="dujour-") as directory_name:
        directory = Path(directory_name)
        (directory / _CALL_FILE).write_bytes(pickle.dumps(partial(function, *arguments)))
        with subprocess.Popen(
            build_module_command(__package__, directory),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    output_tail.append(line)
                    if not quiet:
                        print(line, end="", file=sys.stderr, flush=True)
            except BaseException:
                process.terminate()
                process.communicate()  # The subprocess stops its training jobs, and releases its locks.
                raise
        if process.returncode:
            raise DujourError(f"The worker process exited with code {process.returncode}:\n{''.join(output_tail)}")
        result: T | DujourError | OSError = pickle.loads((directory / _RESULT_FILE).read_bytes())
    if isinstance(result, DujourError | OSError):
        raise result
    return result


def execute_call(directory: Path) -> None:
    """Run the call that `call_in_worker` has written to `directory`, and write its result or its error there."""
    reduce_gc_frequency()
    log_to_stderr()
    install_sigterm_handler()
    call = pickle.loads((directory / _CALL_FILE).read_bytes())
    try:
        result = call()
    except (DujourError, OSError) as error:
        result = error
    (directory / _RESULT_FILE).write_bytes(pickle.dumps(result))
