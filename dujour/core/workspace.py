"""A workspace: a directory with `dujour.toml`, and its settings, paths and clock."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from zoneinfo import ZoneInfo

from dujour.core.clock import Clock
from dujour.core.errors import UsageError
from dujour.core.paths import SETTINGS_FILE, WorkspacePaths
from dujour.core.settings import ENVIRONMENT_PREFIX, Settings, parse_settings, read_toml, render_settings


@dataclass(frozen=True)
class Workspace:
    root: Path
    settings: Settings

    @classmethod
    def open(cls, root: Path) -> "Workspace":
        """Load the workspace in `root`, with its settings overridden by `DUJOUR__` environment variables.

        Raises:
            UsageError: If `root` has no settings file, or a setting is invalid.
        """
        path = WorkspacePaths(root.resolve()).settings
        if not path.is_file():
            raise UsageError(
                f"{path.parent} is not a workspace: it has no {SETTINGS_FILE}.",
                "Pass a workspace with `-C DIR`, or create one with `dujour init`.",
            )
        values = read_toml(path)
        origin = str(path)
        if any(name.startswith(ENVIRONMENT_PREFIX) for name in os.environ):
            from dujour.core.environment import apply_environment  # Importing pydantic-settings slows start-up.

            values = apply_environment(values)
            origin = f"{path} or a {ENVIRONMENT_PREFIX} variable"
        return cls(path.parent, parse_settings(values, origin))

    @classmethod
    def create(cls, root: Path, settings: Settings) -> "Workspace":
        """Write `settings` to a new settings file in `root`, and open that workspace.

        Raises:
            UsageError: If `root` has a settings file already.
        """
        root.mkdir(parents=True, exist_ok=True)
        try:
            with WorkspacePaths(root).settings.open("x", encoding="utf-8") as file:
                file.write(render_settings(settings))
        except FileExistsError:
            raise UsageError(
                f"{root} is already a workspace.", f"Edit its {SETTINGS_FILE}, or pass another directory."
            ) from None
        return cls.open(root)

    @cached_property
    def clock(self) -> Clock:
        return Clock(ZoneInfo(self.settings.logs.timezone), self.paths.simulated_time)

    @cached_property
    def paths(self) -> WorkspacePaths:
        storage = self.settings.storage
        cache_directory = self.root / Path(storage.cache).expanduser() if storage.url else None
        return WorkspacePaths(self.root, cache_directory)


def get_resource_path(relative_path: str) -> Path:
    """Return the path of a resource, which is inside the package in a wheel, and beside it in a source checkout."""
    package_directory = Path(__file__).parent.parent
    bundled_directory = package_directory / "_bundled"
    resource_root = bundled_directory if bundled_directory.is_dir() else package_directory.parent
    return resource_root / relative_path
