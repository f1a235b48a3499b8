"""The rows of an input file."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from spanwise.config import SAMPLING_OPTIONS, SamplingParams
from spanwise.engine.events import ModelInfo
from spanwise.engine.images import read_image
from spanwise.engine.request import Message, Request
from spanwise.findings import refusal
from spanwise.protocol.data_urls import from_data_url
from spanwise.protocol.limits import check_image_count
from spanwise.protocol.messages import ChatMessage
from spanwise.utils.textfiles import read_text

_SAMPLING = [name for name, option in SAMPLING_OPTIONS.items() if option.group]  # those that have a flag


class _Fields(BaseModel):
    """Other fields, such as a benchmark's expected answer, are the user's own."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    system: str | None = None
    image: str | None = None
    images: list[str] | None = None


@dataclass(frozen=True)
class Row:
    line: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode("utf-8", "replace")).hexdigest()[:12]

    @property
    def id(self) -> Any:
        try:
            return json.loads(self.text).get("id")
        except (ValueError, AttributeError, RecursionError):
            return None

    def request(self, folder: Path, defaults: SamplingParams, model: ModelInfo) -> Request:
        """Pictures' paths are relative to `folder`, or failing that to the working directory."""
        try:
            given = json.loads(self.text)
            fields = _Fields.model_validate(given)
            given = {"max_new_tokens": given.get("max_tokens")} | given
            given["stop"] = [given["stop"]] if isinstance(given.get("stop"), str) else given.get("stop")
            own = {name: given[name] for name in _SAMPLING if given.get(name) is not None}
            checked = _AS_SAMPLING.validate_python(own)
        except ValidationError as error:
            problem = error.errors()[0]
            raise refusal(
                "usage", f"{'.'.join(map(str, problem['loc'][:1])) or 'the row'}: {problem['msg']}."
            ) from error
        except (ValueError, RecursionError) as error:
            raise refusal("usage", f"the row is not valid JSON: {error}.") from error
        if (fields.prompt is None) == (not fields.messages):
            raise refusal("usage", "a row needs either a prompt or messages.")
        sampling = replace(defaults, **{name: getattr(checked, name) for name in own})

        def pictures(names: list[str]) -> tuple[bytes, ...]:
            return tuple(
                from_data_url(name)
                if name.startswith("data:")
                else read_image(folder / name if (folder / name).exists() else name)
                for name in names
            )

        loose = pictures(([fields.image] if fields.image else []) + (fields.images or []))
        if fields.prompt is not None and not (model.has_template or loose or fields.system):
            return Request(fields.prompt, sampling)
        messages = [Message("system", fields.system)] if fields.system else []
        for each in fields.messages or [ChatMessage(role="user", content=fields.prompt)]:
            own_pictures = pictures(each.image_urls)
            if each.role == "user":  # the row's own pictures go with its first question
                own_pictures, loose = loose + own_pictures, ()
            messages.append(each.to_message(own_pictures))
        check_image_count(sum(len(message.images) for message in messages), model)
        return Request(tuple(messages), sampling)


_AS_SAMPLING = TypeAdapter(SamplingParams)


def read_rows(path: str) -> list[Row]:
    lines = read_text(path, "input").split("\n")
    rows = [Row(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not rows or rows[0].text.startswith("[") or rows[0].text == "{":
        raise refusal("usage", f"{path} is not JSON Lines.", "write one JSON object on each line")
    return rows
