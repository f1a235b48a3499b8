"""The table of families: where each stores its MTP head, and how that head is wired.

A head predicts token i+1 from the model's hidden state at token i-1 and the embedding of token i. It normalizes both,
projects them to one state, and runs that through a decoder layer of the model's own kind and a final norm. In every
family here the embedding comes first in the projection's input, each norm is of the kind of the model's final norm, and
the rotary positions are the model's.

A wrong entry changes no answer and only drafts badly. So check a new one against its makers' code or vLLM's, and state
its formula in tests/checkpoint/mtp/.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

_WRAPPERS = re.compile(r"^((language_)?model\.)+")  # vision models nest the language model in several ways
_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True, eq=False)
class Wiring:
    # The stored name of each of `MtpHead`'s modules, with {} for the number of the model's layers. Where a checkpoint
    # has several heads, these are the first one's, which then drafts every token.
    names: Mapping[str, str]
    # For those of the config's lists that have an entry for each layer, the entries of the head's layers.
    layers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # other fields of the config that choose its kind of MLP
    final_norm: str = "norm"  # the language model's attribute
    borrows_norm: bool = False  # it has no final norm of its own, so `names` has the model's
    # With hyper-connections the hidden state is several streams, which the final norm mixes into one. The head then
    # takes the state before that norm, and passes on its own likewise. Any other takes it, and passes it on, after.
    has_streams: bool = False

    @property
    def attention(self) -> str:
        """The type of its attention, by which transformers chooses a mask."""
        return self.layers.get("layer_types", ("full_attention",))[0]

    def name_in_head(self, stored_name: str, layers: int) -> str | None:
        """The head's name for a stored tensor, or None if that isn't the head's. `layers` counts the model's."""
        name = _WRAPPERS.sub("", stored_name)
        for prefix, module in _prefixes(self, layers).items():
            if name.startswith(prefix):
                return f"{module}.{name.removeprefix(prefix)}"
        return None

    def stored_name(self, name: str, layers: int) -> str:
        """The makers' name for one of the head's tensors."""
        module = next(module for module in self.names if name.startswith(f"{module}."))
        return self.names[module].format(layers) + name.removeprefix(module)

    def is_only_for_head(self, stored_name: str, layers: int) -> bool:
        name = self.name_in_head(stored_name, layers)
        return name is not None and not (self.borrows_norm and name.startswith("norm."))


@cache
def _prefixes(wiring: Wiring, layers: int) -> dict[str, str]:
    return {_WRAPPERS.sub("", f"{stored.format(layers)}."): module for module, stored in wiring.names.items()}


def _in_layer(layer: str, norm: str) -> dict[str, str]:
    """DeepSeek's layout, which has the head's other modules inside its layer. The layer's own name must come last."""
    inside = {"embedding_norm": "enorm", "hidden_norm": "hnorm", "projection": "eh_proj"}
    return {module: f"{layer}.{name}" for module, name in inside.items()} | {"norm": norm, "layers.0": layer}


_QWEN_INPUTS = {"embedding_norm": "mtp.pre_fc_norm_embedding", "hidden_norm": "mtp.pre_fc_norm_hidden"}
_QWEN3 = Wiring(
    _QWEN_INPUTS | {"projection": "mtp.fc", "layers.0": "mtp.layers.0", "norm": "mtp.norm"},
    {"layer_types": ("full_attention",)},
)
# Its hidden state is normalized stream by stream, as in transformers and llama.cpp, and like every other norm of the
# streams in these models. vLLM and SGLang normalize all the streams together.
_QWEN4 = Wiring(
    {
        **_QWEN_INPUTS,
        "embedding_projection": "mtp.fc_embedding",
        "projection": "mtp.fc_hidden",
        "layers.0": "mtp.layers.0",
        "norm": "mtp.hyper_connection_mixer",
    },
    {"layer_types": ("indexed_attention",)},
    final_norm="hyper_connection_mixer",
    has_streams=True,
)
_DEEPSEEK = Wiring(_in_layer("model.layers.{}", "model.layers.{}.shared_head.norm"), {"mlp_layer_types": ("sparse",)})
_DEEPSEEK_SPARSE = replace(
    _DEEPSEEK, layers={**_DEEPSEEK.layers, "layer_types": ("indexed_attention",), "indexer_types": ("full",)}
)
_GLM_VISION = replace(
    _DEEPSEEK, names=_in_layer("model.language_model.layers.{}", "model.language_model.layers.{}.shared_head.norm")
)

# By the language model's `model_type`.
WIRINGS = {
    "qwen3_next": replace(_QWEN3, settings={"decoder_sparse_step": 1}),
    "qwen3_5_text": _QWEN3,
    "qwen3_5_moe_text": _QWEN3,
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK_SPARSE,
    "glm_moe_dsa": _DEEPSEEK_SPARSE,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "glm4v_moe_text": _GLM_VISION,
    "glm_ocr_text": _GLM_VISION,
    "hy_v3": replace(_DEEPSEEK, names=_in_layer("model.layers.{}", "model.layers.{}.final_layernorm")),
    # Its layer is dense. It ends with the model's norm, as in Baidu's FastDeploy and in transformers. vLLM omits that.
    "ernie4_5_moe": Wiring(
        {
            "embedding_norm": "model.mtp_emb_norm.0",
            "hidden_norm": "model.mtp_hidden_norm.0",
            "projection": "model.mtp_linear_proj.0",
            "layers.0": "model.mtp_block.0",
            "norm": "model.norm",
        },
        settings={"moe_layer_end_index": 0},
        borrows_norm=True,
    ),
    # Its last norm is an RMSNorm like the model's, as in vLLM. llama.cpp has a LayerNorm there.
    "nemotron_h": Wiring(
        _in_layer("mtp.layers.0", "mtp.layers.1.final_layernorm") | {"layers.1": "mtp.layers.1"},
        {"layers_block_type": ("full_attention", "moe")},
        final_norm="norm_f",
    ),
}


def wiring_of(config: Any) -> Wiring | None:
    """`config` is the language model's."""
    return WIRINGS.get(config.model_type)


def counts_a_head(config: Any) -> bool:
    """Whether a config says that there is a head. Fine-tuning and quantizing often drop it and leave that standing."""
    return any(getattr(config, name, None) for name in _COUNTS)


def head_test(config: Any) -> Callable[[str], bool]:
    """A test for the stored tensors that only the head needs. A further layer is one only if the config says so."""
    if not (wiring := wiring_of(config)):
        return lambda name: False
    layers, is_counted = config.num_hidden_layers, counts_a_head(config)
    return lambda name: (is_counted or "mtp" in name) and wiring.is_only_for_head(name, layers)
