"""A small chat template for each way of spelling reasoning and tool calls, with the tokens that such models have."""

from dataclasses import dataclass

import tiny

_TURNS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ reasoning_effort }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}ANSWER{% else %}{{ m.content }}"
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
_VALUE = "{{ value if value is string else value | tojson }}"
_AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _calls(call, between="", before="", after=""):
    return (
        f"{{% if m.tool_calls %}}{{{{ {before!r} }}}}{{% for f in m.tool_calls | map(attribute='function') %}}{call}"
        f"{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{{{{ {after!r} }}}}{{% endif %}}"
    )


def _each(argument):
    return f"{{% for key, value in f.arguments.items() %}}{argument}{{% endfor %}}"


def _glm(gap):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{_VALUE}</arg_value>{gap}"
    answer = _THINK + _calls(f"<tool_call>{{{{ f.name }}}}{gap}{_each(argument)}</tool_call>", gap)
    return Kind(answer, plain=(*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"))


def _dsml(block, prefix="｜DSML｜"):
    opening = f"<{prefix}" + 'parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
    argument = f"{opening}{_VALUE}</{prefix}parameter>\n"
    call = f'<{prefix}invoke name="{{{{ f.name }}}}">\n{_each(argument)}</{prefix}invoke>\n'
    return Kind(_THINK + _calls(call, "", f"\n\n<{prefix}{block}>\n", f"</{prefix}{block}>"), plain=("｜DSML｜",))


@dataclass(frozen=True)
class Kind:
    answer: str
    special: tuple = ()
    plain: tuple = ()  # added tokens that decoding keeps
    opening: str = ""
    most_calls: int = 2
    reasons: bool = True
    speaks_first: bool = True  # text may come before its calls

    def tokenizer(self):
        tokenizer = tiny.byte_tokenizer(_TURNS.replace("ANSWER", self.answer).replace("OPENING", self.opening))
        tokenizer.add_tokens(list(self.plain))
        tokenizer.add_tokens(list(self.special), special_tokens=True)
        return tokenizer


_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_XML_ARGUMENT = (
    "<parameter={{ key }}>\n{{ value if value is string or value is boolean else value | tojson }}\n</parameter>\n"
)
KINDS = {
    "Hermes": Kind(_THINK + _calls(f"<tool_call>\n{_AS_JSON}\n</tool_call>", "\n"), plain=_TAGS),
    "Qwen's XML": Kind(
        _THINK
        + _calls(f"<tool_call>\n<function={{{{ f.name }}}}>\n{_each(_XML_ARGUMENT)}</function>\n</tool_call>", "\n"),
        plain=_TAGS,
        opening="<think>\n",
    ),
    "GLM 4.5": _glm("\n"),
    "GLM 4.7": _glm(""),
    "Mistral": Kind(
        "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}"
        + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        special=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    ),
    "Mistral's list": Kind(
        "{{ m.content }}" + _calls(_AS_JSON, ", ", "[TOOL_CALLS][", "]"), special=("[TOOL_CALLS]",), reasons=False
    ),
    "DeepSeek V3": Kind(
        _THINK
        + _calls(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
            "{{ f.name + '\n```json\n' + f.arguments }}\n```<｜tool▁call▁end｜>",
            "\n",
            _DEEPSEEK[0],
            _DEEPSEEK[-1],
        ),
        plain=_DEEPSEEK,
    ),
    "DeepSeek V3.1": Kind(
        _THINK
        + _calls(
            "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>", "", *_DEEPSEEK[::4]
        ),
        plain=_DEEPSEEK,
    ),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "DeepSeek V4.1": _dsml("calls", "｜DSML｜ "),
    "MiniMax M2": Kind(
        _THINK
        + _calls(
            '<invoke name="{{ f.name }}">\n'
            + _each('<parameter name="{{ key }}">' + _VALUE + "</parameter>\n")
            + "</invoke>\n",
            before="<minimax:tool_call>\n",
            after="</minimax:tool_call>",
        ),
        plain=("<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "Gemma 4": Kind(
        _GEMMA_VALUE
        + "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
        + "{{ m.content }}"
        + _calls("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"),
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "gpt-oss": Kind(
        "<|end|><|start|>assistant"
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
        + _calls(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"),
        special=("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>", "<|constrain|>"),
        opening="<|end|><|start|>assistant",
        most_calls=1,
        speaks_first=False,
    ),
    "Llama 3": Kind(
        "{{ m.content }}" + _calls(_AS_JSON.replace('"arguments"', '"parameters"')),
        most_calls=1,
        reasons=False,
        speaks_first=False,
    ),
}
