"""Refuses requests that another site makes through the user's browser."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from spanwise.findings import Finding


def foreign_origin(headers: Headers, has_key: bool) -> Finding | None:
    """A finding if the request comes from another site. Browsers send headers that say so; programs send none."""
    host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
    same = site in ("same-origin", "none") if site else origin in (None, f"http://{host}", f"https://{host}")
    if not same:
        return Finding("usage", "this route can't be called from another site.")
    # A site can point its own name at this machine, and so become the same origin. It still wouldn't have the key.
    if not has_key and not _is_fixed(host):
        fix = "open it as localhost, or start it with --api-key"
        return Finding("usage", "without a key, this route answers only to localhost or an IP address.", fix)
    return None


def _is_fixed(host: str) -> bool:
    """Whether the host is localhost or an IP address, which no other site can point at this server."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
