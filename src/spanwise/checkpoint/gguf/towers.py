"""The vision towers that a projector file (`mmproj`) can hold, each with the processor that prepares its pictures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from spanwise.checkpoint.gguf.family import Family, Fields, Keys, Weights, in_blocks
from spanwise.checkpoint.gguf.mixtures import blocks_with
from spanwise.checkpoint.gguf.weight import computed, joined

_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"


@dataclass(frozen=True)
class Tower:
    family: Family  # its config is that of the whole model, without the text model's part
    model_types: Mapping[str, str]  # of the whole model, by the architectures of the text models that it goes with
    text_config: Callable[[Keys, Fields], Fields]  # what pictures change in the text model's config
    tokens: Mapping[str, str]  # by the names under which the processor asks the tokenizer for them
    # From the whole model's fields, the metadata's settings for pictures, and the tokenizer with its chat template.
    processor: Callable[..., Any]


def _sizes(keys: Keys, layers: str = "num_hidden_layers", heads: str = "num_attention_heads") -> Fields:
    """Old files have no feed_forward_length or a wrong one, and may have up and down swapped."""
    names = {layers: "vision.block_count", heads: "vision.attention.head_count"}
    fields = keys.fields(**names, hidden_size="vision.embedding_length", patch_size="vision.patch_size")
    for key in ("vision.feed_forward_length", "vision.image_size"):
        keys.take(key, None)
    return fields | {"intermediate_size": math.prod(keys.shape("v.blk.0.ffn_up.weight")) // fields["hidden_size"]}


def _unswap_mlp(weights: Weights, fields: Fields) -> None:
    """Until May 2025 the converters called a tower's up projection `ffn_down`, and its down projection `ffn_up`."""
    for block in blocks_with(weights, "ffn_up.weight"):
        if weights[f"{block}ffn_up.weight"].shape[1] != weights[_PATCHES].shape[0]:
            for up, down in ((f"{block}ffn_up.{leaf}", f"{block}ffn_down.{leaf}") for leaf in ("weight", "bias")):
                weights[up], weights[down] = weights[down], weights[up]


def _rename(weights: Weights, old: str, new: str) -> None:
    for name in [name for name in weights if name.startswith(old)]:
        weights[new + name.removeprefix(old)] = weights.pop(name)


def _qwen(keys: Keys) -> Fields:
    keys.take("vision.attention.layer_norm_epsilon", None)  # the converter copies the text model's. No tower has one
    keys.take("has_qwen2vl_merger", None)  # the first converter says the kind twice
    return _sizes(keys, "depth", "num_heads") | {
        "spatial_merge_size": keys.take("vision.spatial_merge_size", 2),
        "out_hidden_size": keys.take("vision.projection_dim"),
    }


def qwen2_vl(keys: Keys) -> Fields:
    vision = _qwen(keys)
    width = vision["hidden_size"]
    vision |= {"embed_dim": width, "mlp_ratio": vision.pop("intermediate_size") // width}
    return {"vision_config": vision | {"hidden_size": vision["out_hidden_size"]}}


def qwen2_5_vl(keys: Keys) -> Fields:
    vision, interval = _qwen(keys), keys.take("vision.n_wa_pattern")
    keys.expect("use_silu", True)
    vision["fullatt_block_indexes"] = list(range(interval - 1, vision["depth"], interval))
    return {"vision_config": vision | {"window_size": keys.take("vision.window_size", 112), "tokens_per_second": 2}}


def qwen3_vl(keys: Keys) -> Fields:
    """Qwen3.5's too, which has no layers that feed deeper into the text model."""
    keys.expect("use_gelu", True)
    deep = [layer for layer, is_deep in enumerate(keys.take("vision.is_deepstack_layers", [])) if is_deep]
    positions = keys.shape(_POSITIONS)[0]
    return {"vision_config": _qwen(keys) | {"num_position_embeddings": positions, "deepstack_visual_indexes": deep}}


def _multimodal_rope(keys: Keys, text: Fields) -> Fields:
    return {"rope_parameters": text["rope_parameters"] | {"mrope_section": keys.take("rope.dimension_sections")[:3]}}


def _join_qwen(weights: Weights, fields: Fields) -> None:
    """The converter cuts the patches' kernel into one for each of two frames, and may cut qkv into three."""
    frames = weights[_PATCHES], weights.pop(f"{_PATCHES}.1")
    weights[_PATCHES] = computed(lambda *kernels: torch.stack(kernels, 2), *frames)
    for leaf in ("weight", "bias"):
        for block in blocks_with(weights, f"attn_q.{leaf}"):
            weights[f"{block}attn_qkv.{leaf}"] = joined(*(weights.pop(f"{block}attn_{part}.{leaf}") for part in "qkv"))


def _number_mergers(weights: Weights, fields: Fields) -> None:
    """The file numbers the deep mergers by the tower's layers, and the last merger's layers as Qwen2-VL does."""
    _rename(weights, "mm.0.", "mm.fc1.")
    _rename(weights, "mm.2.", "mm.fc2.")
    for number, layer in enumerate(fields["vision_config"]["deepstack_visual_indexes"]):
        _rename(weights, f"v.deepstack.{layer}.", f"v.deep_merger.{number}.")


def _qwen_processor(name: str, videos: str, least_pixels: int, most_pixels: int) -> Callable[..., Any]:
    """The limits are those of Qwen's releases. A file rarely has its own."""

    def processor(fields: Fields, pictures: Fields, **text: Any) -> Any:
        vision, own = fields["vision_config"], dict(pictures)
        size = {
            "shortest_edge": own.pop("min_pixels", least_pixels),
            "longest_edge": own.pop("max_pixels", most_pixels),
        }
        own |= {"patch_size": vision["patch_size"], "merge_size": vision["spatial_merge_size"]}
        return getattr(transformers, name)(
            image_processor=transformers.Qwen2VLImageProcessor(size=size, **own),
            video_processor=getattr(transformers, videos)(**own),
            **text,
        )

    return processor


def gemma3(keys: Keys) -> Fields:
    keys.expect("use_gelu", True)
    vision = _sizes(keys) | keys.fields(
        image_size="vision.image_size", layer_norm_eps="vision.attention.layer_norm_epsilon"
    )
    side = vision["image_size"] // vision["patch_size"] // keys.take("vision.projector.scale_factor", 4)
    vision |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    return {"vision_config": vision, "mm_tokens_per_image": side**2}


def _undo_gemma3(weights: Weights, fields: Fields) -> None:
    """The norm scales by 1 + weight. The projection is a bare parameter, which has no packed form."""
    weights["mm.soft_emb_norm.weight"] = computed(lambda scale: scale - 1, weights["mm.soft_emb_norm.weight"])
    weights["mm.input_projection.weight"] = computed(torch.clone, weights["mm.input_projection.weight"])


def _gemma3_processor(fields: Fields, pictures: Fields, **text: Any) -> Any:
    size = dict.fromkeys(("height", "width"), fields["vision_config"]["image_size"])
    images = transformers.Gemma3ImageProcessor(size=size, **pictures)
    return transformers.Gemma3Processor(images, image_seq_length=fields["mm_tokens_per_image"], **text)


def _gemma4_patches(keys: Keys) -> Fields:
    keys.expect("use_gelu", True)
    fields = keys.fields(patch_size="vision.patch_size", rms_norm_eps="vision.attention.layer_norm_epsilon")
    return fields | {"pooling_kernel_size": keys.take("vision.projector.scale_factor", 3)}


def gemma4(keys: Keys) -> Fields:
    vision = _sizes(keys) | _gemma4_patches(keys)
    (head_dim,) = keys.shape("v.blk.0.attn_q_norm.weight")
    vision |= {
        "head_dim": head_dim,
        "num_key_value_heads": keys.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "position_embedding_size": keys.shape(_POSITIONS)[1],
        "use_clipped_linears": keys.has(r"v\..*\.input_max"),
        "standardize": keys.has(r"v\.std_bias"),
    }
    return {"vision_config": vision}


def gemma4_unified(keys: Keys) -> Fields:
    """It has no encoder: large patches go straight into the text model."""
    keys.take("vision.image_size", None)
    widths = keys.fields(mm_embed_dim="vision.embedding_length", output_proj_dims="vision.embedding_length")
    return {"vision_config": _gemma4_patches(keys) | widths | {"mm_posemb_size": keys.shape(_POSITIONS)[1]}}


def _gemma4_attention(keys: Keys, text: Fields) -> Fields:
    """No key says so, but a picture's tokens see each other in all sizes except those with inputs for each layer."""
    return {"use_bidirectional_attention": None if text["hidden_size_per_layer_input"] else "vision"}


def _undo_gemma4(weights: Weights, fields: Fields) -> None:
    """The converter makes a convolution of the patches' projection, and vectors of the bounds of clipped layers."""
    weights[_PATCHES] = computed(lambda kernels: kernels.permute(0, 2, 3, 1).flatten(1), weights[_PATCHES])
    bounds = [name for name in weights if name.endswith(("_min", "_max"))]
    weights.update({name: computed(torch.squeeze, weights[name]) for name in bounds})


def _undo_gemma4_unified(weights: Weights, fields: Fields) -> None:
    """The converter has a patch as three planes, and the original has each pixel's colours together."""
    for name in (_PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        weights[name] = weights[name].reorder_columns(lambda columns: columns.view(3, -1).T)
    weights[_POSITIONS] = computed(lambda table: table.transpose(0, 1), weights[_POSITIONS])
    _rename(weights, "v.patch_norm.3.", "v.pos_norm.")


def _gemma4_processor(prefix: str) -> Callable[..., Any]:
    def processor(fields: Fields, pictures: Fields, **text: Any) -> Any:
        settings = pictures | {name: fields["vision_config"][name] for name in ("patch_size", "pooling_kernel_size")}
        return getattr(transformers, f"{prefix}Processor")(
            feature_extractor=getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
            image_processor=getattr(transformers, f"{prefix}ImageProcessor")(**settings),
            video_processor=getattr(transformers, f"{prefix}VideoProcessor")(**settings),
            **text,
        )

    return processor


def _under(path: str, names: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{path}.{original}" for name, original in names.items()}


def _qwen_names(up: str, down: str, rest: Mapping[str, str]) -> dict[str, str]:
    mlp = {"ffn_gate": "mlp.gate_proj", "ffn_up": f"mlp.{up}", "ffn_down": f"mlp.{down}"}
    blocks = in_blocks("blocks", "v.blk", ln1="norm1", ln2="norm2", attn_qkv="attn.qkv", attn_out="attn.proj", **mlp)
    return _under("model.visual", {"v.patch_embd": "patch_embed.proj", **blocks, **rest})


_QWEN2_MERGER = {"v.post_ln": "merger.ln_q", "mm.{}": "merger.mlp.{}"}
_QWEN3_REST = {
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.fc1": "merger.linear_fc1",
    "mm.fc2": "merger.linear_fc2",
    **in_blocks("deepstack_merger_list", "v.deep_merger", norm="norm", fc1="linear_fc1", fc2="linear_fc2"),
}
_SIGLIP_NAMES = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    **in_blocks("encoder.layers", "v.blk", ln1="layer_norm1", ln2="layer_norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
    **in_blocks("encoder.layers", "v.blk", **{f"attn_{part}": f"self_attn.{part}_proj" for part in (*"qkv", "out")}),
}
_GEMMA3_NAMES = _under("vision_tower.vision_model", _SIGLIP_NAMES) | {
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
}
_CLIPPED_LAYERS = {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in (*"qkv", "out")}
_CLIPPED_LAYERS |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_CLIPPED_LEAVES = {"weight": "linear.weight"} | {
    name: name for name in ("input_min", "input_max", "output_min", "output_max")
}
_GEMMA4_NAMES = {
    "v.patch_embd": "patch_embedder.input_proj",
    _POSITIONS: "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    **in_blocks(
        "encoder.layers",
        "v.blk",
        ln1="input_layernorm",
        ln2="pre_feedforward_layernorm",
        attn_post_norm="post_attention_layernorm",
        ffn_post_norm="post_feedforward_layernorm",
        attn_q_norm="self_attn.q_norm",
        attn_k_norm="self_attn.k_norm",
        **{
            f"{layer}.{leaf}": f"{original}.{original_leaf}"
            for layer, original in _CLIPPED_LAYERS.items()
            for leaf, original_leaf in _CLIPPED_LEAVES.items()
        },
    ),
}
_GEMMA4_PROJECTION = {"mm.input_projection": "model.embed_vision.embedding_projection"}
_GEMMA4_UNIFIED_NAMES = {"v.patch_embd": "patch_dense", "v.patch_norm.{}": "patch_ln{}", _POSITIONS: "pos_embedding"}

_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}

TOWERS = {
    "qwen2vl_merger": Tower(
        Family(qwen2_vl, _qwen_names("fc1", "fc2", _QWEN2_MERGER), [_unswap_mlp, _join_qwen]),
        {"qwen2vl": "qwen2_vl"},
        _multimodal_rope,
        _QWEN_TOKENS,
        _qwen_processor("Qwen2VLProcessor", "Qwen2VLVideoProcessor", 56**2, 3584**2),
    ),
    "qwen2.5vl_merger": Tower(
        Family(qwen2_5_vl, _qwen_names("up_proj", "down_proj", _QWEN2_MERGER), [_unswap_mlp, _join_qwen]),
        {"qwen2vl": "qwen2_5_vl"},
        _multimodal_rope,
        _QWEN_TOKENS,
        _qwen_processor("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", 56**2, 3584**2),
    ),
    "qwen3vl_merger": Tower(
        Family(qwen3_vl, _qwen_names("linear_fc1", "linear_fc2", _QWEN3_REST), [_join_qwen, _number_mergers]),
        {
            "qwen3vl": "qwen3_vl",
            "qwen3vlmoe": "qwen3_vl_moe",
            "qwen35": "qwen3_5",
            "qwen35moe": "qwen3_5_moe",
            "qwen4exp": "qwen4_exp",
        },
        _multimodal_rope,
        _QWEN_TOKENS,
        _qwen_processor("Qwen3VLProcessor", "Qwen3VLVideoProcessor", 256**2, 4096**2),
    ),
    "gemma3": Tower(
        Family(gemma3, _GEMMA3_NAMES, [_unswap_mlp, _undo_gemma3]),
        {"gemma3": "gemma3"},
        lambda keys, text: {},
        _GEMMA3_TOKENS,
        _gemma3_processor,
    ),
    "gemma4v": Tower(
        Family(gemma4, _under("model.vision_tower", _GEMMA4_NAMES) | _GEMMA4_PROJECTION, [_undo_gemma4]),
        {"gemma4": "gemma4"},
        _gemma4_attention,
        _GEMMA4_TOKENS,
        _gemma4_processor("Gemma4"),
    ),
    "gemma4uv": Tower(
        Family(
            gemma4_unified,
            _under("model.vision_embedder", _GEMMA4_UNIFIED_NAMES | {"v.pos_norm": "pos_norm"}) | _GEMMA4_PROJECTION,
            [_undo_gemma4_unified],
        ),
        {"gemma4": "gemma4_unified"},
        _gemma4_attention,
        _GEMMA4_TOKENS,
        _gemma4_processor("Gemma4Unified"),
    ),
}
