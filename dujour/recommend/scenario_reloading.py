"""Applies edits of `[scenarios]` to a running server."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace

if TYPE_CHECKING:
    from dujour.recommend.serving_context import ServingContext

logger = logging.getLogger(__name__)

_REJECTION_MESSAGE = "The edited settings are invalid, so the previous scenarios keep serving. %s"


class ScenarioReloader:
    """Watches the settings file of `workspace`. An edit applies only if every scenario and variant is valid."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._file_version = self._read_file_version()
        self._configured_scenarios = self._accepted_scenarios = workspace.settings.scenarios
        self._has_pending_edit = False
        self._logged_errors: list[str] = []

    def _read_file_version(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            status = self._workspace.paths.settings.stat()
            return status.st_mtime_ns, status.st_size
        return None

    def poll_settings(self) -> bool:
        """Read the settings file if it has been written, and return whether an edit awaits `attach_scenarios`."""
        file_version = self._read_file_version()
        if file_version == self._file_version:
            return self._has_pending_edit
        try:
            scenarios = Workspace.open(self._workspace.root).settings.scenarios
        except UsageError as error:
            logger.error(_REJECTION_MESSAGE, error)
            scenarios = self._configured_scenarios
        # A file that was empty, or was written again during the read, is being saved by an editor.
        if file_version != self._read_file_version() or (file_version and not file_version[1]):
            return False
        self._file_version = file_version
        self._has_pending_edit |= scenarios != self._configured_scenarios
        self._configured_scenarios = scenarios
        return self._has_pending_edit

    def attach_scenarios(self, context: "ServingContext") -> "ServingContext":
        """Return `context` with the latest valid scenarios, compiled on its catalog so that no request has to.

        A rejected edit is tried again with each new context, because a run may add the column that it reads.
        """
        edited = replace(context, settings=context.settings.replace(scenarios=self._configured_scenarios))
        errors = list(map(str, edited.scenario_index.compile_all()))
        self._has_pending_edit = False
        is_rejected = bool(errors) and self._configured_scenarios != self._accepted_scenarios
        if errors != self._logged_errors:
            for error in errors:
                logger.error(_REJECTION_MESSAGE if is_rejected else "These rules cannot serve requests. %s", error)
            self._logged_errors = errors
        if not is_rejected:
            self._accepted_scenarios = self._configured_scenarios
            return edited
        previous = replace(context, settings=context.settings.replace(scenarios=self._accepted_scenarios))
        previous.scenario_index.compile_all()
        return previous
