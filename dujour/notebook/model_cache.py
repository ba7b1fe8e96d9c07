"""Keeps a workspace's models loaded in the caller's process."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dujour.core.errors import UnavailableError
from dujour.core.workspace import Workspace

if TYPE_CHECKING:
    from dujour.recommend.context_loader import ContextLoader
    from dujour.recommend.serving_context import ServingContext

_process_state_lock = threading.Lock()


def _list_loggers() -> list[logging.Logger]:
    loggers = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(logger for logger in loggers if isinstance(logger, logging.Logger))]


@contextmanager
def _preserve_process_state() -> Iterator[None]:
    """Undo the block's changes to the environment, the existing loggers and the warning filters.

    TensorFlow, Feast and their dependencies make such changes when they are imported.
    """
    with _process_state_lock, warnings.catch_warnings():
        environment = os.environ.copy()
        logger_states = [(logger, logger.level, logger.handlers.copy()) for logger in _list_loggers()]
        try:
            yield
        finally:
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment.items() - os.environ.items())
            for logger, level, handlers in logger_states:
                logger.handlers = handlers
                if logger.level != level:
                    logger.setLevel(level)


class ModelCache:
    """The serving context of the workspace in `root`. Several threads may share it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._loader: ContextLoader | None = None
        self._settings_version: object = None

    def load_context(self) -> "ServingContext":
        """Return the context, after loading the settings, features and releases that have changed.

        Raises:
            UnavailableError: If no run has deployed a release.
        """
        with _preserve_process_state():
            from dujour.recommend.context_loader import ContextLoader

            workspace = Workspace.open(self._root)
            # The modification time also distinguishes a workspace that was deleted and created again.
            settings_version = (workspace.settings, workspace.paths.settings.stat().st_mtime_ns)
            if self._loader is None or settings_version != self._settings_version:
                self._loader = ContextLoader(workspace)
                self._settings_version = settings_version
            if not self._loader.refresh_context():
                with suppress(UnavailableError):  # The lists report a journal that cannot be read.
                    self._loader.apply_posted_rows()
            context = self._loader.current_context
        if context is None or context.state.champion is None:
            raise UnavailableError(f"{self._root} has no deployed release.", "Call `run` first.")
        return context
