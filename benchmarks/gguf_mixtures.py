"""The tiny mixtures and hybrids of `gguf_families`. Their heads differ in number and size, so a wrong order shows."""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
MIXER = "hyper_connection_mixer"
V4_LAYERS = {"compress_ratios": [0, 4, 128], "num_hash_layers": 1}


def settings(width):
    """Each case's model type and config. K-quants need a width of 256."""
    head = width // 4
    sizes = {"vocab_size": 512, "hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    local = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": width}
    routed = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    shared = routed | {"shared_expert_intermediate_size": width}
    hybrid = {"layer_types": [LINEAR, FULL], "head_dim": 2 * head, "mtp_num_hidden_layers": 1}
    hybrid |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    hybrid |= {"linear_key_head_dim": head, "linear_value_head_dim": 2 * head}
    sections = {"mrope_section": [head // 8, head // 16, head // 16], "mrope_interleaved": True}
    qwen3_5 = hybrid | {"rope_parameters": YARN | sections | {"partial_rotary_factor": 0.25}}
    grouped = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": width, "n_shared_experts": 1}
    grouped |= {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    latent = grouped | {"num_key_value_heads": 4, "kv_lora_rank": width, "q_lora_rank": width, "v_head_dim": head}
    latent |= {"qk_nope_head_dim": 2 * head, "qk_rope_head_dim": head // 2}
    latent |= {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
    indexed = latent | {"index_n_heads": 8, "index_head_dim": head, "index_topk": 24, "scoring_func": "sigmoid"}
    lite = {"q_lora_rank": None} if width < 256 else {}  # llama-quantize allows that only with V2-Lite's 27 layers
    gemma = {"head_dim": head, "global_head_dim": 2 * head, "sliding_window": 16, "layer_types": [SLIDING, FULL]}
    gemma |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "enable_moe_block": True}
    gemma |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": width}
    # The converter doesn't keep the scales, but writes this value for them.
    longrope = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 32}
    longrope |= dict.fromkeys(("short_mscale", "long_mscale"), 1.4**0.5)
    longrope |= {
        f"{name}_factor": [1 + n / step for n in range(head // 2)] for name, step in (("short", 48), ("long", 4))
    }
    qwen4 = {"hc_count": 2, "hc_lowrank": width, "output_gate_type": "sigmoid", "indexer_head_dim": head}
    qwen4 |= {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_budget": 24, "indexer_compress_ratio": 4}
    qwen4 |= {"ple_layer_ids": [1], "heads_per_ngram": 2, "ple_embed_dim": 4 * width, "ngram_vocab_size_base": 24}
    qwen4 |= {"split_ngram_parts": 2, "seed": 7, "eos_token_id": 28, "mtp_num_hidden_layers": 1}
    v4 = {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 2 * head, "qk_rope_head_dim": head // 2}
    v4 |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 2 * width, "swiglu_limit": 0.5}
    v4 |= {"q_lora_rank": width, "o_groups": 2, "o_lora_rank": width, "hc_mult": 2, "hc_sinkhorn_iters": 3}
    v4 |= {"index_n_heads": 8, "index_head_dim": head, "index_topk": 6, "sliding_window": 16}
    v4 |= {"rope_theta": 200.0, "compress_rope_theta": 500.0, "rope_parameters": YARN, "num_nextn_predict_layers": 0}
    cases = {
        "qwen4-exp": ("qwen4_exp_text", qwen3_5 | shared | qwen4),
        "deepseek-v4": ("deepseek_v4", v4 | V4_LAYERS),
        "qwen3.5": ("qwen3_5_text", qwen3_5),
        "qwen3.5-moe": ("qwen3_5_moe_text", qwen3_5 | shared),
        "qwen3.5-moe-fused": ("qwen3_5_moe_text", qwen3_5 | shared),
        "qwen3-next": ("qwen3_next", hybrid | shared),
        "qwen2-moe": ("qwen2_moe", shared),
        "qwen3-moe": ("qwen3_moe", routed | {"head_dim": 2 * head, "norm_topk_prob": True}),
        "mixtral": ("mixtral", local),
        "phimoe": ("phimoe", local | {"attention_bias": True, "lm_head_bias": True, "rope_parameters": longrope}),
        "minimax-m2": ("minimax_m2", local | {"head_dim": 2 * head, "rotary_dim": head}),
        "gpt-oss": (
            "gpt_oss",
            local | {"head_dim": head, "sliding_window": 16, "rope_parameters": YARN | {"truncate": False}},
        ),
        "glm4-moe": ("glm4_moe", grouped | {"head_dim": 2 * head, "attention_bias": True, "use_qk_norm": True}),
        "glm4-moe-lite": ("glm4_moe_lite", latent | {"n_group": 1, "topk_group": 1, "rope_parameters": None}),
        "deepseek-v2": ("deepseek_v2", latent | lite | {"topk_method": "group_limited_greedy"}),
        "deepseek-v3": ("deepseek_v3", latent),
        "deepseek-v3.2": ("deepseek_v32", indexed),
        "glm-dsa": ("glm_moe_dsa", indexed | {"indexer_types": ["full", "shared"], "rope_parameters": None}),
        "gemma4-moe": ("gemma4_text", gemma),
    }
    return {name: (kind, sizes | own) for name, (kind, own) in cases.items()}


@torch.no_grad()
def make_releasable(model):
    """DeepSeek V4 is released with its experts in MXFP4, and with a table of each token's experts."""
    for name, weight in model.state_dict().items() if model.config.model_type == "deepseek_v4" else ():
        if ".experts." in name:
            weight.copy_(torch.randint(-1, 2, weight.shape) / 8)
        elif name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), model.config.n_routed_experts).topk(weight.shape[1]).indices)
    return model


def make_as_released(config, folder):
    """The converter knows a model by what its makers saved, which isn't quite what transformers saves."""
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("PhimoeFor", "PhiMoEFor"))
    tensors = load_file(folder / "model.safetensors")
    tensors = {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", name): each for name, each in tensors.items()}
    if config.model_type.startswith("qwen4_exp"):
        (folder / "config.json").write_text((folder / "config.json").read_text().replace("indexed_attention", FULL))
    if config.model_type == "deepseek_v4":
        tensors = _deepseek_v4_as_released(folder / "config.json", tensors)
    if config.model_type == "qwen3_vl_moe":
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    save_file(tensors | _predictor(config.get_text_config(), tensors), folder / "model.safetensors", {"format": "pt"})


def _deepseek_v4_as_released(file, tensors):
    fields = json.loads(file.read_text()) | V4_LAYERS | {"rope_scaling": YARN | {"rope_theta": 200.0}}
    file.write_text(json.dumps({name: each for name, each in fields.items() if name != "rope_parameters"}))
    released = {}
    for name, weight in tensors.items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        name = name.replace(".attn.norm.", ".attn.kv_norm.")
        if ".experts." in name:  # of -1/8, 0 and 1/8
            codes = (2 * weight.ne(0) + 8 * weight.lt(0)).byte()
            released[name.replace(".weight", ".scale")] = torch.full_like(codes[:, ::32], 127 - 3).contiguous()
            weight = codes[:, ::2] | codes[:, 1::2] << 4
        released[name] = weight
    return released


def _predictor(text, tensors):
    """transformers saves no head for multi-token prediction. This one is the last layer, and random tensors."""
    width, layers = text.hidden_size, text.num_hidden_layers
    if getattr(text, "mtp_num_hidden_layers", 0):
        layer, own = "mtp.layers.0.", "mtp."
        projection, *norms = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    elif getattr(text, "num_nextn_predict_layers", 0):
        layer = own = f"model.layers.{layers}."
        projection, *norms = "eh_proj", "enorm", "hnorm", "shared_head.norm"
    else:
        return {}
    last = f".layers.{layers - 1}."
    head = {layer + name.partition(last)[2]: each.clone() for name, each in tensors.items() if last in name}
    if text.model_type == "qwen4_exp_text":
        mixer = {own + name[name.index(MIXER) :]: each.clone() for name, each in tensors.items() if MIXER in name}
        shapes = {"fc_embedding": (width, width), "fc_hidden": (width, width), norms[0]: (width,)}
        shapes[norms[1]] = (text.hc_count * width,)
        return head | mixer | {f"{own}{name}.weight": torch.randint(-1, 2, size) / 8 for name, size in shapes.items()}
    head |= {f"{own}{name}.weight": torch.randint(-8, 8, (width,)) / 8 for name in norms}
    return head | {f"{own}{projection}.weight": torch.randint(-1, 2, (width, 2 * width)) / 8}


CASES = {name: partial(AutoConfig.for_model, kind, **own) for name, (kind, own) in settings(256).items()}
