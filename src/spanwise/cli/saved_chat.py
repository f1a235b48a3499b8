"""The file that a chat is saved in: JSON, with its pictures inside, so that it opens anywhere."""

import base64
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spanwise.engine.request import Media, Message
from spanwise.findings import refusal
from spanwise.utils.textfiles import read_bytes, read_text, write_text

FORMAT, VERSION = "spanwise-chat", 1


def save_chat(path: str, messages: Sequence[Message]) -> None:
    target = Path(path).expanduser()
    if target.is_file() and target.stat().st_size and not _is_chat(target):
        raise refusal("usage", f"{path} exists and is not a saved chat.", "choose another name")
    saved = list(map(_entry, messages))
    write_text(
        path, json.dumps({"format": FORMAT, "version": VERSION, "messages": saved}, indent=1, ensure_ascii=False)
    )


def load_chat(path: str) -> list[Message]:
    try:
        saved = json.loads(read_text(path, "chat"))
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f'it has no "format": "{FORMAT}"')
        if saved["version"] > VERSION:
            raise refusal("version-mismatch", f"{path} was saved by a newer Spanwise.", "upgrade Spanwise")
        return [_message(entry) for entry in saved["messages"]]
    except KeyError as error:
        raise refusal("usage", f"{path} is not a whole saved chat: {error} is missing.") from error
    except (ValueError, TypeError, IndexError) as error:
        raise refusal("usage", f"{path} is not a saved chat: {error}.") from error


def _is_chat(path: Path) -> bool:
    try:
        return bool(json.loads(read_bytes(path, "file"))["format"] == FORMAT)
    except (ValueError, KeyError, TypeError):
        return False


def _entry(message: Message) -> dict[str, Any]:
    """`parts` gives the order, as texts and indices into `images`, unless the pictures simply come first."""
    images = [base64.b64encode(image).decode() for image in message.images]
    entry: dict[str, Any] = {"role": message.role, "text": message.text, "images": images}
    if message.parts != (*message.media, message.text):
        indices = itertools.count()
        entry["parts"] = [part if isinstance(part, str) else next(indices) for part in message.parts]
    return entry


def _message(entry: dict[str, Any]) -> Message:
    if entry["role"] not in ("system", "user", "assistant") or not isinstance(entry["text"], str):
        raise ValueError(f"a message has the role {entry['role']!r} and the text {entry['text']!r:.40}")
    images = tuple(base64.b64decode(image, validate=True) for image in entry.get("images") or ())
    if "parts" not in entry:
        return Message.of(entry["role"], entry["text"], images)
    parts = (part if isinstance(part, str) else Media("image", images[part]) for part in entry["parts"])
    message = Message(entry["role"], tuple(parts))
    if (message.text, message.images) != (entry["text"], images):
        raise ValueError("a message's parts are not its text and its images")
    return message
