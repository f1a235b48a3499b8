"""Loads a PEFT adapter onto a model whose weights are on their devices."""

from typing import Any

from spanwise.checkpoint.adapters import attach_adapter, needs_wrapper, read_adapter_config, unread_settings
from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import raise_errors


def load_adapter(model: Any, checkpoint: Checkpoint) -> Any | None:
    """Returns PEFT's wrapper, if the adapter works only through that. Otherwise `model` itself now has the adapter."""
    from peft import load_peft_weights

    adapter = checkpoint.adapter
    assert adapter
    config, path = read_adapter_config(adapter), adapter.file(checkpoint.adapter_headers.files[0])
    assert path
    raise_errors(unread_settings(checkpoint, config))
    wrapper, findings = attach_adapter(model, checkpoint, config, load_peft_weights(str(path.parent), device="cpu"))
    raise_errors(findings)
    if needs_wrapper(config):
        return wrapper
    model.peft_config, model._hf_peft_config_loaded = wrapper.peft_config, True  # as transformers' load_adapter does
    return None
