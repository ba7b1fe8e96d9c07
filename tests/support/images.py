"""Builds a virtual environment that has the distributions of one image and no others, with no Docker engine."""

import re
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def read_group_requirements(group_name):
    """Return the requirements of a dependency group of pyproject.toml, with those of the groups that it includes."""
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"][group_name]
    requirements = []
    for entry in entries:
        is_include = isinstance(entry, dict)
        requirements += read_group_requirements(entry["include-group"]) if is_include else [Requirement(entry)]
    return requirements


def resolve_image_distributions(image_name):
    """Return the names of the distributions that the Dockerfile's group for `image_name` depends on, transitively."""
    dockerfile = (ROOT / "infra" / "Dockerfile").read_text()
    group_name = re.search(rf"AS {image_name}-packages\nRUN uv pip install --group (\w+)", dockerfile)[1]
    pending_requirements = read_group_requirements(group_name)
    visited_pairs = set()
    while pending_requirements:
        requirement = pending_requirements.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited_pairs:
                visited_pairs.add((name, extra))
                for dependency in map(Requirement, metadata.requires(name) or ()):
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra}):
                        pending_requirements.append(dependency)
    return {name for name, _ in visited_pairs}


def _list_installed_entries(distribution_name):
    """Return a distribution's paths in site-packages: top-level ones, or its own children of a namespace package."""
    distribution = metadata.distribution(distribution_name)
    paths = [path.parts for path in distribution.files if path.parts[0] not in ("..", "__pycache__")]
    entries = set()
    for top_level_name in {parts[0] for parts in paths}:
        depth = 1 if distribution.locate_file(f"{top_level_name}/__init__.py").exists() else 2
        entries |= {Path(*parts[:depth]) for parts in paths if parts[0] == top_level_name}
    return {entry: distribution.locate_file(entry) for entry in entries}


def create_image_environment(image_name, directory):
    """Link the image's distributions and dujour into a new virtual environment, and return its interpreter."""
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    (site_packages / "dujour.pth").write_text(f"{ROOT}\n{ROOT / 'serving'}\n{ROOT / 'trainers'}\n")
    targets = {}
    for distribution_name in resolve_image_distributions(image_name):
        targets |= _list_installed_entries(distribution_name)
    for entry, target in sorted(targets.items()):
        link = site_packages / entry
        if not link.exists():  # A parent may be linked already.
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(target)
    return directory / "bin" / "python"
