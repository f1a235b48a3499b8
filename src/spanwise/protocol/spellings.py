"""Translates the names that llama.cpp, SGLang, OpenRouter and older APIs have for a completion's parameters.

A value of an unexpected kind is left where it is, so that the request's own checks name it.
"""

from collections.abc import Mapping
from typing import Any

from spanwise.protocol.body import UnsupportedParameter

Fields = dict[str, Any]

_LENGTHS = ("max_tokens", "max_completion_tokens", "n_predict", "num_predict", "max_new_tokens")
_ALIASES = {
    "max_tokens": _LENGTHS[2:],
    "n": ("n_cmpl",),
    "seed": ("sampler_seed",),
    "stop": ("stopping_strings",),
    "include_stop_str_in_output": ("no_stop_trim",),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "thinking_token_budget": (
        *("thinking_budget_tokens", "reasoning_budget_tokens", "thinking_budget"),
        *("reasoning.max_tokens", "thinking.budget_tokens"),
    ),
}
_CHAT_ALIASES = {"reasoning_effort": ("reasoning.effort", "thinking.effort"), "enable_thinking": ("reasoning.enabled",)}
_CONSTRAINTS = {  # by their keys in `structured_outputs`
    "json": ("guided_json", "json_schema"),
    "regex": ("guided_regex", "regex"),
    "choice": ("guided_choice",),
    "grammar": ("guided_grammar", "grammar", "ebnf", "grammar_string"),
}
_SEPARATES_REASONING = {"auto": True, "deepseek": True, "none": False}  # by llama.cpp's `reasoning_format`
_REPEAT_LAST_N = 64  # llama.cpp's default
_BAN = -100  # OpenAI's lowest bias

# llama.cpp's `samplers` that Spanwise has, in its order, with the settings that turn each off.
_SAMPLERS: dict[str, Fields] = {
    "penalties": {"repeat_last_n": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
}
_OTHER_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "xtc", "adaptive_p")  # they are refused unless they are off


def of_text(given: Fields) -> Fields:
    fields = _of_both(given)
    _rename(
        fields,
        {"add_special_tokens": ("add_bos_token",)} | ({"logprobs": ("n_probs",)} if given.get("n_probs") else {}),
    )
    return fields


def of_chat(given: Fields) -> Fields:
    fields = _of_both(_with_reasoning_flattened(given))
    _rename(fields, _CHAT_ALIASES)
    if fields.get("n_probs"):
        _rename(fields, {"top_logprobs": ("n_probs",)})
        fields["logprobs"] = True
    if isinstance(excludes := fields.get("reasoning.exclude"), bool):
        _translate(fields, "reasoning.exclude", "include_reasoning", not excludes)
    if isinstance(name := fields.get("reasoning_format"), str) and name in _SEPARATES_REASONING:
        _translate(fields, "reasoning_format", "separate_reasoning", _SEPARATES_REASONING[name])
    _functions_as_tools(fields)
    return fields


def _of_both(given: Fields) -> Fields:
    fields = given | {name: None for name in _LENGTHS if given.get(name) == -1}
    if any(given.get(name) == -1 for name in _LENGTHS):
        fields.setdefault("max_tokens", None)  # in place of a text completion's default
    if given.get("repeat_penalty") not in (None, 1) and given.get("repeat_last_n") is None:
        fields["repeat_last_n"] = _REPEAT_LAST_N
    _rename(fields, _ALIASES)
    if isinstance(structured := fields.get("structured_outputs") or {}, dict):
        fields["structured_outputs"] = _with_constraints(structured, fields) or None
    if isinstance(pairs := fields.get("logit_bias"), list) and all(map(_is_pair, pairs)):
        fields["logit_bias"] = {token: _BAN if bias is False else bias for token, bias in pairs}
    elif isinstance(pairs, dict):
        fields["logit_bias"] = {token: _BAN if bias is False else bias for token, bias in pairs.items()}
    if isinstance(order := fields.get("samplers"), list) and order:
        fields |= {"samplers": None, **_settings_for(order)}
    return fields


def _rename(fields: Fields, aliases: Mapping[str, tuple[str, ...]]) -> None:
    for name, others in aliases.items():
        for other in filter(fields.__contains__, others):
            _translate(fields, other, name, fields[other])


def _translate(fields: Fields, other: str, name: str, value: Any) -> None:
    """Replace the field `other` with this value of `name`."""
    del fields[other]
    if value is not None:
        _set(fields, name, value, other)


def _set(fields: Fields, name: str, value: Any, given_as: str) -> None:
    if fields.get(name) not in (None, value):
        raise UnsupportedParameter(given_as, f"contradicts {name}, which is the same setting")
    fields[name] = value


def _with_constraints(structured: Fields, fields: Fields) -> Fields:
    """`structured_outputs` with those that `fields` has at its top, where they are removed."""
    merged = dict(structured)
    for key, names in _CONSTRAINTS.items():
        for name in names:
            if (value := fields.pop(name, None)) not in (None, ""):
                _set(merged, key, value, name)
    return merged


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], int)


def _settings_for(order: list[Any]) -> Fields:
    """Those with which the sampler does what llama.cpp would with these `samplers`."""
    used = [name for name in order if name not in _OTHER_SAMPLERS]
    filters = [name for name in _SAMPLERS if name in used]
    earlier = used[: used.index("temperature")] if "temperature" in used else []
    passed = [name for name in ("top_p", "min_p") if name in filters and name in earlier]
    is_last = bool(passed) and earlier == filters
    is_first = not passed and ("penalties" in earlier or "penalties" not in used or "temperature" not in used)
    if [name for name in used if name != "temperature"] != filters or not (is_first or is_last):
        why = f"must keep the order {', '.join(_SAMPLERS)}, with temperature last or right after the penalties"
        raise UnsupportedParameter("samplers", why)
    off = {key: value for name in _SAMPLERS if name not in used for key, value in _SAMPLERS[name].items()}
    return off | {"temperature_last": is_last} | ({} if "temperature" in used else {"temperature": 1})


def _with_reasoning_flattened(given: Fields) -> Fields:
    """OpenRouter's `reasoning` and Anthropic's `thinking`, as fields such as `reasoning.effort`."""
    fields = dict(given)
    if isinstance(fields.get("reasoning"), bool):
        fields["reasoning"] = {"enabled": fields["reasoning"]}
    if isinstance(fields.get("reasoning"), dict):
        fields |= {f"reasoning.{key}": value for key, value in fields.pop("reasoning").items()}
    if isinstance(thinking := fields.get("thinking"), dict):
        fields |= {f"thinking.{key}": thinking[key] for key in ("budget_tokens", "effort") if key in thinking}
    return fields


def _functions_as_tools(fields: Fields) -> None:
    """The older form of tools has one call at a time, and no ids: a result names its function."""
    functions, choice = fields.get("functions"), fields.get("function_call")
    if functions and isinstance(functions, list):
        if fields.get("tools"):
            raise UnsupportedParameter("functions", "can't be combined with tools")
        fields["tools"] = [{"type": "function", "function": function} for function in functions]
        fields["parallel_tool_calls"] = False
    if isinstance(choice, dict) or (functions and choice in ("auto", "none")):
        _translate(fields, "function_call", "tool_choice", {"function": choice} if isinstance(choice, dict) else choice)
    elif choice in ("auto", "none"):
        del fields["function_call"]
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = [
            each | {"role": "tool", "tool_call_id": each.get("name")}
            if isinstance(each, dict) and each.get("role") == "function"
            else each
            for each in messages
        ]
