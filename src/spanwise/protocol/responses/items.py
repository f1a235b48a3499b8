"""The input items of a Responses request. Each becomes some messages of a chat."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from spanwise.protocol.formatters.base import Json
from spanwise.protocol.formatters.responses import CUSTOM_INPUT
from spanwise.protocol.output_specs import ResponseFormat
from spanwise.protocol.requests import ReasoningEffort
from spanwise.protocol.responses.tools import SEARCH, Tool, Toolbox
from spanwise.protocol.translation import (
    AS_PARTS,
    Settings,
    call_message,
    file_part,
    image_part,
    record_part,
    result_message,
    text_part,
)

_ARGUMENTS = ("action", "actions", "arguments", "code", "operation", "queries", "revised_prompt")
_RESULTS = ("status", "output", "outputs", "results", "error")
_CIPHERTEXT = "gAAAAA"  # how a Fernet token begins
_REFUSED = {
    "item_reference": "nothing is stored, so send the item itself. Most clients do that with store set to false",
    "compaction": "a compaction is encrypted for its provider, so send the items that it stands for, or a summary",
    "compaction_trigger": "nothing is compacted here, so ask the model for a summary",
}


class Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Refusal(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class Image(BaseModel):
    type: Literal["input_image", "computer_screenshot"]
    image_url: str | None = None

    def part(self) -> Json:
        return image_part(self.image_url) if self.image_url else file_part(None, None)


class File(BaseModel):
    type: Literal["input_file"]
    filename: str | None = None
    file_data: str | None = None
    file_url: str | None = None

    def part(self) -> Json:
        return file_part(self.filename, self.file_url if self.file_data is None else self.file_data)


class Sealed(BaseModel):
    """An argument that the client expected the provider to encrypt. From a call that was made here, it is plain."""

    type: Literal["encrypted_content"]
    encrypted_content: str

    def part(self) -> Json:
        is_encrypted = self.encrypted_content.startswith(_CIPHERTEXT)
        return text_part("[Encrypted for another provider, and unreadable]" if is_encrypted else self.encrypted_content)


Content = Annotated[list[Annotated[Text | Refusal | Image | File | Sealed, Field(discriminator="type")]], AS_PARTS]


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def messages(self, toolbox: Toolbox) -> list[Json]:
        return [{"role": self.role.replace("developer", "system"), "content": [each.part() for each in self.content]}]


class AgentMessage(BaseModel):
    """From another of the client's agents."""

    type: Literal["agent_message"]
    author: str
    content: Content

    def messages(self, toolbox: Toolbox) -> list[Json]:
        parts = [text_part(f"From the agent {self.author}:"), *(each.part() for each in self.content)]
        return [{"role": "user", "content": parts}]


class Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: list[Text] | None = None
    summary: list[Text] | None = None

    def messages(self, toolbox: Toolbox) -> list[Json]:
        text = "".join(each.text for each in self.content or ()) or "\n\n".join(t.text for t in self.summary or ())
        return [{"role": "assistant", "content": [], "reasoning_content": text}]


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str

    def messages(self, toolbox: Toolbox) -> list[Json]:
        return [call_message(self.call_id, toolbox.name_of(self.namespace, self.name), self.arguments)]


class CustomCall(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str

    def messages(self, toolbox: Toolbox) -> list[Json]:
        return [call_message(self.call_id, toolbox.name_of(self.namespace, self.name), {CUSTOM_INPUT: self.input})]


class CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content

    def messages(self, toolbox: Toolbox) -> list[Json]:
        return [result_message(self.call_id, [each.part() for each in self.output])]


class SearchCall(BaseModel):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: str | dict[str, Any]

    def messages(self, toolbox: Toolbox) -> list[Json]:
        return [call_message(self.call_id or SEARCH, toolbox.name_of(None, SEARCH), self.arguments)]


class SearchOutput(BaseModel):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: list[Tool]

    def messages(self, toolbox: Toolbox) -> list[Json]:
        names = ", ".join(toolbox.names_in(self.tools))
        text = f"These tools can be called now: {names}." if names else "No tool was found."
        return [result_message(self.call_id or SEARCH, [text_part(text)])]


class BuiltIn(BaseModel):
    """A call or an output of one of the provider's tools, earlier in a conversation that has moved here."""

    model_config = ConfigDict(extra="allow")

    type: Literal["built_in"]
    kind: str
    id: str | None = None
    call_id: str | None = None  # only if the client ran it. Otherwise the call has the result too
    name: str | None = None

    def messages(self, toolbox: Toolbox) -> list[Json]:
        fields, call_id = self.model_extra or {}, self.call_id or self.id or self.kind
        result = result_message(call_id, self._result(fields))
        if self.kind.endswith("_output"):
            return [result]
        given = {name: fields[name] for name in _ARGUMENTS if fields.get(name)}
        arguments = given["arguments"] if isinstance(given.get("arguments"), str | dict) else given
        call = call_message(call_id, self.name or self.kind.removesuffix("_call"), arguments)
        return [call] if self.call_id else [call, result]

    def _result(self, fields: Json) -> list[Json]:
        match fields:
            case {"output": {"image_url": str(url)}}:
                return [image_part(url)]
            case {"result": str(data)} if self.kind == "image_generation_call":
                return [image_part(f"data:;base64,{data}")]
        return [record_part({name: fields[name] for name in _RESULTS if fields.get(name)})]


class _Unspoken(BaseModel):
    """An item that says nothing to the model."""

    def messages(self, toolbox: Toolbox) -> list[Json]:
        return []


class AdditionalTools(_Unspoken):
    type: Literal["additional_tools"]
    tools: list[Tool]


class Marker(_Unspoken):
    type: Literal["mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "context_compaction"]


class TextSettings(Settings):
    format: ResponseFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningSettings(Settings):
    effort: ReasoningEffort | None = None
    summary: str | None = None  # the reasoning itself is given instead
    context: str | None = None  # the template decides which of the earlier reasoning the model reads


class ConfigurationUpdate(_Unspoken, Settings):
    type: Literal["configuration_update"]
    id: str | None = None
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None


def _with_type(item: Any) -> Any:
    match item:
        case {"type": "context_compaction", "encrypted_content": str()}:
            raise ValueError(_REFUSED["compaction"])
        case {"type": str(kind)} if kind in _REFUSED:
            raise ValueError(_REFUSED[kind])
        case {"type": str(kind)} if kind.endswith(("_call", "_call_output")):
            is_own = kind.startswith(("function_", "custom_tool_", SEARCH))
            return item if is_own else item | {"type": "built_in", "kind": kind}
        case dict():
            return {"type": "message"} | item
    return item


Item = Annotated[
    Message
    | AgentMessage
    | Reasoning
    | FunctionCall
    | CustomCall
    | CallOutput
    | SearchCall
    | SearchOutput
    | BuiltIn
    | AdditionalTools
    | ConfigurationUpdate
    | Marker,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
