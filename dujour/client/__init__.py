"""The HTTP client."""

from dujour.client.http_client import ApiError, Client

__all__ = ["ApiError", "Client"]
