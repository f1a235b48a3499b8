"""Brings a conversation's files and pictures into a form that a model can take.

What a user attached is taken or refused. What a tool returned stays in an agent's history, where a refusal would fail
every later turn too. So the model reads a line in its place, and the response has a note.
"""

import time
from collections.abc import Sequence

from spanwise.engine.events import ModelInfo
from spanwise.findings import Finding, listing, passed_over, refusal
from spanwise.protocol import files
from spanwise.protocol.messages import ChatMessage, File, FilePart, ImagePart, Part, TextPart


def readable(messages: Sequence[ChatMessage], model: ModelInfo) -> tuple[list[ChatMessage], tuple[Finding, ...]]:
    """The messages with only text and pictures, and notes on what the model doesn't get."""
    reader = _Reader(model, sum(len(message.image_urls) for message in messages))
    return [*map(reader.message, messages)], tuple(dict.fromkeys(reader.notes))


def titled(tag: str, text: str, **headers: str | None) -> str:
    """A document's text as the model reads it: between tags, after those of its headers that have a value."""
    lines = "".join(f"{name.capitalize()}: {value}\n" for name, value in headers.items() if value)
    return f"<{tag}>\n{lines}{text}\n</{tag}>"


class _Reader:
    def __init__(self, model: ModelInfo, pictures: int) -> None:
        self.notes: list[Finding] = []
        self._max_images, self._excess = model.max_images, pictures - model.max_images
        self._deadline = time.monotonic() + files.MAX_SECONDS

    def message(self, message: ChatMessage) -> ChatMessage:
        if not isinstance(message.content, list) or all(isinstance(part, TextPart) for part in message.content):
            return message
        parts = [self._part(part, is_result=message.role == "tool") for part in message.content]
        return message.model_copy(update={"content": parts})

    def _part(self, part: Part, is_result: bool) -> Part:
        if isinstance(part, ImagePart) and is_result and self._excess > 0:
            self._excess -= 1
            seen = f"only the newest {self._max_images} pictures" if self._max_images else "no pictures"
            return self._instead(f"a picture that a tool returned is left out: this model sees {seen}.")
        if not isinstance(part, FilePart):
            return part
        name = f"the file {part.file.filename[:200]}" if part.file.filename else "a file"
        try:
            return TextPart(text=titled("document", self._text_of(part.file, name), title=part.file.filename))
        except files.UnreadableFile as error:
            if is_result:
                return self._instead(f"{name} can't be read: {error}.")
            raise refusal("usage", f"{name} can't be read: {error}.") from None

    def _text_of(self, file: File, name: str) -> str:
        if not files.is_pdf(contents := files.file_bytes(file.file_data)):
            return files.plain_text(contents)
        pages = dict(enumerate(files.pdf_pages(contents, self._deadline), 1))
        blank = listing(str(number) for number, text in pages.items() if not text)
        message = f"the model reads the text of {name}, and doesn't see its pictures."
        self.notes.append(passed_over(message + (f" Pages with no text: {blank}." if blank else "")))
        return "\n".join(f"[Page {n}]\n{text}" if text else f"[Page {n} has no text]" for n, text in pages.items())

    def _instead(self, message: str) -> TextPart:
        self.notes.append(passed_over(message))
        return TextPart(text=f"[{message[0].upper()}{message[1:]}]")
