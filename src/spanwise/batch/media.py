"""Finds the media among a row's columns, so that no row is answered without them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit
from urllib.request import url2pathname

from spanwise.findings import refusal
from spanwise.frontend.images import read_image
from spanwise.protocol.data_urls import from_data_url

# "picture" is shown to the model. "unclear" may be a picture for the model, or only say where the prompt came from.
Kind = Literal["picture", "unclear", "unsupported"]

_OWN_NAMES = ("image", "images")
_MODEL_INPUTS = re.compile(r"multi_?modal_data|mm_data|pixel_values\w*")  # as vLLM and transformers take media
_PICTURE_WORDS = {"image", "img", "picture", "pic", "photo", "screenshot"}
_MEDIA_WORDS = _PICTURE_WORDS | {"video", "vid", "movie", "clip", "frame", "media", "attachment", "pdf", "scan"}
_MEDIA_WORDS |= {"audio", "sound", "speech", "voice", "recording", "wav", "thumbnail", "figure"}
_ALWAYS_MEDIA = {"image", "img", "video", "audio"}  # the other words name plain data too, as in "voice": "formal"
_LOCATION_WORDS = {"url", "uri", "link", "src", "path", "file", "filename", "filepath", "base64", "b64", "byte", "data"}
_PICTURE_TYPES = "jpe?g|png|webp|gif|bmp|tiff?|heic|heif|avif|svg|jp2|dcm"
_OTHER_TYPES = "mp4|m4v|mov|mkv|webm|avi|mpe?g|wmv|flv|wav|mp3|m4a|flac|ogg|opus|aac|wma|aiff?"
_PICTURE = re.compile(rf"(?i)data:image/|.*\.(?:{_PICTURE_TYPES})(?:\?\S*)?$")
_OTHER = re.compile(rf"(?i)data:(?:video|audio)/|.*\.(?:{_OTHER_TYPES})(?:\?\S*)?$")
_LOCATION = re.compile(r"\S*[/\\]\S*|\S+\.[a-zA-Z]\w{1,3}")
_FLAG = re.compile(r"(?i)\s*|-?\d{1,3}(?:[.,]\d+)?|-|yes|no|true|false|none|null|nan|n/?a")  # or a count, in a table
_PROSE = re.compile(r"[\w,'!?:;.-]+(?:\s+[\w,'!?:;.-]+)+(?<!\.\w{3})")
_WEB = re.compile("(?i)https?://")
_HEAD = 2000  # characters of a value that are looked at, since it may be a whole file


def kind_of(name: str, value: Any) -> Kind | None:
    """The kind of media in a column, or None if it is empty or holds something else, such as a title or a count."""
    if name in _OWN_NAMES:
        return None if value in (None, "", []) else "picture"
    items = list(_items(value))
    if items and _MODEL_INPUTS.fullmatch(name):
        return "unsupported"
    texts = [item[:_HEAD] for item in items if isinstance(item, str)]
    is_picture, is_other = (any(map(pattern.match, texts)) for pattern in (_PICTURE, _OTHER))
    subject, is_located = _subject(name)
    if is_media_name(name):
        is_sure = is_located or subject <= _ALWAYS_MEDIA
        names = [text for text in texts if not (_FLAG.fullmatch(text) or (_PROSE.fullmatch(text) and not is_located))]
        is_named = any(is_sure or _LOCATION.fullmatch(text) for text in names)
        is_array = is_sure and isinstance(value, list | dict) and len(texts) < len(items)
        if is_picture or is_other or is_named or is_array:
            return "picture" if subject <= _PICTURE_WORDS and not is_other else "unsupported"
    is_inline = any(text.startswith("data:") for text in texts)
    if is_inline or subject & _MEDIA_WORDS or (is_located and subject <= {"name"}):
        return "unsupported" if is_other else "unclear" if is_picture else None
    return None


def is_media_name(name: str) -> bool:
    """Whether it is a name such as `video`, `imageUrl` or `photo_2`, and not such as `image_id`."""
    subject, _ = _subject(name)
    return len(subject) == 1 and subject <= _MEDIA_WORDS


def pictures_of(fields: Mapping[str, Any], in_messages: Sequence[str] = ()) -> list[str]:
    """The paths or URLs of the pictures in a row's columns. Raises if it has media that the model wouldn't get.

    `in_messages` are the pictures that its messages have already.
    """
    kinds = {name: kind_of(name, value) for name, value in fields.items()}
    pictures = [each for name in _OWN_NAMES if kinds.get(name) for each in _pictures_in(name, fields[name])]
    first = "image" if pictures or in_messages else ""
    for name in sorted((name for name in kinds if kinds[name] == "picture" and name not in _OWN_NAMES), key=_numbered):
        found, series = _pictures_in(name, fields[name]), _numbered(name)[0]
        if first in ("", series):
            first, pictures = series, pictures + found
        elif not all(any(_is_same(each, other) for other in (*pictures, *in_messages)) for each in found):
            message = f"the row has pictures, and {name} may be another or one of the same."
            raise refusal("image", message, f"put all the pictures in images, and leave {name} out")
    for name, kind in kinds.items():
        if kind == "unsupported" or (kind == "unclear" and not (pictures or in_messages)):
            fix = "give pictures, or a video's frames, as images; if the model needn't have it, rename the column"
            raise refusal("image", f"the row has media in {name[:100]}, which the model wouldn't get.", fix)
    return pictures


def load_image(folder: Path, name: str) -> bytes:
    """A data URL, or a path that is relative to `folder` or, failing that, to the working directory."""
    if name.startswith("data:"):
        return from_data_url(name)
    if _WEB.match(name):
        raise refusal("image", f"pictures aren't downloaded: {name[:200]}", "give its file's path, or a data URL")
    name = url2pathname(urlsplit(name).path) if name.startswith("file:///") else name
    return read_image(folder / name if os.path.exists(folder / name) else name)  # noqa: PTH110 (never raises)


def _subject(name: str) -> tuple[set[str], bool]:
    """The words of a column's name that say what it holds, and whether others say that it is a file or a URL."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(?<=[a-z]{3})(?<!file)(?=(?:url|path|file)s?\b)", " ", spaced)
    words = {word.removesuffix("s") for word in re.findall(r"base64|b64|[a-z]+", spaced)}
    return words - _LOCATION_WORDS - {"input", "list"}, bool(words & _LOCATION_WORDS)


def _numbered(name: str) -> tuple[str, int]:
    """`image_2` is the second of the series `image`."""
    match = re.fullmatch(r"(.*?)[ _-]?(\d{1,3})", name)
    return (match[1], int(match[2])) if match else (name, 0)


def _items(value: Any) -> Iterator[Any]:
    """The entries of a list, which a table has as JSON. Of OpenAI's and datasets' objects, the URL, bytes or path."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            item = next(filter(None, map(item.get, ("url", "bytes", "path"))), item if any(item.values()) else None)
        if item not in (None, ""):
            yield item


def _pictures_in(name: str, value: Any) -> list[str]:
    items = list(_items(value))
    if not all(isinstance(item, str) for item in items):
        raise refusal("image", f"{name} must be a picture's path or data URL, or a list of those.")
    is_base64 = re.search("(?i)b(ase)?64", name)
    return [f"data:image/*;base64,{item}" if is_base64 and not item.startswith("data:") else item for item in items]


def _is_same(picture: str, other: str) -> bool:
    """A data set often has a picture's path, and beside it the URL that it came from."""
    is_from_url = _WEB.match(picture) and picture.rpartition("/")[2] == other.rpartition("/")[2]
    return picture == other or bool(is_from_url)
