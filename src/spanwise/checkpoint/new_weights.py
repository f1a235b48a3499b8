"""Tells the weights that a script adds on purpose, such as a head to fine-tune, from those that a checkpoint lost."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from spanwise.checkpoint.gguf.config import gguf_config
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.newer import translate_config
from spanwise.findings import SpanwiseError

_FOR_PRETRAINING = re.compile(r"(^|\.)(mask_token|masked_spec_embed)$")
_POOLER = re.compile(r"(^|\.)pooler\.")  # which a masked language model is saved without


def new_weights(checkpoint: Checkpoint, model: Any, missing: Collection[str]) -> set[str]:
    """Those of the `missing` weights that the script means to train from their initial values, or never uses."""
    if not checkpoint.class_is_given:
        return set()
    is_saved_class = any(each.__name__ in (checkpoint.config.architectures or ()) for each in type(model).__mro__)
    may_train = "_from_pipeline" not in checkpoint.options.from_pretrained
    new = set(filter(_FOR_PRETRAINING.search, missing))
    if model.base_model is model or (may_train and not is_saved_class):
        new.update(filter(_POOLER.search, missing))
    if may_train and not is_saved_class:
        new |= _heads(model, missing)
    if may_train and (rest := set(missing) - new):
        new |= _added(checkpoint, model, rest)
    return new


def _heads(model: Any, missing: Collection[str]) -> set[str]:
    """What lies beside the base model. A model that writes text would write gibberish without its output embeddings."""
    heads = {name for name in missing if _is_head(model, name.partition(".")[0], missing)}
    if model.can_generate() and (output := model.get_output_embeddings()) is not None:
        heads -= {f"{name}.weight" for name, module in model.named_modules() if module is output}
    has_loaded_any = any(name not in missing for name, _ in model.named_parameters())
    return heads if has_loaded_any else set()


def _is_head(model: Any, name: str, missing: Collection[str]) -> bool:
    """`name` is that of a part at the model's top level."""
    part = getattr(model, name, None)
    if part is None or part is model.base_model or (isinstance(part, PreTrainedModel) and "head" not in name):
        return False
    if model.base_model is not model:
        return True
    # Its body has no one name, as in T5ForQuestionAnswering. A bare model, such as LlamaModel, has no head at all.
    has_head = _released_class(type(model)) is None or ("For" in type(model).__name__ and not model.can_generate())
    weights = [each for each, _ in model.named_parameters() if each.partition(".")[0] == name]
    return has_head and all(each in missing for each in weights)


def _added(checkpoint: Checkpoint, model: Any, missing: set[str]) -> set[str]:
    """What the model has only through the script's subclass, or its changes to the config, such as cross-attention."""
    has_library_weights = getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False)
    released = _released_class(type(model))
    as_saved = skeleton_as_saved(checkpoint, released) if released and not has_library_weights else None
    return set() if as_saved is None else missing & (model.state_dict().keys() - as_saved.state_dict().keys())


def skeleton_as_saved(checkpoint: Checkpoint, model_class: Any) -> Any:
    """A model without weights, by config.json as it is on disk. None if there is no such file, or it can't be built."""
    source = checkpoint.source
    with suppress(SpanwiseError):
        if (gguf := checkpoint.gguf) or source.file("config.json"):
            kind = type(checkpoint.config)
            config = gguf_config(gguf, {}, kind)[0] if gguf else kind.from_pretrained(source.location, **source.hub)
            translate_config(config)
            return replace(checkpoint, config=config, model_class=model_class).skeleton(checkpoint.dtype)
    return None


def _released_class(model_class: type) -> Any:
    """The class itself if it is transformers' or a checkpoint's own. For a script's class, the one that it extends."""
    released = (each for each in model_class.__mro__ if re.match(r"transformers(\.models|_modules)\.", each.__module__))
    return next((each for each in released if "forward" in vars(each) or each is model_class), None)
