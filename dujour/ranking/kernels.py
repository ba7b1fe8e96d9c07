"""Compiles the ranker's per-request loops with Numba.

A request's arrays are so small that NumPy spends its time on the overhead of each call. A kernel's parameter types come
from its annotations, so it is compiled once, and never during a request. Indices are bounds-checked.

Numba invalidates a kernel's cached code only if its own source file changes. Its subroutines and tunable constants must
therefore be in that file.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Annotated, Any, ParamSpec, TypeVar, get_args

import numpy as np

# C-contiguous arrays, with their dtype and number of dimensions.
BoolVector = Annotated[np.ndarray, np.bool_, 1]
Int32Vector = Annotated[np.ndarray, np.int32, 1]
Int32Matrix = Annotated[np.ndarray, np.int32, 2]
Int64Vector = Annotated[np.ndarray, np.int64, 1]
Float32Vector = Annotated[np.ndarray, np.float32, 1]
Float32Matrix = Annotated[np.ndarray, np.float32, 2]
Float64Vector = Annotated[np.ndarray, np.float64, 1]
Float64Matrix = Annotated[np.ndarray, np.float64, 2]

P = ParamSpec("P")
T = TypeVar("T")

_kernel_functions: list[Callable[..., Any]] = []
_unregistered_subroutines: list[Callable[..., Any]] = []


@cache
def _load_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function`, or load its machine code from Numba's cache."""
    import numba  # The import takes half a second, and only a ranker needs it.

    while _unregistered_subroutines:
        numba.extending.register_jitable(_unregistered_subroutines.pop())

    def get_numba_type(annotation: Any) -> Any:
        if not get_args(annotation):
            return numba.typeof(annotation())
        _, dtype, dimension_count = get_args(annotation)
        return numba.types.Array(numba.from_dtype(dtype), dimension_count, "C", readonly=True)

    signature = tuple(get_numba_type(item.annotation) for item in inspect.signature(function).parameters.values())
    # The `fastmath` flags let sums be vectorized, and keep the semantics of NaN.
    kernel: Any = numba.njit(boundscheck=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
    with suppress(RuntimeError):  # No cache directory is writable, so every process compiles.
        kernel.enable_caching()
    kernel.compile(signature)
    kernel.disable_compile()
    return kernel


def define_kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to run as machine code. Each parameter must be an array type above, an int or a float."""
    _kernel_functions.append(function)

    @wraps(function)
    def run_kernel(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = _load_kernel(function)(*args, **kwargs)
        return result

    return run_kernel


def define_subroutine(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that kernels can call it."""
    _unregistered_subroutines.append(function)
    return function


def load_kernels() -> None:
    """Load every kernel that has been defined, so that no request or time budget has to."""
    for function in _kernel_functions:
        _load_kernel(function)
