"""Releases the stack frames that importing Feast keeps alive."""

from feast import torch_wrapper


def release_import_frames() -> None:
    """Drop the traceback of Feast's failed, optional import of torch.

    Feast stores that error. Its traceback references every function that led to the import, and so would keep their
    local variables, such as a run's feature tables, until the process exits.
    """
    if torch_wrapper._torch_import_error:
        torch_wrapper._torch_import_error.__traceback__ = None
