"""Finds a model's quantization in its config and the options, and who is to hold the weights."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from spanwise.checkpoint.gguf.model import GgufModel
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.mtp.families import head_test
from spanwise.checkpoint.weights import check_weights, match_weights
from spanwise.findings import raise_errors, refusal, summary
from spanwise.quantization.formats.auto_round import AutoRound
from spanwise.quantization.formats.awq import Awq
from spanwise.quantization.formats.base import Format, Unread
from spanwise.quantization.formats.compressed_tensors import CompressedTensors
from spanwise.quantization.formats.foreign import refuse_foreign
from spanwise.quantization.formats.fp8 import Fp8
from spanwise.quantization.formats.gptq import Gptq
from spanwise.quantization.formats.modelopt import SETTINGS_FILE, ModelOpt, modelopt_settings
from spanwise.quantization.formats.mxfp4 import Mxfp4
from spanwise.quantization.gguf import Gguf
from spanwise.quantization.library import LibraryQuantization
from spanwise.quantization.packed import Blocks, PackedCheckpoint, PackedWhileLoading
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.rounding import PACKINGS
from spanwise.quantization.saving import FORMAT_VERSION
from spanwise.quantization.scheme import Quantization

_READERS: dict[str, type[Format]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "intel/auto-round": AutoRound,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def quantization_of(checkpoint: Checkpoint, of_head: bool = False) -> Quantization | None:
    """The checkpoint's own quantization, or else that of a `quantization_config` among the options.

    An MTP head's tensors count only `of_head`, so that a fault in them doesn't keep the model from loading.
    """
    given = _as_dict(checkpoint.model_arguments.get("quantization_config"))
    expands = bool(given.get("dequantize") or given.get("run_compressed") is False)
    if checkpoint.gguf:
        return _of_gguf(checkpoint.gguf, bool(given), expands)
    stored = _settings_of(checkpoint)
    refuse_foreign(checkpoint, stored)
    if not (settings := stored or given):
        return None
    if stored.get("spanwise_format", 0) > FORMAT_VERSION:
        raise refusal("version-mismatch", f"{checkpoint.name} was saved by a newer Spanwise.", "upgrade Spanwise")
    method = str(settings.get("quant_method") or "bitsandbytes").lower()
    if not stored or method not in _READERS:
        return LibraryQuantization.of(method, settings, bool(stored))
    try:
        reader = _READERS[method](stored)
        tensors, is_of_head = checkpoint.headers.tensors.items(), head_test(checkpoint.text_config)
        own = {name: each for name, each in tensors if of_head or not is_of_head(name)}
        return PackedCheckpoint(reader.title, True, reader, reader.scan(own), expands)
    except Unread as variant:
        if method == "modelopt":  # transformers has no library for it
            fix = "use its FP8 or NVFP4 release, or the original weights with --quantize 4bit"
            raise refusal("quantization", f"Spanwise doesn't read ModelOpt with {variant}.", fix) from None
        return LibraryQuantization.of(method, stored, True, str(variant))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        message = f"the quantization_config of {checkpoint.name} isn't as {method} writes it. {summary(error)}"
        raise refusal("checkpoint-damaged", message, "copy config.json again") from error


def _of_gguf(model: GgufModel, has_settings: bool, expands: bool) -> Quantization | None:
    if has_settings and not expands:
        fix = "leave out the quantization_config" + ", and use --quantize" * (not model.is_quantized)
        raise refusal("quantization", "a GGUF file can't be quantized by another library.", fix)
    if not model.is_quantized:
        return None
    reader = Gguf(model)
    return PackedCheckpoint(reader.title, True, reader, reader.scan(model.headers.tensors), expands)


def _settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """ModelOpt's own file counts unless the weights have no scales, as when it was copied beside expanded ones."""
    stored = stored_settings(vars(checkpoint.config)) or stored_settings(vars(checkpoint.text_config))
    source, tensors = checkpoint.source, checkpoint.headers.tensors
    has_file = SETTINGS_FILE in source.filenames and (not tensors or any("weight_scale" in name for name in tensors))
    return modelopt_settings(stored, source.json(SETTINGS_FILE) or {} if has_file else {}) or stored


def stored_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Early releases of compressed-tensors had a key of their own."""
    return _as_dict(config.get("quantization_config") or config.get("compression_config"))


def has_reader(config: Mapping[str, Any]) -> bool:
    settings = stored_settings(config)
    return (modelopt_settings(settings, {}) or settings).get("quant_method") in _READERS


def while_loading(choice: str) -> PackedWhileLoading:
    """For a value of the `quantize` option."""
    return PackedWhileLoading(f"{PACKINGS[choice].bits}-bit", False, PACKINGS[choice])


def checked_recipe(checkpoint: Checkpoint, model: Any, blocks: Blocks) -> Recipe:
    """For a packed model whose plan had only its config to go by, as with `.bin` files on the Hub."""
    stored = quantization_of(checkpoint)
    if isinstance(stored, LibraryQuantization):
        message = f"Spanwise doesn't read {stored.title} with {stored.unread}, which only the files have shown."
        raise refusal("quantization", message, "load it again, now that they are here")
    if isinstance(stored, PackedCheckpoint):
        raise_errors(stored.contents.findings)
        recipe, matches = stored.recipe(checkpoint, model, blocks)
    else:
        matches = match_weights(checkpoint, model, checkpoint.headers.tensors)
        recipe = while_loading(str(checkpoint.options.quantize)).recipe(checkpoint, model, blocks, matches)
    raise_errors(check_weights(checkpoint, model, matches, packed=False))
    return recipe


def _as_dict(settings: Any) -> dict[str, Any]:
    if not settings or isinstance(settings, dict):
        return {name: value.value if isinstance(value, Enum) else value for name, value in (settings or {}).items()}
    if not hasattr(settings, "to_dict"):
        raise refusal("quantization", f"quantization_config must be a config or a dict, not {settings!r:.60}.")
    return _as_dict(settings.to_dict())
