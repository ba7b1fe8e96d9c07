"""Derives the package's dependencies from the dependency groups, so that pyproject.toml lists each one once."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class DependencyGroupsHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        groups = tomllib.loads(Path(self.root, "pyproject.toml").read_text(encoding="utf-8"))["dependency-groups"]
        entries = (entry for group_name in self.config["groups"] for entry in groups[group_name])
        metadata["dependencies"] = [entry for entry in entries if isinstance(entry, str)]
