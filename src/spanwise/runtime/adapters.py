"""Loads a PEFT adapter onto a model whose weights are on their devices."""

import warnings
from collections.abc import Mapping
from typing import Any

from spanwise.checkpoint.adapters import attach_adapter, needs_wrapper, read_adapter_config, unread_settings
from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import raise_errors
from spanwise.sharding.adapters import cut_adapter
from spanwise.sharding.tensors import Selection


def load_adapter(model: Any, checkpoint: Checkpoint, selections: Mapping[str, Selection]) -> Any | None:
    """Returns PEFT's wrapper, if the adapter works only through that. Otherwise `model` itself now has the adapter.

    `selections` are a rank's parts of the model's weights, if it has only a shard.
    """
    from peft import load_peft_weights

    adapter = checkpoint.adapter
    assert adapter
    config, path = read_adapter_config(adapter), adapter.file(checkpoint.adapter_headers.files[0])
    assert path
    raise_errors(unread_settings(checkpoint, config))
    weights = load_peft_weights(str(path.parent), device="cpu")
    weights = cut_adapter(model, selections, weights) if selections else weights
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # of a layer of which a rank has nothing
        wrapper, findings = attach_adapter(model, checkpoint, config, weights)
    raise_errors(findings)
    if needs_wrapper(config):
        return wrapper
    model.peft_config, model._hf_peft_config_loaded = wrapper.peft_config, True  # as transformers' load_adapter does
    return None
