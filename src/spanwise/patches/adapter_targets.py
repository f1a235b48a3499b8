"""Lets PEFT adapt fused experts that are packed, and keeps transformers from adding an adapter by itself."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from spanwise.patches.interpreter import calling_after_import
from spanwise.utils.scoped import patched
from spanwise.utils.versions import TRANSFORMERS_5


@contextmanager
def unpacking_experts() -> Iterator[None]:
    """PEFT looks for its target parameters by name, and would pass over those that aren't there."""

    def patch() -> None:
        from peft.tuners.tuners_utils import BaseTuner

        def inject_parameters(tuner: Any, peft_config: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            for name, module in list(model.named_modules()):
                if unpack := vars(module).get("unpack_if_targeted"):
                    unpack(name, peft_config.target_parameters or ())
            return original(tuner, peft_config, model, *args, **kwargs)

        original: Any = getattr(BaseTuner, "_inject_parameters", None)
        if original:
            stack.enter_context(patched(BaseTuner, _inject_parameters=inject_parameters))

    with ExitStack() as stack, calling_after_import("peft", patch):
        yield


@contextmanager
def without_lookup() -> Iterator[None]:
    """`from_pretrained` would load an adapter that lies beside the weights, and only warn of what doesn't fit."""
    from transformers import modeling_utils
    from transformers.integrations import peft

    with patched(peft if TRANSFORMERS_5 else modeling_utils, find_adapter_config_file=lambda *_, **__: None):
        yield
