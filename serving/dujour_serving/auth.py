"""Access control: validates the Host header, and API keys with their scopes."""

import base64
import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from dujour.core.process import is_loopback
from dujour.core.workspace import Workspace
from dujour.deployment.api_keys import GRANTED_SCOPES, Scope, read_keys

# Forwarded, X-Forwarded-For, X-Real-IP, CF-Connecting-IP and the other headers that reverse proxies add.
_FORWARDING_HEADER = re.compile(r"forwarded|(real|client|connecting)-?ip|^(via$|cdn-loop$|x-envoy-|x-original-)")


class AccessControl:
    """Authorizes the requests to a server that is bound to `address`. Each check raises HTTPException on failure."""

    def __init__(self, workspace: Workspace, address: str) -> None:
        self._workspace = workspace
        self._is_exposed = not is_loopback(address)
        self._allowed_hosts = {host.lower() for host in (address, *workspace.settings.serving.hosts)}
        self.reload_keys()

    def reload_keys(self) -> None:
        """Read the API keys. On loopback, only the admin routes need a key until a non-admin key exists."""
        keys = read_keys(self._workspace)
        is_key_optional = not self._is_exposed and all(key.scope == "admin" for key in keys.by_hash.values())
        self._keys = keys
        self._is_key_optional = is_key_optional

    def _is_anonymous_allowed(self, headers: Headers) -> bool:
        """Return False for a proxied request: a local proxy connects from loopback, but its clients may be remote."""
        return self._is_key_optional and not any(map(_FORWARDING_HEADER.search, headers.keys()))

    def check_host(self, host_header: str) -> None:
        """Reject an unknown host name, to prevent DNS rebinding: a web page using its name for a private address."""
        with suppress(ValueError):
            host = urlsplit(f"//{host_header}").hostname or ""
            if host in self._allowed_hosts or is_loopback(host) or (ipaddress.ip_address(host) and self._is_exposed):
                return
        raise HTTPException(400, "The Host header is not allowed. Add its name to `serving.hosts`.")

    def check_login(self, headers: Headers, *, has_personal_data: bool = False) -> None:
        """Require an admin key, which may be the password of HTTP Basic authentication.

        Use this only for dashboard pages, because a browser resends Basic credentials automatically. A page with
        `has_personal_data` never allows anonymous access.
        """
        if not has_personal_data and self._is_anonymous_allowed(headers):
            return
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                secret = base64.b64decode(secret).decode().partition(":")[2]
        if self._keys.get_scope(secret.strip()) != "admin":
            message = "Log in with an admin key as the password. `dujour keys add NAME --scope admin` creates one."
            raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="dujour"'})

    def check_key(self, headers: Headers, required_scope: Scope) -> None:
        """Require a bearer key that grants `required_scope`: 401 without a valid key, 403 if its scope does not."""
        if required_scope != "admin" and self._is_anonymous_allowed(headers):
            return
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        key_scope = self._keys.get_scope(secret.strip()) if scheme.lower() == "bearer" else None
        hint = f"`dujour keys add NAME --scope {required_scope}` creates one."
        if key_scope is None:
            is_proxied = self._is_key_optional and required_scope != "admin"
            cause = "A request through a proxy always needs a key. " if is_proxied else ""
            message = f"{cause}Send a valid key as `Authorization: Bearer KEY`. {hint}"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if required_scope not in GRANTED_SCOPES[key_scope]:
            raise HTTPException(403, f"A key with the scope {required_scope} is required, not {key_scope}. {hint}")
