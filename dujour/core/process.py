"""Start-up configuration that dujour's processes share: environment, logging, garbage collection and signals."""

import atexit
import gc
import ipaddress
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from dujour.core.deferred_imports import defer_imports

LOOPBACK = "127.0.0.1"

# Only the main thread receives KeyboardInterrupt. It sets this event to stop the worker threads.
cancellation_event = threading.Event()

_ENVIRONMENT_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # On small matrices, oneDNN's overhead exceeds the gain from its kernels.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Concurrent jobs share the GPUs.
    "GX_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "TYPEGUARD_DISABLE": "1",  # Otherwise every import of Feast recompiles its classes with type checks.
}
_STDERR_DESCRIPTOR = 2
_FULL_COLLECTION_THRESHOLD = 200
_SIGNAL_EXIT_CODE_BASE = 128


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def prepare_environment() -> None:
    """Set the environment variables of TensorFlow, Keras, Feast and Great Expectations, before their import."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["KERAS_BACKEND"] = "tensorflow"


@contextmanager
def _discard_stderr() -> Iterator[None]:
    """Redirect standard error to the null device. dujour's log records from other threads wait until the block ends."""
    with ExitStack() as stack:
        for handler in logging.getLogger("dujour").handlers:
            handler.acquire()
            stack.callback(handler.release)
        saved_stderr = os.dup(_STDERR_DESCRIPTOR)
        stack.callback(os.close, saved_stderr)
        stack.callback(os.dup2, saved_stderr, _STDERR_DESCRIPTOR)
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        yield


@cache
def import_tensorflow() -> Any:
    """Import and return TensorFlow, suppressing what it writes to standard error before its log level applies."""
    prepare_environment()
    with _discard_stderr(), defer_imports("keras.src.optimizers"):  # That module imports all of Keras.
        import tensorflow
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    return tensorflow


def reduce_gc_frequency() -> None:
    """Make full garbage collections rare, and skip the one at exit.

    They traverse every object of the large libraries, which adds seconds to imports and to shutdown.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)


def disable_math_threads() -> None:
    """Make TensorFlow, Faiss and BLAS compute on the calling thread. Call it before importing them or NumPy.

    For one request's small matrices, handing work to a thread pool doubles the CPU time and adds to the tail latency.
    """
    for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(name, "1")


def log_to_stderr(prefix: str = "") -> None:
    """Send the log records of dujour's packages to standard error from level INFO, each preceded by `prefix`."""
    for name in ("dujour", "dujour_trainers", "dujour_serving"):
        logger = logging.getLogger(name)
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        logger.handlers[0].setFormatter(logging.Formatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
        logger.setLevel(logging.INFO)
        logger.propagate = False


def install_sigterm_handler() -> None:
    """Raise SystemExit on SIGTERM, so that staging files are removed, locks released and jobs stopped, as on Ctrl-C."""
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number))


def build_module_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs `module` in this interpreter, without the working directory in `sys.path`."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]
