"""Daily logs in, recommendations out.

The names in `__all__` are the Python API for notebooks and scripts. They are imported on first use, so that importing
this package stays fast. `dujour.client` has the HTTP client, and `dujour.dags` the factories of the Airflow DAGs.
"""

from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "DataValidationError",
    "DujourError",
    "NotFoundError",
    "UnavailableError",
    "UsageError",
    "Workspace",
    "__version__",
    "evaluate",
    "init",
    "open",
]

if TYPE_CHECKING:
    from dujour.notebook import (
        DataValidationError,
        DujourError,
        NotFoundError,
        UnavailableError,
        UsageError,
        Workspace,
        evaluate,
        init,
        open,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import dujour.notebook

        return getattr(dujour.notebook, name)

    def __dir__() -> list[str]:
        return __all__
