"""Tests that `WorkspacePaths` declares all that dujour writes, and that no other module builds those paths."""

import ast
import re
from pathlib import Path

import pytest

from dujour.core.paths import PathTrait, WorkspacePaths
from tests.support.workspace_files import find_undeclared_paths

REPOSITORY = Path(__file__).parents[2]
WORKSPACE_DIRECTORY_PATTERN = re.compile(r"\bpaths\.(root|home|data|feature_repo)$")


@pytest.mark.slow
def test_run_writes_only_declared_paths(sample_workspace):
    workspace = sample_workspace.workspace
    assert find_undeclared_paths(workspace) == []
    (workspace.paths.data / "new.json").touch()
    assert find_undeclared_paths(workspace) == [workspace.paths.data / "new.json"]


def test_no_module_joins_names_to_workspace_directories():
    source_paths = [path for name in ("dujour", "serving", "dags") for path in (REPOSITORY / name).rglob("*.py")]
    joins = [
        f"{path}:{node.lineno}"
        for path in source_paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Div)
        and WORKSPACE_DIRECTORY_PATTERN.search(ast.unparse(node.left))
    ]
    assert joins == []


def test_state_is_uploaded_last_and_databases_are_not_uploaded():
    paths = WorkspacePaths(Path("workspace"))
    assert paths.list_paths(PathTrait.SHARED)[-1] == Path("workspace/store/state.json")
    assert paths.list_paths(PathTrait.SHARED | PathTrait.SQLITE) == []
