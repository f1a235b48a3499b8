"""Lets PEFT adapt experts and train layers that are packed, and keeps transformers from adding an adapter by itself."""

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
def unpacking_trained_layers() -> Iterator[None]:
    """PEFT trains a copy of each of its `modules_to_save`, such as the head, and codes can't have gradients.

    It also saves the head with some adapters, in case that has changed. One that is still packed hasn't.
    """

    def patch() -> None:
        from peft.utils import save_and_load
        from peft.utils.other import ModulesToSaveWrapper

        def update(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            for layer in _packed_layers(wrapper.original_module):
                layer.unpack_for_writing()
            return stock_update(wrapper, *args, **kwargs)

        def name_to_save(model: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
            return None if layer is not None and _packed_layers(layer) else stock_name(model, layer, *args, **kwargs)

        stock_update: Any = ModulesToSaveWrapper.update
        stock_name: Any = save_and_load.get_embedding_layer_name
        stack.enter_context(patched(ModulesToSaveWrapper, update=update))
        stack.enter_context(patched(save_and_load, get_embedding_layer_name=name_to_save))

    with ExitStack() as stack, calling_after_import("peft", patch):
        yield


def _packed_layers(module: Any) -> list[Any]:
    return [each for each in module.modules() if hasattr(type(each), "unpack_for_writing")]


@contextmanager
def without_lookup() -> Iterator[None]:
    """`from_pretrained` would load an adapter that lies beside the weights, and only warn of what doesn't fit."""
    from transformers import modeling_utils
    from transformers.integrations import peft

    with patched(peft if TRANSFORMERS_5 else modeling_utils, find_adapter_config_file=lambda *_, **__: None):
        yield
