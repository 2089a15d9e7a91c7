"""Who may use the server: which hosts and web pages are heard, and which key a request bears."""

import hashlib
import ipaddress
import json
import secrets
from urllib.parse import urlsplit

from fastapi import Request

from read_twice.server.job import Refusal
from read_twice.server.settings import ServerSettings
from read_twice.support.checks import require


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.partition("%")[0]).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def require_closed(address: str, settings: ServerSettings) -> None:
    require(
        is_loopback(address) or settings.api_keys or settings.is_open,
        f"Anyone who can reach {address} could use this server and its documents. Add --api-key KEY, or --no-api-key "
        "if that is what you want.",
    )


def require_known_sender(request: Request) -> None:
    """A web page can have a browser send to loopback, under the page's own origin or under its own host name."""
    settings = request.app.state.engine.settings
    host = request.headers.get("host", "").lower()
    name = _name_in(f"//{host}")
    if settings.is_local and not is_loopback(name) and name not in settings.hosts:
        raise Refusal(403, f"This server is not known as {name!r:.80}. Use 127.0.0.1, or start it with --allow-host.")
    origin = request.headers.get("origin")
    is_foreign = origin is not None and origin.lower().partition("://")[2] != host
    if is_foreign and not settings.allows_any_origin:
        raise Refusal(403, "This server does not hear other sites' pages. Start it with --enable-cors and --api-key.")


def _name_in(address: str) -> str:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""


def require_json(request: Request) -> None:
    """A browser sends a form or plain text anywhere, without asking first."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "The body must be JSON. Send it with `Content-Type: application/json`.")


def key_number(request: Request) -> int:
    """Which of the server's keys the request bears, or 0 if it has none."""
    keys = request.app.state.engine.settings.api_keys
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), key.encode()) for key in keys]
    if keys and not any(matches):
        raise Refusal(401, "This server needs an --api-key, as `Authorization: Bearer KEY`.")
    return matches.index(True) if keys else 0


def owner_of(request: Request, cache_key: str | None) -> bytes:
    """The name under which all that is kept for this client is apart from any other's."""
    return hashlib.sha256(json.dumps([key_number(request), cache_key]).encode()).digest()
