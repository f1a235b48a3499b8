"""The content blocks of a Messages request. A block is a part of its turn's message, or a message of its own."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from spanwise.protocol.anthropic.tools import Tool
from spanwise.protocol.attachments import titled
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.translation import (
    AS_PARTS,
    call_message,
    file_part,
    image_part,
    record_part,
    result_message,
    text_part,
)

_PROVIDERS_RESULT = re.compile(r"(?!mcp_)\w+_tool_result")


class Text(BaseModel):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Json]:
        return [text_part(self.text)]


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class FileSource(BaseModel):
    type: Literal["file"]


class Image(BaseModel):
    type: Literal["image"]
    source: Base64Source | UrlSource | FileSource = Field(discriminator="type")

    def parts(self) -> list[Json]:
        return [file_part(None, None) if isinstance(self.source, FileSource) else image_part(self.source.url)]


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class ContentSource(BaseModel):
    type: Literal["content"]
    content: Annotated[list[Annotated[Text | Image, Field(discriminator="type")]], AS_PARTS]


class Document(BaseModel):
    type: Literal["document"]
    source: Base64Source | UrlSource | FileSource | TextSource | ContentSource = Field(discriminator="type")
    title: str | None = None
    context: str | None = None
    citations: dict[str, Any] | None = None

    def parts(self) -> list[Json]:
        match self.source:
            case TextSource(data=text):
                return [text_part(titled("document", text, title=self.title, context=self.context))]
            case ContentSource(content=blocks):
                opening, _, closing = titled("document", "", title=self.title, context=self.context).rpartition("\n\n")
                return [text_part(opening), *(part for each in blocks for part in each.parts()), text_part(closing)]
        file = file_part(self.title, None if isinstance(self.source, FileSource) else self.source.url)
        return [text_part(self.context), file] if self.context else [file]


class SearchResult(BaseModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[Text]
    citations: dict[str, Any] | None = None

    def parts(self) -> list[Json]:
        text = "\n".join(block.text for block in self.content)
        return [text_part(titled("search_result", text, title=self.title, source=self.source))]


class ToolReference(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Json]:
        return [text_part(f"The tool {self.tool_name} can be called now.")]


class BrowserState(BaseModel):
    type: Literal["browser_state"]
    tabs: list[Any]
    state_changes: list[Any] | None = None

    def parts(self) -> list[Json]:
        return [record_part(self.model_dump(exclude_none=True))]


class Thought(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def message(self) -> Json:
        return {"role": "assistant", "content": [], "reasoning_content": self.thinking}


class ToolUse(BaseModel):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def message(self) -> Json:
        return call_message(self.id, self.name, self.input)


Returned = Annotated[Text | Image | Document | SearchResult | ToolReference | BrowserState, Field(discriminator="type")]


class ToolResult(BaseModel):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: Annotated[list[Returned] | None, AS_PARTS] = None
    is_error: bool | None = None

    def message(self) -> Json:
        """No template has a field for an error, so the text says it."""
        parts = [part for block in self.content or () for part in block.parts()]
        return result_message(self.tool_use_id, [text_part("The tool failed."), *parts] if self.is_error else parts)


class ProvidersResult(BaseModel):
    """What a tool on Anthropic's servers returned, earlier in a conversation that has moved here."""

    type: Literal["providers_result"]
    tool_use_id: str
    content: Any

    def message(self) -> Json:
        return result_message(self.tool_use_id, [record_part(self.content)])


class Compaction(BaseModel):
    """A summary that stands for all that comes before it. With no content, the compaction failed."""

    type: Literal["compaction"]
    content: str | None = None
    tool_changes: list["ToolChange"] | None = None


class ChangedTool(BaseModel):
    type: str
    name: str = ""
    definition: Tool | None = None


class ToolChange(BaseModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Marker(BaseModel):
    """The provider's own records, which say nothing to a model."""

    type: Literal["fallback", "mcp_tool_listing"]


def _with_common_type(block: Any) -> Any:
    match block:
        case {"type": str(kind)} if _PROVIDERS_RESULT.fullmatch(kind):
            return block | {"type": "providers_result"}
    return block


Content = Text | Image | Document | SearchResult | ToolReference
Exchange = Thought | ToolUse | ToolResult | ProvidersResult
Block = Annotated[
    Content | Exchange | Compaction | ToolChange | Marker,
    Field(discriminator="type"),
    BeforeValidator(_with_common_type),
]
