"""The base class of every stored record, and a stable digest of JSON-like values."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

_DIGEST_LENGTH = 10


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the values of `fields`, which are not validated."""
        return self.model_copy(update=fields)


def compute_digest(value: Any) -> str:
    """Return a short hexadecimal hash of the JSON-like `value`, which is the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:_DIGEST_LENGTH]
