"""Makes TensorFlow's wheel find the GPU, and fails a job that would silently train on the CPU instead."""

import ctypes
import os
import sys
from pathlib import Path

from dujour.core.errors import DujourError

DEVICE_DIRECTORY = Path("/dev")
_CUSOLVER_PATTERN = "nvidia/cusolver/lib/libcusolver.so.*"


def _find_cusolver() -> Path | None:
    """Return the library that the `gpu` extra installs, or None if that extra is not installed."""
    return next((path for directory in sys.path for path in Path(directory).glob(_CUSOLVER_PATTERN)), None)


def _is_gpu_expected() -> bool:
    """Return whether the `gpu` extra is installed, and an NVIDIA device exists that the environment does not hide."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(DEVICE_DIRECTORY.glob("nvidia[0-9]*")) and _find_cusolver() is not None


def preload_cusolver() -> None:
    """Load cuSOLVER, whose directory is missing from the RUNPATH of TensorFlow 2.21. Call it before importing that."""
    if _is_gpu_expected():
        ctypes.CDLL(str(_find_cusolver()), ctypes.RTLD_GLOBAL)


def validate_gpu_count(gpu_count: int) -> None:
    """Raise a DujourError if `gpu_count`, the number of GPUs that TensorFlow lists, is 0 although one is expected."""
    if gpu_count == 0 and _is_gpu_expected():
        raise DujourError(
            "The host has an NVIDIA device, but TensorFlow lists no GPU.",
            "Check the driver with `nvidia-smi`, or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU.",
        )
