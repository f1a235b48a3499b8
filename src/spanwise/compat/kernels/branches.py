"""Steers a model's own choice between its FlashAttention code and its plain code, at the moment that it is built.

The FlashAttention branch is the better one even on a stand-in, since it never writes out all the scores. But it
often asserts that its tensors are 16-bit and on a GPU.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from spanwise.compat.kernels.routing import calls_flash
from spanwise.compat.legacy.classes import is_foreign
from spanwise.machine.attention import asked_kernel
from spanwise.patching import patched

_SAYS_AVAILABLE = re.compile(r"(?=.*flash).*(has|have|use|avail|support|install|exist|enabled)", re.IGNORECASE)
_FLAGS = "__spanwise_flash_flags__"


@contextmanager
def steered_branches() -> Iterator[None]:
    construct = PreTrainedModel.__init__

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        half = torch.get_default_dtype() in (torch.float16, torch.bfloat16)
        suitable = half and torch.cuda.is_available() and asked_kernel.get() != "eager"
        namespace = getattr(sys.modules.get(type(self).__module__), "__dict__", {}) if is_foreign(type(self)) else {}
        _set_flags(namespace, suitable)

        # A config or a constructor may insist on flash_attention_2, and transformers would insist on the package.
        asked = getattr(config, "_attn_implementation", None)
        insists = str(asked).startswith("flash_attention") and not (suitable and asked_kernel.get() == "flash")
        if insists:
            config._attn_implementation_internal = "sdpa" if self._supports_sdpa else "eager"
        construct(self, config, *args, **kwargs)
        if insists and suitable and calls_flash(namespace):
            self.config._attn_implementation_internal = asked

    with patched(PreTrainedModel, __init__=__init__):
        yield


def _set_flags(namespace: dict[str, Any], value: bool) -> None:
    """Flags such as `has_flash_attn`, which the import of flash_attn has made true."""
    found = {name for name, flag in namespace.items() if flag is True and _SAYS_AVAILABLE.match(name)}
    namespace[_FLAGS] = found | namespace.get(_FLAGS, set())
    namespace.update(dict.fromkeys(namespace[_FLAGS], value))
