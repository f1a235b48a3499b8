"""How models spell their reasoning and their tool calls, and which of these formats a chat template uses.

A spelling has the words NAME, ARGUMENTS, KEY, VALUE and IS_TEXT where the parts of a call go. The patterns that parse a
format, and the grammar that enforces it, are both made from its spelling.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import regex

from spanwise.findings import Finding, summary

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # as messages and response templates name it
SPACE = r"\s{0,8}"  # around a marker. Without a bound, an answer that loops on whitespace would take cubic time
ANY_VALUE = "(?P<value>.*?)"
_UPGRADE = "pip install --upgrade transformers"
_NAME = r'(?P<name>[^\s<>"\[\]{}]+)'


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    field: str = "reasoning_content"  # of a message, where the chat template reads it
    closes_any_turn: bool = False  # so a prompt that ends with the closing hasn't ruled reasoning out
    efforts: tuple[str, ...] = ()  # that the format defines, where templates print any word that they are given


THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "thinking", True, ("low", "medium", "high")
    ),
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<seed:think>", "</seed:think>"),
    THINK,
)


@dataclass(frozen=True)
class CallFormat:
    call: str
    argument: str = ""  # without it, ARGUMENTS is a JSON object
    before: str = ""  # the first call
    between: str = ""
    after: str = ""  # the last call
    answer: str = ""  # before an answer that is no call
    is_single: bool = False  # a turn has one call at most
    stop: tuple[str, ...] = ()  # special tokens with which the model waits for the results
    # Patterns for what models write besides the spelling.
    other_opening: str = ""
    other_closing: str = ""
    markup: str = ""  # which is left out of the text
    string_quote: str = ""  # in JSON whose keys have no quotes

    @property
    def is_json(self) -> bool:
        """Whether a call is one JSON object, which needs no response template."""
        return '{"name": "NAME"' in self.call

    @property
    def is_bare(self) -> bool:
        """Whether nothing marks a call off from an answer in JSON."""
        return (self.before + self.call).startswith("{")

    @property
    def marker(self) -> str:
        """What opens the calls after some text, if anything does."""
        match = regex.match(r"<[^>]*>|\[\w+\]", self.before + self.call)
        return match[0] if match and not self.answer else ""

    @property
    def example(self) -> str:
        arguments = self.argument.replace("IS_TEXT", "true") or '{"KEY": "VALUE"}'
        return self.before + self.call.replace("ARGUMENTS", arguments) + self.after

    @property
    def opening_pattern(self) -> str:
        return self.other_opening or _pattern(self.call.partition("ARGUMENTS")[0]).replace("NAME", _NAME)

    def argument_pattern(self, is_enforced: bool = False) -> str:
        """Unless a grammar enforces them, the line breaks around a value may be missing."""
        head, _, tail = self.argument.partition("VALUE")
        line_break = (r"\n" if is_enforced else r"\n?") if head.endswith("\n") else ""
        key = _pattern(head).replace("KEY", r'(?P<key>[^\n<>"]+)').replace("IS_TEXT", r"\w+")
        return f"{key}{line_break}{ANY_VALUE}{line_break}{_pattern(tail)}"

    def response_template(self, is_enforced: bool = False) -> dict[str, Any]:
        """This format as a checkpoint would describe it, so that one parser reads both."""
        calls: dict[str, Any] = {
            "open_pattern": self.opening_pattern,
            "close_pattern": self.other_closing or _pattern(self.call.partition("ARGUMENTS")[2]),
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}"},
        }
        if self.argument:
            calls |= {"content": "xml-inline", "content_args": {"tag_pattern": self.argument_pattern(is_enforced)}}
        if self.string_quote:
            calls["content_args"] = {"unquoted_keys": True, "string_delims": [[self.string_quote] * 2]}
        fields = {"tool_calls": calls, "content": {}}
        if markup := "|".join(filter(None, [self.markup, _pattern(self.before), _pattern(self.after)])):
            fields["markup"] = {"open_pattern": markup, "close_pattern": ""}
        return {"start_anchor_pattern": r"\A", "fields": fields}


def _pattern(spelling: str) -> str:
    return r"\s*".join(map(regex.escape, spelling.split()))


def _dsml(block: str, prefix: str = "｜DSML｜") -> CallFormat:
    return CallFormat(
        f'<{prefix}invoke name="NAME">\nARGUMENTS</{prefix}invoke>\n',
        f'<{prefix}parameter name="KEY" string="IS_TEXT">VALUE</{prefix}parameter>\n',
        before=f"<{prefix}{block}>\n",
        after=f"</{prefix}{block}>",
    )


BARE_JSON = CallFormat('{"name": "NAME", "arguments": ARGUMENTS}', between="\n")
HERMES = CallFormat(f"<tool_call>\n{BARE_JSON.call}\n</tool_call>", between="\n")
_GLM = CallFormat(
    "<tool_call>NAME\nARGUMENTS</tool_call>",
    "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    between="\n",
    stop=("<|observation|>",),
)
_DEEPSEEK = CallFormat(
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    before="<｜tool▁calls▁begin｜>",
    after="<｜tool▁calls▁end｜>",
)
CALL_FORMATS = {
    "Hermes": HERMES,
    "Qwen's XML": CallFormat(
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        "<parameter=KEY>\nVALUE\n</parameter>\n",
        between="\n",
    ),
    "GLM 4.5": _GLM,
    "GLM 4.7": replace(_GLM, call=_GLM.call.replace("\n", ""), argument=_GLM.argument.replace("\n", ""), between=""),
    "Mistral": CallFormat(
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        other_opening=rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        other_closing=r"(?=\[TOOL_CALLS\])",
    ),
    "Mistral's list": CallFormat(BARE_JSON.call, before="[TOOL_CALLS][", between=", ", after="]"),
    "DeepSeek V3": replace(
        _DEEPSEEK,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "DeepSeek V4.1": _dsml("calls", "｜DSML｜ "),
    "MiniMax M2": CallFormat(
        '<invoke name="NAME">\nARGUMENTS</invoke>\n',
        '<parameter name="KEY">VALUE</parameter>\n',
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "Gemma 4": CallFormat(
        "<|tool_call>call:NAMEARGUMENTS<tool_call|>", stop=("<|tool_response>",), string_quote='<|"|>'
    ),
    "gpt-oss": CallFormat(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        answer="<|channel|>final<|message|>",
        is_single=True,
        stop=("<|call|>",),
        other_opening=rf"(?:<\|channel\|>\w+ )?to=functions\.{_NAME}[^{{\n]{{0,60}}?<\|message\|>",
        other_closing=r"<\|call\|>",
        markup=r"<\|channel\|>(final|commentary)( ?<\|constrain\|>\w+)?<\|message\|>|<\|end\|>|<\|start\|>assistant",
    ),
    "Llama 3": CallFormat('{"name": "NAME", "parameters": ARGUMENTS}', is_single=True),
    "bare JSON": BARE_JSON,
}


@dataclass(frozen=True)
class OutputFormat:
    calls: CallFormat = BARE_JSON
    reasoning: ReasoningFormat = THINK
    may_reason: bool = False  # its template or its tokenizer knows of reasoning
    shipped: dict[str, Any] | None = None  # the checkpoint's own response template
    warning: Finding | None = None

    @cached_property
    def spellings(self) -> str:
        """A text in which each of its markers occurs."""
        return f"{self.calls}{self.reasoning}".replace("\\", "")


def detect(source: str, sample: str, added_tokens: list[str], shipped: dict[str, Any] | None) -> OutputFormat:
    """`source` is the chat template, and `sample` is how it renders a call of NAME with KEY and VALUE, if it does."""
    warning = None
    if shipped and (problem := _problem_with(shipped)):
        message = f"the tokenizer's response_template is passed over, because {problem}."
        shipped, warning = None, Finding("chat-template", message, _UPGRADE, "warning")
    known = source + "".join(added_tokens)
    reasoning = next((each for each in REASONING_FORMATS if _occurs(each, known)), None) or _shipped_reasoning(shipped)
    matching = [name for name, each in CALL_FORMATS.items() if _spells(each, sample)]
    name = max(matching, key=lambda name: CALL_FORMATS[name].example in sample, default=None)
    calls = CALL_FORMATS[name] if name else HERMES if "<tool_call>" in source else BARE_JSON
    if not calls.is_json and (problem := _problem_with(calls.response_template())):
        calls, warning = BARE_JSON, _only_json(problem, _UPGRADE)
    elif sample and not (name or shipped or warning):
        warning = _only_json("their format is unknown", "use a checkpoint whose tokenizer has a response_template")
    elif name and shipped and _says_the_same(shipped, sample, reasoning):
        shipped = None  # the table knows more of how models stray from that format
    return OutputFormat(calls, reasoning or THINK, bool(reasoning), shipped, warning)


def _occurs(reasoning: ReasoningFormat, text: str) -> bool:
    return reasoning.opening in text or reasoning.closing in text


def _spells(calls: CallFormat, sample: str) -> bool:
    opens = any(match["name"] == "NAME" for match in regex.finditer(calls.opening_pattern, sample))
    has_argument = not calls.argument or regex.search(calls.argument_pattern(), sample)
    return opens and bool(has_argument) and "".join(calls.before.split()) in "".join(sample.split())


def _says_the_same(shipped: dict[str, Any], sample: str, reasoning: ReasoningFormat | None) -> bool:
    """Whether a response template has only the calls that the chat template renders, and this reasoning."""
    fields = {name: field for name, field in shipped["fields"].items() if name != "content"}
    opening = marker_of(fields.pop("tool_calls", {}), "open")
    return bool(opening and regex.search(opening, sample, flags=regex.DOTALL)) and all(
        name in REASONING_FIELDS and reasoning and _occurs(reasoning, str(field).replace("\\", ""))
        for name, field in fields.items()
    )


def _shipped_reasoning(shipped: dict[str, Any] | None) -> ReasoningFormat | None:
    for name in REASONING_FIELDS:
        match (shipped or {}).get("fields", {}).get(name):
            case {"open": str(opening), "close": str(closing)}:
                return ReasoningFormat(opening.strip(), closing.strip(), name)
    return None


def _only_json(reason: str, fix: str) -> Finding:
    message = f"this model's own tool calls will come back as text, because {reason}. Required calls do work."
    return Finding("chat-template", message, fix, "warning")


def _problem_with(template: dict[str, Any]) -> str | None:
    """Why the installed transformers can't parse by this response template, if it can't."""
    try:
        from transformers.utils.chat_parsing import ResponseParser

        ResponseParser(template, "")
        regex.compile(template["fields"].get("tool_calls", {}).get("content_args", {}).get("tag_pattern") or "")
    except ImportError:
        return "parsing takes a newer transformers"
    except (ValueError, TypeError, AttributeError, regex.error) as error:
        return f"transformers refuses the template ({summary(error)})"
    return None


def marker_of(field: dict[str, Any], side: str) -> str | None:
    """The pattern that opens or closes a field, if it has one."""
    if side not in field:
        return field.get(f"{side}_pattern")
    literals = [field[side]] if isinstance(field[side], str) else field[side]
    return "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))


def compiled(pattern: str) -> regex.Pattern[str]:
    """As transformers compiles those of a response template."""
    return regex.compile(pattern, regex.DOTALL)
