"""Compares the files of a workspace with the paths that `WorkspacePaths` declares."""

from dujour.core.paths import PathTrait


def find_undeclared_paths(workspace):
    """Return the children of the data directory and of the Feast repository that `WorkspacePaths` does not declare."""
    paths = workspace.paths
    declared_paths = set(paths.list_paths())
    lock_paths = {path.with_name(f".{path.name}.lock") for path in declared_paths}
    sqlite_paths = {
        path.with_name(path.name + suffix) for path in paths.list_paths(PathTrait.SQLITE) for suffix in ("-wal", "-shm")
    }
    actual_paths = {*paths.data.iterdir(), *paths.feature_repo.iterdir()}
    return sorted(actual_paths - declared_paths - lock_paths - sqlite_paths)
