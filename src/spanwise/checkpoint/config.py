"""Reads a model's config, and finds the model class that it calls for."""

from collections.abc import Sequence
from typing import Any

import transformers
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from spanwise.checkpoint.gguf.config import complete_config, gguf_config
from spanwise.checkpoint.gguf.model import GgufModel
from spanwise.checkpoint.hub import access_failure
from spanwise.checkpoint.imports import missing_packages
from spanwise.checkpoint.newer import unless_too_new
from spanwise.checkpoint.source import Source
from spanwise.compat.failures import own_code_failure
from spanwise.config import LoadOptions
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal, summary

# In the order of preference, for a model that several of them would take.
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM")
_COUNTS = {"num_hidden_layers": 10_000, "hidden_size": 2**20, "num_attention_heads": 2**16, "vocab_size": 2**28}


def read_config(
    source: Source, options: LoadOptions, given_class: Any, gguf: GgufModel | None = None
) -> tuple[Any, dict[str, Any]]:
    """The config with the user's overrides, and those of the `from_pretrained` options that weren't overrides."""
    rest = dict(options.from_pretrained)
    given = rest.pop("config", None)
    rest.pop("gguf_file", None)
    if isinstance(given, transformers.PretrainedConfig):
        return complete_config(given, gguf, rest) if gguf else given, rest
    if gguf is None and given_class is None:
        _check_fields(source, options)
    if options.max_pixels:  # some models' own code takes it too. `checked_keywords` drops it for the others
        rest["max_pixels"] = options.max_pixels
    quantization = {name: rest.pop(name) for name in ("quantization_config",) if name in rest}
    try:
        reader = given_class.config_class if given_class else AutoConfig
        trust = {"trust_remote_code": options.trust_remote_code} if reader is AutoConfig else {}
        if gguf and not given:
            overrides = {name: value for name, value in rest.items() if name not in options.hub}
            config, rest = gguf_config(gguf, overrides, given_class and reader)
        else:
            config, rest = reader.from_pretrained(given or source.location, return_unused_kwargs=True, **trust, **rest)
    except SpanwiseError:
        raise
    except Exception as error:  # configs validate themselves, each in its own way
        raise unbuildable(source, options, error) from error
    config.name_or_path = given or source.location  # where a constructor looks for the model's other files
    for name in ("name_or_path", "_from_auto", "_commit_hash", "trust_remote_code"):
        rest.pop(name, None)
    return config, rest | quantization


def model_class(source: Source, config: Any, options: LoadOptions) -> Any:
    if own := own_class(source, config, options, (*_AUTO_CLASSES, "AutoModel")):
        return own
    classes = built_in_classes(config, _AUTO_CLASSES)
    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or ()]
    classes = classes or [found for found in named if hasattr(found, "generate") and found.config_class is type(config)]
    if not classes and hasattr(config, "target_layer_ids"):
        message = f"{source.name} is a DFlash drafter, a kind that Spanwise can't run, alone or beside its target."
        raise refusal("model-unsupported", message, "name its target as the model, with --speculate ngram")
    if not classes:
        raise refusal("model-unsupported", f"{source.name} is a {config.model_type} model, which doesn't write text.")
    return next((found for found in classes if found.__name__ in (config.architectures or ())), classes[0])


def class_with_twin_config(source: Source, config: Any, options: LoadOptions) -> Any:
    """The model's own class, if transformers has imported the config's file a second time for it.

    Its code then doesn't recognise a config of the first import's class.
    """
    own = own_class(source, config, options, (*_AUTO_CLASSES, "AutoModel"))
    expected = getattr(own, "config_class", None) or type(config)
    return own if expected is not type(config) and expected.__name__ == type(config).__name__ else None


def own_class(source: Source, config: Any, options: LoadOptions, auto_classes: Sequence[str]) -> Any:
    """The class in the model's own code for the first of these that it has, if that code may run."""
    own = getattr(config, "auto_map", None) or {}
    kind = next((name for name in auto_classes if name in own), None)
    if not (options.trust_remote_code and kind):
        return None
    hub = {name: value for name, value in source.hub.items() if name != "subfolder"}
    try:
        found = get_class_from_dynamic_module(own[kind], source.location, **hub)
    except Exception as error:  # importing a file runs it
        raise unbuildable(source, options, error) from error
    found.register_for_auto_class(kind)  # so that save_pretrained writes the code too
    return found


def built_in_classes(config: Any, auto_classes: Sequence[str]) -> list[Any]:
    mappings = [getattr(transformers, name)._model_mapping for name in auto_classes]
    return [mapping[type(config)] for mapping in mappings if type(config) in mapping]


def malformed(source: Source, problem: str) -> SpanwiseError:
    message = f"config.json in {source.name} doesn't describe a model that can be built. {problem}"
    return refusal("checkpoint-damaged", message, "mend it, or copy it again from where the weights came from")


def unbuildable(source: Source, options: LoadOptions, error: Exception) -> SpanwiseError:
    """The refusal of a config that transformers, or the model's own code, has rejected."""
    if failure := access_failure(error, source.name):
        return SpanwiseError(failure)
    fields = source.json("config.json") or {}
    if fields.get("auto_map") and not options.trust_remote_code:
        message = f"transformers' code can't build {source.name}, which brings its own. {summary(error)}"
        return refusal("remote-code", message, "read its .py files, then pass --trust-remote-code")
    saved_with = fields.get("transformers_version")
    damaged = malformed(source, summary(error)).findings[0]
    return SpanwiseError(own_code_failure(error, saved_with) or unless_too_new(damaged, saved_with))


def _check_fields(source: Source, options: LoadOptions) -> None:
    fields = source.json("config.json")
    if fields is None:
        raise refusal("model-missing", f"{source.name} has no config.json.", "give the folder that has the model's")
    for part in (fields, *(value for value in fields.values() if isinstance(value, dict))):
        for name, most in _COUNTS.items():
            value = part.get(name)
            least = 1 if part is fields else 0
            if isinstance(value, str | float) or (isinstance(value, int) and not least <= value <= most):
                raise malformed(source, f"Its {name} is {value!r}.")
    kind = fields.get("model_type")
    known, own = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING, fields.get("auto_map") or ()
    if own and options.trust_remote_code:
        raise_errors(missing_packages(source))
    if known or ("AutoConfig" in own and options.trust_remote_code):
        return
    if "AutoConfig" in own:
        message = f"{source.name} brings its own Python code, which runs only if you allow it."
        untrusted = Finding("remote-code", message, "read its .py files, then pass --trust-remote-code")
        raise SpanwiseError(untrusted, *missing_packages(source))
    if not isinstance(kind, str):
        raise malformed(source, "It has no model_type.")
    message = f"transformers {transformers.__version__} doesn't know the model type {kind!r} of {source.name}."
    raise refusal("version-mismatch", message, "pip install --upgrade transformers")
