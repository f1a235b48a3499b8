"""Makes transformers' config of a GGUF file."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import transformers

from spanwise.checkpoint.gguf.model import OTHER_RELEASE, GgufModel
from spanwise.findings import refusal, summary
from spanwise.utils.versions import TRANSFORMERS_5

# transformers reads these from a file rightly, so a config that differs in them does so on purpose.
_LEFT_TO_THE_USER = {"num_hidden_layers", "max_position_embeddings", "architectures"}


def gguf_config(model: GgufModel, overrides: Mapping[str, Any], config_class: Any = None) -> tuple[Any, dict[str, Any]]:
    """The config with the user's overrides, and those of them that it has no field for."""
    fields = deepcopy(model.fields)
    if (kind := fields.pop("model_type")) not in transformers.CONFIG_MAPPING:
        message = f"transformers {transformers.__version__} doesn't know the model type {kind!r} of {model.name}."
        raise refusal("version-mismatch", message, "pip install --upgrade transformers")
    text = fields.get("text_config", fields)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        text.setdefault(name, model.generation.get(name))
    rope = None if TRANSFORMERS_5 else fields.pop("rope_parameters", None)  # its constructors refuse newer settings
    try:
        cls = config_class or transformers.CONFIG_MAPPING[kind]
        config, rest = cls.from_dict(fields, return_unused_kwargs=True, **overrides)
    except Exception as error:  # configs validate themselves, each in its own way
        message = f"the keys of {model.name} don't describe a model that can be built. {summary(error)}"
        raise refusal("checkpoint-damaged", message, OTHER_RELEASE) from error
    if rope:  # for `translate_config`
        kept = rope.keys() & {"rope_theta", "partial_rotary_factor"} if "rope_scaling" in overrides else rope
        config.rope_parameters = {name: overrides.get(name, rope[name]) for name in kept}
    return config, rest


def complete_config(config: Any, model: GgufModel, overrides: Mapping[str, Any]) -> Any:
    """For a config that transformers has made of the file, as its auto classes do. It passes over many keys."""
    own, _ = gguf_config(model, {name: overrides[name] for name in overrides.keys() & vars(config)}, type(config))
    defaults = vars(type(config)())
    stated = {name for name, value in vars(own).items() if name in model.fields or value != defaults.get(name)}
    vars(config).update({name: vars(own)[name] for name in stated - _LEFT_TO_THE_USER})
    return config
