"""What other sites may do through the user's browser: use /v1 if they are named, and nothing else."""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from spanwise.findings import Finding, refusal

_HOST = r"([a-z0-9._-]{1,254}|\[[0-9a-f:.]{2,45}\])(:\d+)?"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST}")
_LOCAL_DOMAINS = (".localhost", ".docker.internal", ".containers.internal")  # no site can register these
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def as_origin(site: str) -> str:
    """A site as browsers name it."""
    origin = site.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        fix = "give its scheme, its host and any port, such as https://chat.example.org"
        raise refusal("usage", f"--allow-origin {site} doesn't name one site.", fix)
    return _DEFAULT_PORT.sub(r"\1\2", origin)


def opened_to(origins: Sequence[str], app: ASGIApp) -> ASGIApp:
    """The app, with /v1 open to these sites. A browser's preflight has no key, so this goes around the key's check."""
    if not origins:
        return app
    opened = CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], allow_private_network=True)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (opened if scope.get("path", "").startswith("/v1/") else app)(scope, receive, send)

    return dispatch


def foreign_origin(headers: Headers) -> Finding | None:
    """A finding if the request comes from another site. Browsers send headers that say so; programs send none."""
    host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
    same = site in ("same-origin", "none") if site else origin in (None, f"http://{host}", f"https://{host}")
    return None if same else Finding("usage", "this route can't be called from another site.")


def as_host(name: str) -> str:
    """A host's name as `foreign_host` compares it."""
    if (host := _name_in(name)) is None:
        raise refusal("usage", f"--allow-host {name} doesn't name one host.", "give its name, such as llm.example.org")
    return host


def foreign_host(headers: Headers, allowed: Sequence[str]) -> Finding | None:
    """A finding if the server was reached under a name that another site may own.

    A site can point its own name at this machine, and so become the same origin: DNS rebinding.
    """
    if not (host := headers.get("host")):  # browsers always send one
        return None
    name = _name_in(host)
    if name and (name in allowed or f".{name}".endswith(_LOCAL_DOMAINS) or _is_address(name)):
        return None
    fix = f"use localhost, or start it with --allow-host {name or 'NAME'} if that name is yours, or with --api-key KEY"
    return Finding("usage", f"without a key, the server doesn't answer under the name {name or host[:100]}.", fix)


def _name_in(host: str) -> str | None:
    """Without any port. None if it is malformed."""
    found = re.fullmatch(_HOST, host.strip().lower())
    return found[1].strip("[]").removesuffix(".") if found else None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
