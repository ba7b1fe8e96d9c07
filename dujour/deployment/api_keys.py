"""API keys. Only their hashes are stored."""

import hashlib
import secrets
from typing import Literal

from dujour.core.base_model import FrozenModel
from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.storage.replicated_record import ReplicatedRecord

Scope = Literal["serve", "history", "ingest", "admin"]

# The scopes that a key of each scope satisfies.
GRANTED_SCOPES: dict[Scope, set[Scope]] = {
    "serve": {"serve"},
    "history": {"serve", "history"},
    "ingest": {"ingest"},
    "admin": {"serve", "history", "ingest", "admin"},
}


class ApiKey(FrozenModel):
    name: str
    scope: Scope


class ApiKeys(FrozenModel):
    by_hash: dict[str, ApiKey] = {}

    def get_scope(self, secret: str) -> Scope | None:
        """Return the scope of the key `secret`, or None if there is no such key."""
        key = self.by_hash.get(_hash_secret(secret))
        return key.scope if key else None


def _hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret`. It has 256 random bits, so a slow password hash would add no security."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _open_record(workspace: Workspace) -> ReplicatedRecord[ApiKeys]:
    """Return the record of keys. It is replicated, because losing it would disable authentication on loopback."""
    return ReplicatedRecord(workspace, workspace.paths.api_keys, ApiKeys())


def read_keys(workspace: Workspace) -> ApiKeys:
    return _open_record(workspace).read_record()


def add_key(workspace: Workspace, name: str, scope: Scope) -> str:
    """Create the key `name`, and return its secret.

    Raises:
        UsageError: If a key has that name already.
    """
    secret = f"dujour_{secrets.token_urlsafe(32)}"

    def insert_key(keys: ApiKeys) -> ApiKeys:
        if any(key.name == name for key in keys.by_hash.values()):
            raise UsageError(f"A key named {name!r} already exists.", "Choose another name, or remove that key first.")
        return ApiKeys(by_hash=keys.by_hash | {_hash_secret(secret): ApiKey(name=name, scope=scope)})

    _open_record(workspace).update_record(insert_key)
    return secret


def remove_key(workspace: Workspace, name: str) -> None:
    """Revoke the key `name`.

    Raises:
        UsageError: If no key has that name.
    """

    def delete_key(keys: ApiKeys) -> ApiKeys:
        if all(key.name != name for key in keys.by_hash.values()):
            raise UsageError(f"There is no key named {name!r}.", "`dujour keys list` lists the keys.")
        return ApiKeys(by_hash={key_hash: key for key_hash, key in keys.by_hash.items() if key.name != name})

    _open_record(workspace).update_record(delete_key)
