"""The secret that a pipeline's ranks share, and what they derive from it. Nothing here imports torch."""

import hmac
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from spanwise.findings import refusal, summary

VARIABLE = "SPANWISE_PIPELINE_SECRET"
FILE = "~/.config/spanwise/pipeline-secret"
_SHORTEST = 16  # characters. Whoever reaches the ranks' store can try guesses against a signature


def new_secret() -> str:
    return secrets.token_hex(32)


def shared_secret() -> str:
    """The secret of ranks that torchrun starts: the variable's, or the one in the user's file, which is made once."""
    try:
        secret = (os.environ.get(VARIABLE) or _stored_secret(Path(FILE).expanduser())).strip()
    except (OSError, UnicodeError) as error:
        raise refusal("usage", f"{FILE} can't be used. {summary(error)}", f"set {VARIABLE}") from error
    if len(secret) < _SHORTEST:
        message = f"the ranks' secret ({VARIABLE}, or else {FILE}) has fewer than {_SHORTEST} characters."
        raise refusal("usage", message, "make one with `openssl rand -hex 32`")
    return secret


def sign(secret: str, *parts: bytes) -> bytes:
    """32 bytes that only a holder of the secret can compute from these parts."""
    return hmac.digest(secret.encode(), b"".join(len(part).to_bytes(8, "big") + part for part in parts), "sha256")


def _stored_secret(path: Path) -> str:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent) as private, suppress(FileExistsError):
            print(new_secret(), file=private, flush=True)
            os.link(private.name, path)  # of ranks that start together, the first one wins
    return path.read_text("utf-8")
