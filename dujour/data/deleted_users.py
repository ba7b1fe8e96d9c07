"""The users that `dujour forget` has deleted, recorded only as salted hashes of their ids."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dujour.core.base_model import FrozenModel
from dujour.core.workspace import Workspace
from dujour.storage.replicated_record import ReplicatedRecord

if TYPE_CHECKING:
    import pyarrow as pa

ERASED_ID = ""  # Replaces a deleted id where row indices must not change. No valid id is empty.
_HASH_LENGTH = 24  # In hexadecimal digits.


class DeletedUsers(FrozenModel):
    """The set of deleted users, as stored in forgotten.json."""

    salt: str = ""
    marks: frozenset[str] = frozenset()  # The result of `hash_id` for each deleted user.
    erased: int = 0  # The number of those users whose data has been erased from all stored copies.

    def hash_id(self, user_id: str) -> str:
        """Return the salted, truncated SHA-256 hash of `user_id`."""
        return hashlib.sha256((self.salt + user_id).encode(errors="replace")).hexdigest()[:_HASH_LENGTH]

    def has_user(self, user_id: str | None) -> bool:
        """Return whether `user_id`, without surrounding whitespace, is the id of a deleted user."""
        return bool(self.marks and user_id and self.hash_id(user_id.strip()) in self.marks)

    def filter_ids(self, user_ids: Iterable[str | None]) -> list[str]:
        """Return those of `user_ids` that belong to deleted users."""
        return [user_id for user_id in user_ids if user_id and self.has_user(user_id)] if self.marks else []

    def format_sql_condition(self, *columns: str) -> str:
        """Return the DuckDB condition that one of the expressions `columns` is the id of a deleted user."""
        hashes = f"(SELECT unnest(string_split('{','.join(self.marks)}', ',')))"
        conditions = (
            f"coalesce(left(sha256('{self.salt}' || {column}), {_HASH_LENGTH}) IN {hashes}, false)"
            for column in columns
        )
        return f"({' OR '.join(conditions)})" if self.marks else "false"

    def remove_rows(self, table: "pa.Table") -> "pa.Table":
        """Return `table` without the rows of deleted users. A table with no `user_id` column is unchanged."""
        if not self.marks or "user_id" not in table.column_names:
            return table
        return exclude_rows(table, "user_id", self.filter_ids(table["user_id"].to_pylist()))


def exclude_rows(table: "pa.Table", column: str, values: Iterable[object]) -> "pa.Table":
    """Return `table` without the rows whose `column` is one of `values`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    return table.filter(pc.invert(pc.is_in(table[column], pa.array(values, table[column].type))))


def _open_record(workspace: Workspace) -> ReplicatedRecord[DeletedUsers]:
    return ReplicatedRecord(workspace, workspace.paths.deleted_users, DeletedUsers())


def read_deleted_users(workspace: Workspace) -> DeletedUsers:
    return _open_record(workspace).read_record()


def record_erasure(workspace: Workspace, erased_users: DeletedUsers) -> None:
    """Record that the data of all of `erased_users` has been erased from the stored copies."""
    _open_record(workspace).update_record(
        lambda stored: stored.replace(erased=max(stored.erased, len(erased_users.marks)))
    )


def add_deleted_users(workspace: Workspace, user_ids: Iterable[str]) -> DeletedUsers:
    """Add `user_ids` to the stored set, and return the new set. The first call generates the salt."""

    def add_hashes(stored: DeletedUsers) -> DeletedUsers:
        salted = stored if stored.salt else stored.replace(salt=secrets.token_hex(16))
        return salted.replace(marks=salted.marks | set(map(salted.hash_id, user_ids)))

    return _open_record(workspace).update_record(add_hashes)
