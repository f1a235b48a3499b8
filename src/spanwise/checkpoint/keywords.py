"""Refuses a keyword that neither Spanwise, `from_pretrained`, the config nor the model's constructor knows."""

import inspect
import re
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from spanwise.compat.legacy.classes import source_mentions
from spanwise.compat.own_code import is_own_code
from spanwise.config import LOAD_OPTIONS
from spanwise.findings import refusal

_OBSOLETE = {"resume_download"}  # transformers 4 took it without effect, and 5 would pass it to the constructor
# Not every release takes these by name.
_ELSEWHERE = {"code_revision", "experts_implementation", "use_auth_token", "attn_implementation", "use_kernels"}
_ELSEWHERE |= {"low_cpu_mem_usage", "offload_state_dict", "from_tf", "from_flax", "mirror"}


def checked_keywords(unused_by_config: dict[str, Any], model_class: Any, config: Any) -> dict[str, Any]:
    """Those for `from_pretrained`. One of Spanwise's own options is among them only if the model takes it too."""
    constructor = inspect.signature(model_class.__init__).parameters
    known = {*constructor, *_keywords_of_from_pretrained(model_class), *_OBSOLETE, *_ELSEWHERE} - {"self", "kwargs"}
    takes_any = is_own_code(model_class) and any(each.kind is each.VAR_KEYWORD for each in constructor.values())
    taken = {
        name: value
        for name, value in unused_by_config.items()
        if name in known or name.startswith("_") or (takes_any and source_mentions(model_class, name))
    }
    for name in unused_by_config:
        if name in taken or name in LOAD_OPTIONS:
            continue
        close = get_close_matches(name, [*LOAD_OPTIONS, *known, *vars(config)], n=1)
        message = f"neither Spanwise, from_pretrained nor the model's config has an option called {name!r}."
        raise refusal("usage", message, f"did you mean {close[0]}?" if close else "leave it out")
    return {name: value for name, value in taken.items() if name not in _OBSOLETE}


def _keywords_of_from_pretrained(model_class: Any) -> set[str]:
    """It takes most of them out of `**kwargs` by name, so they are found in its source."""
    names: set[str] = set()
    for method in (vars(cls)["from_pretrained"] for cls in model_class.__mro__ if "from_pretrained" in vars(cls)):
        function = inspect.unwrap(method.__func__)
        names |= inspect.signature(function).parameters.keys()
        with suppress(OSError):  # a class that was typed in has no source
            names.update(re.findall(r"""kwargs\.(?:pop|get)\(\s*["'](\w+)""", inspect.getsource(function)))
    return names
