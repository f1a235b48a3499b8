"""A tiny random copy of any architecture in the installed transformers, with a prompt for it.

model, inputs = build("qwen3_vl")
"""

import re
from copy import deepcopy

import torch
import transformers
from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto import modeling_auto

from support.shrunken_prompts import image_inputs, text_inputs
from support.shrunken_settings import FAMILIES, LAYER_COUNTS, LAYERS, SIZES, VOCABULARY

GROUPS = {
    "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
MOST_WEIGHTS = 40_000_000
_TOKEN = re.compile(r"token_(id|index)$|_(start|end|patch|newline|res|mask|loc|subpatch|col)_id$")


def build(model_type, group=None, **settings):
    """A float32 model on the CPU, and the keyword arguments of a call that works. Raises if there is none.

    A type that is in several groups is built as a vision model if it can be one, or else as a text model.
    `settings` replace the tiny sizes: `head_dim=32` in every config that has one, `"vision_config.depth"` in one.
    """
    group = group or next(name for name in ("vision", "text", "seq2seq") if model_type in GROUPS[name])
    model_class, config = _class_and_config(model_type, group, settings)
    with torch.device("meta"):
        empty = model_class(deepcopy(config))
    name, largest = max([*empty.named_parameters(), *empty.named_buffers()], key=lambda item: item[1].numel())
    if (weights := sum(tensor.numel() for tensor in [*empty.parameters(), *empty.buffers()])) > MOST_WEIGHTS:
        raise ValueError(f"still has {weights:,} weights, {largest.numel():,} of them in {name}")

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config).float().eval()
        if config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
            model.generation_config.decoder_start_token_id = 0
        for weight in model.parameters():
            if weight.is_floating_point():  # a gate that starts at zero would hide the branch behind it
                weight.nan_to_num_().clamp_(-4, 4).add_(torch.randn_like(weight), alpha=0.05)
        inputs = image_inputs(model) if group == "vision" else text_inputs(model)
        if not model(**inputs).logits.isfinite().any():
            raise ValueError("its logits are not finite")
    return model, inputs


def outline(model_type, group, **settings):
    """What `build` makes, on the meta device."""
    model_class, config = _class_and_config(model_type, group, settings)
    with torch.device("meta"):
        return model_class(config)


def _class_and_config(model_type, group, settings):
    model_class, config = getattr(transformers, GROUPS[group][model_type]), tiny_config(model_type, **settings)
    config = next((part for part in vars(config).values() if type(part) is model_class.config_class), config)
    if group == "text" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    return model_class, config


def reason(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def tiny_config(model_type, **settings):
    family = {}
    for names, values in FAMILIES.items():
        if model_type in names.split():
            family |= values
    return _shrunk(AutoConfig.for_model(model_type, **deepcopy(family.pop("new", {}))), "", family | settings, {})


def _shrunk(config, path, settings, tokens):
    """The config made again from smaller values, so that it works out afresh whatever depends on them."""
    own = {name.removeprefix(path): value for name, value in settings.items() if name.startswith(path)}
    old = config.to_dict()
    depths = {old[name] for name in LAYER_COUNTS if isinstance(old.get(name), int)}
    layers = own.get("num_hidden_layers", settings.get("num_hidden_layers", LAYERS))
    values = {}
    old.pop("per_layer_config", None)
    for name, value in old.items():
        if isinstance(part := vars(config).get(name), PretrainedConfig):
            value = _shrunk(part, f"{path}{name}.", settings, tokens).to_dict()
        elif name in own or name in settings:
            value = own.get(name, settings.get(name))
        elif name in LAYER_COUNTS and value:
            value = layers
        elif isinstance(value, list | tuple) and len(value) in depths and len(value) > 4:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = [SIZES.get(name) or kinds[index % len(kinds)] for index in range(layers)]
        elif name in SIZES and value and isinstance(value, list | tuple) == isinstance(SIZES[name], list):
            value = SIZES[name]
        elif name in SIZES and value and isinstance(value, list | tuple):
            value = [SIZES[name]] * len(value)
        elif _TOKEN.search(name) and value is not None:
            value = _small_token(value, tokens)
        elif name == "rope_parameters" and value is not None and "vision" not in path:
            value = deepcopy(value) | settings.get("rope", {})
        values[name] = value
    if path:
        values |= {name: value for name, value in own.items() if "." not in name}
    if "global_head_dim" in settings and "layer_types" in old:  # not kept: it becomes `per_layer_config`
        values["global_head_dim"] = settings["global_head_dim"]
    return type(config)(**{name: deepcopy(value) for name, value in values.items() if value is not ...})


def _small_token(token, tokens):
    """Special tokens move to the end of the small vocabulary, and stay distinct."""
    if isinstance(token, list | tuple):
        return [_small_token(item, tokens) for item in token]
    return token if token < 10 else tokens.setdefault(token, VOCABULARY - 1 - len(tokens))
