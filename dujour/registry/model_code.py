"""Reads the source code of a custom model, without importing it.

The code is part of the model's recipe. It therefore reaches every training job, and the champion is retrained with the
code that it was promoted with.
"""

import ast
import importlib.util
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dujour.core.errors import UsageError

MAX_CODE_BYTES = 1_000_000

_CLASS_PATH_PATTERN = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
_OWN_PACKAGES = ("dujour", "dujour_serving", "dujour_trainers")  # An upgrade of these is not an edit.


def is_class_path(model: str) -> bool:
    """Return whether `model` has the form `package.module:Class`."""
    return bool(_CLASS_PATH_PATTERN.fullmatch(model))


def list_relative_paths(module_name: str) -> tuple[str, str]:
    """Return the paths that the file of `module_name` may have: as a package, and as a plain module."""
    stem = module_name.replace(".", "/")
    return f"{stem}/__init__.py", f"{stem}.py"


def find_module_file(module_name: str, directory: Path) -> Path | None:
    """Return the source file of `module_name` under `directory`, or None."""
    paths = (directory / relative_path for relative_path in list_relative_paths(module_name))
    return next((path for path in paths if path.is_file()), None)


def find_installed_file(module_name: str) -> Path | None:
    """Return the source file of the installed module `module_name`, or None. No parent package is imported."""
    package_name, _, submodule_name = module_name.partition(".")
    try:
        spec = importlib.util.find_spec(package_name)
    except ValueError:  # `__main__` has no spec.
        return None
    if spec is None:
        return None
    if not submodule_name:
        return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    directories = spec.submodule_search_locations or ()
    return next(filter(None, (find_module_file(submodule_name, Path(name)) for name in directories)), None)


def _list_imported_modules(source: str, package_name: str) -> Iterator[str]:
    """Yield every name in the import statements of `source` that may be a module. Importing it reports its errors."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
                yield from (f"{parent_name}.{alias.name}" for alias in node.names)


def _read_source(path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            return file.read(MAX_CODE_BYTES + 1)
    except (SyntaxError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be decoded: {error}.", "Save it as UTF-8.") from None


def read_model_code(class_path: str, workspace_directory: Path) -> dict[str, str]:
    """Return the source of the module of `class_path`, and of the team's modules that it imports, by relative path.

    The team's modules are those in the workspace, and those of the class's own top-level package if that is installed.
    The result is empty if the module is not found, which recipe validation then reports.

    Raises:
        UsageError: If a file cannot be decoded, or the files exceed MAX_CODE_BYTES.
    """
    model_module = class_path.partition(":")[0]
    is_installed = not find_module_file(model_module, workspace_directory)
    installed_package = model_module.partition(".")[0] if is_installed else None
    code: dict[str, str] = {}
    byte_count = 0
    visited_names = {""}
    pending_names = [model_module]
    while pending_names:
        module_name = pending_names.pop()
        top_level_name = module_name.partition(".")[0]
        if module_name in visited_names or top_level_name in _OWN_PACKAGES:
            continue
        visited_names.add(module_name)
        parent_name = module_name.rpartition(".")[0]
        pending_names.append(parent_name)
        path = find_module_file(module_name, workspace_directory)
        if path is None and top_level_name == installed_package:
            path = find_installed_file(module_name)
        if path is None:
            continue
        source = _read_source(path)
        byte_count += len(source.encode())
        if byte_count > MAX_CODE_BYTES:
            raise UsageError(
                f"The model {class_path} and the modules of its project that it imports exceed {MAX_CODE_BYTES:,} "
                f"bytes, at {path}.",
                "Subclass dujour_trainers.custom.EmbeddingModel in a small module of the workspace, and import the "
                "rest from an installed package.",
            )
        is_package = path.name == "__init__.py"
        package_path, module_path = list_relative_paths(module_name)
        code[package_path if is_package else module_path] = source
        pending_names.extend(_list_imported_modules(source, module_name if is_package else parent_name))
    return dict(sorted(code.items()))
