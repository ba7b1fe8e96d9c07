"""The page of one release: its offline scores, its training details and, for a ranker, its feature importance."""

from typing import Any

from dujour.core.errors import NotFoundError
from dujour.core.workspace import Workspace
from dujour.registry.releases import ReleaseRegistry

IMPORTANCE_PREFIX = "importance:"  # In `Manifest.training`, it precedes the name of a feature or a feature group.


def build_release_page(workspace: Workspace, number: int) -> dict[str, Any]:
    """Return the variables of `release.html`. `importances` is in descending order.

    Raises:
        NotFoundError: If there is no release `number`.
    """
    manifests = ReleaseRegistry(workspace).list_manifests()
    manifest = next((manifest for manifest in manifests if manifest.number == number), None)
    if manifest is None:
        raise NotFoundError(f"There is no release {number}.", "The Models page lists the retained releases.")
    importances = {}
    training_details = {}
    for key, value in manifest.training.items():
        if key.startswith(IMPORTANCE_PREFIX):
            importances[key.removeprefix(IMPORTANCE_PREFIX)] = float(value)
        else:
            training_details[key] = value
    return {
        "manifest": manifest,
        "importances": sorted(importances.items(), key=lambda item: item[1], reverse=True),
        "training_details": training_details,
    }
