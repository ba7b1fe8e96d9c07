"""Serves the imports of a custom model from the code in its recipe."""

import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from dujour.core.errors import UsageError
from dujour.registry.model_code import find_installed_file, find_module_file


class RecipeCodeLoader(SourceFileLoader):
    """Executes `source` as the file `path`, whatever that file contains now."""

    def __init__(self, module_name: str, path: Path, source: str) -> None:
        super().__init__(module_name, str(path))
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        linecache.cache[self.path] = (len(self._source), None, self._source.splitlines(keepends=True), self.path)
        return compile(self._source, self.path, "exec", dont_inherit=True)


class _RecipeCodeFinder(MetaPathFinder):
    """Finds the modules of a recipe's code. Their `__file__` is the real one, so that they can read data beside it."""

    def __init__(self, code: Mapping[str, str], workspace_directory: Path) -> None:
        self._loaders = {}
        for relative_path, source in code.items():
            name = relative_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            if name in sys.modules:
                raise UsageError(
                    f"The custom model's file {relative_path} has the name of the library module `{name}`.",
                    "Rename the file, and update the recipe's `model`.",
                )
            path = find_module_file(name, workspace_directory) or find_installed_file(name)
            self._loaders[name] = RecipeCodeLoader(name, path or workspace_directory / relative_path, source)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in self._loaders:
            return spec_from_file_location(fullname, loader=self._loaders[fullname])
        if any(name.startswith(f"{fullname}.") for name in self._loaders):  # It is a namespace package.
            return PathFinder.find_spec(fullname, path) or ModuleSpec(fullname, None, is_package=True)
        return None


def install_model_code(code: Mapping[str, str], workspace_directory: Path) -> None:
    """Make this process import the modules of `code`, a `Recipe.code`, from that text instead of from their files.

    Raises:
        UsageError: If a module of `code` has the name of one that is already imported.
    """
    if code:
        sys.meta_path.insert(0, _RecipeCodeFinder(code, workspace_directory))
        sys.path.append(str(workspace_directory))  # for dynamic imports, which `code` lacks
