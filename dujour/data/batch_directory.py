"""Lists the stored batches of the log, and checks that none is missing."""

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError, UsageError
from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import BatchManifest
from dujour.storage.atomic_files import read_record
from dujour.storage.base import MANIFEST_FILE
from dujour.storage.factory import get_store


class _LogHead(FrozenModel):
    """The highest batch number. It is stored outside the log's directory, to detect the loss of the last batch."""

    number: int = 0


def advance_head(workspace: Workspace, batch_number: int) -> None:
    """Record that the log reaches `batch_number`."""
    get_store(workspace).update_record(workspace.paths.log_head, _LogHead(), lambda _: _LogHead(number=batch_number))


def list_stored_batches(workspace: Workspace) -> list[BatchManifest]:
    """Return all manifests by ascending number, including those of batches that a merged batch has replaced."""
    store = get_store(workspace)
    manifest_paths = store.fetch_files(store.list_files(workspace.paths.log_batches, f"[0-9]*/{MANIFEST_FILE}"))
    manifests = ((path.parent.name, read_record(path, BatchManifest)) for path in manifest_paths)
    return sorted(
        (batch for directory_name, batch in manifests if directory_name == batch.name), key=lambda batch: batch.number
    )


def select_batches(workspace: Workspace, last_batch: int | None) -> list[BatchManifest]:
    """Return the batches that make up the log as of `last_batch`, or as of the newest batch if that is None.

    Raises:
        DujourError: If a batch is missing.
        UsageError: If `last_batch` has been merged with later batches, or `logs.timezone` has changed.
    """
    # The head is read first, because a concurrent writer advances it after it has stored a batch.
    head = get_store(workspace).read_record(workspace.paths.log_head, _LogHead, _LogHead())
    stored_batches = list_stored_batches(workspace)
    batches = [batch for batch in stored_batches if last_batch is None or batch.number <= last_batch]
    merged_batches = [batch for batch in batches if batch.first]
    batches = [batch for batch in batches if not any(merged.is_replacement_for(batch) for merged in merged_batches)]
    numbers = [number for batch in batches for number in range(batch.first or batch.number, batch.number + 1)]
    highest_number = max(numbers, default=0)
    missing_numbers = set(range(1, (last_batch or highest_number) + 1)) - set(numbers)
    if missing_numbers:
        first_missing = min(missing_numbers)
        if any(batch.first and batch.first <= first_missing <= batch.number for batch in stored_batches):
            raise UsageError(f"This run's batch, {last_batch}, has been merged with later batches.", "Start a new run.")
        raise DujourError(f"Batch {first_missing} of the log is missing.", "Restore store/logs from a backup.")
    if last_batch is None and head.number > highest_number:
        raise DujourError(
            f"Batch {head.number} of the log is missing: {workspace.paths.log_batches} ends at batch {highest_number}.",
            f"Restore store/logs from a backup. Or delete store/{workspace.paths.log_head.name} to continue "
            "without it: your files are then read again, and the events that were posted into it stay lost.",
        )
    if batches and batches[0].timezone != workspace.settings.logs.timezone:
        raise UsageError(
            f"The log is stored by day in {batches[0].timezone}, and `logs.timezone` has changed since.",
            "Restore that value, or create a new workspace.",
        )
    return batches
