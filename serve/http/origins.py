"""Keeps web pages out. A page that the operator visits can reach a server on loopback."""

import ipaddress
import re
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import Scope

from serve.errors import ApiError

# A host name and a port. IPv6 addresses do not match.
_HOST = re.compile(r"([^:\[]+?)\.?(?::(\d+))?")
# Nobody can register these in the public DNS: IPv4 addresses, single labels and private domains.
_PRIVATE_NAME = re.compile(r"[\d.]+|[^.]+|.*\.(localhost|local|internal)")


def check_origin(scope: Scope, allowed: Collection[str], own_name: str) -> None:
    """Refuses a request from a web page, unless the page's origin is allowed."""
    if "*" in allowed:
        return
    headers = Headers(scope=scope)
    origin = headers.get("origin")
    if origin is None and _is_rebound(host := headers.get("host", "").lower(), scope, own_name):
        origin = f"http://{host}"
    if origin is not None and origin not in allowed:
        message = f"the origin {origin:.200} is not allowed; see --allowed-origins"
        raise ApiError(403, message, "origin_not_allowed")


def _is_rebound(host: str, scope: Scope, own_name: str) -> bool:
    """Detects DNS rebinding: a page has pointed its own name at loopback, so its GET has no Origin.

    Its browser connects directly, and so names this server's port. A proxy names its own.
    """
    address, port = scope["server"]
    if not (match := _HOST.fullmatch(host)) or (match[2] or "80") != str(port):
        return False
    is_ours = match[1] in (own_name.lower(), socket.gethostname().lower())
    is_foreign = not is_ours and not _PRIVATE_NAME.fullmatch(match[1])
    return is_foreign and ipaddress.ip_address(address).is_loopback
