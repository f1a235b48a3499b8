"""Loads a PEFT adapter onto a model whose weights are on their devices."""

from typing import Any

from spanwise.checkpoint.adapters import attach_adapter, needs_wrapper, read_adapter_config
from spanwise.checkpoint.source import Source
from spanwise.findings import raise_errors


def load_adapter(model: Any, adapter: Source) -> Any | None:
    """Returns PEFT's wrapper, if the adapter works only through that. Otherwise `model` itself now has the adapter."""
    from peft import load_peft_weights

    config = read_adapter_config(adapter)
    weights = load_peft_weights(adapter.location, device="cpu", **adapter.hub)
    wrapper, findings = attach_adapter(model, adapter, config, weights)
    raise_errors(findings)
    if needs_wrapper(config):
        return wrapper
    model.peft_config, model._hf_peft_config_loaded = wrapper.peft_config, True  # as transformers' load_adapter does
    return None
