"""The contract with a training job: what it reads, and what it writes."""

from dujour.snapshot.example_schema import EXAMPLE_FIELDS

__all__ = ["EXAMPLE_FIELDS"]
