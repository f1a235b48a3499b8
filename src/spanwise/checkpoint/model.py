"""A model as its config describes it: its class, and a copy without weights."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from spanwise.checkpoint.source import Source
from spanwise.findings import refusal, summary
from spanwise.options import Options

# In the order of preference, for a model that several of them would take.
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM")
_LIMIT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: Any
    model_class: Any
    options: Options
    model_arguments: dict[str, Any]  # for `from_pretrained`, beside the dtype and the device map

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def takes_images(self) -> bool:
        in_transformers = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return in_transformers or getattr(self.config, "vision_config", None) is not None

    @property
    def dtype(self) -> str:
        """The dtype that it was saved in."""
        for config in (self.config, self.text_config):
            if dtype := vars(config).get("dtype") or vars(config).get("torch_dtype"):
                return str(dtype).removeprefix("torch.")
        return "float32"

    @property
    def context_limit(self) -> int | None:
        limits = (getattr(self.text_config, name, None) for name in _LIMIT_NAMES)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def skeleton(self, dtype: str) -> torch.nn.Module:
        """The model on the meta device: every shape, and no memory."""
        with torch.device("meta"):
            model = self.model_class._from_config(copy.deepcopy(self.config), dtype=getattr(torch, dtype))
        model.tie_weights()
        return model.eval()


def read_checkpoint(name_or_path: str | os.PathLike[str], options: Options) -> Checkpoint:
    source = Source.locate(name_or_path, options.hub)
    if source.file("config.json") is None:
        raise refusal("model-missing", f"{source.name} has no config.json.", "give the folder that has the model's")
    try:
        config, rest = AutoConfig.from_pretrained(
            source.name,
            return_unused_kwargs=True,
            trust_remote_code=options.trust_remote_code,
            **options.from_pretrained,
        )
    except (OSError, ValueError) as error:
        raise refusal("checkpoint-damaged", f"can't use the config of {source.name}. {summary(error)}") from error
    rest.pop("name_or_path", None)
    return Checkpoint(source, config, _model_class(config), options, {**rest, **source.hub, "config": config})


def _model_class(config: Any) -> Any:
    for name in _AUTO_CLASSES:
        mapping = getattr(transformers, name)._model_mapping
        if type(config) in mapping:
            return mapping[type(config)]
    raise refusal("model-unsupported", f"{config.model_type} is not a language or vision-language model.")
