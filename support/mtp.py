"""Tiny random checkpoints with an MTP head, stored as the models' makers store theirs."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from spanwise.checkpoint.mtp.head import MtpHead
from tests.tiny import byte_tokenizer

_SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_GROUPED_EXPERTS = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 64}
_M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _M_ROPE}
_QWEN4 = _QWEN3_5 | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
SETTINGS = {
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS,
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _QWEN_EXPERTS,
    "qwen4_exp_text": _QWEN4 | _QWEN_EXPERTS,
    "deepseek_v3": _LATENT | _GROUPED_EXPERTS,
    "deepseek_v32": _LATENT | _GROUPED_EXPERTS | _INDEXER,
    "glm_moe_dsa": _LATENT | _GROUPED_EXPERTS | _INDEXER,
    "glm4_moe": _GROUPED_EXPERTS,
    "glm4_moe_lite": _LATENT | _GROUPED_EXPERTS,
    "hy_v3": _EXPERTS | {"num_experts": 4},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32},
    "nemotron_h": {
        **_GROUPED_EXPERTS,
        "layers_block_type": ["linear_attention", "full_attention"],
        "moe_shared_expert_intermediate_size": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 1,
    },
}


def tiny_base(model_type="qwen3_5_text", **changes):
    """A random model of a family that has MTP heads."""
    settings = json.loads(json.dumps(_SIZES | SETTINGS[model_type])) | changes
    if "layer_types" in settings and "layer_types" not in changes:
        settings["layer_types"] = (settings["layer_types"] * 64)[: settings["num_hidden_layers"]]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()


def tiny_with_head(folder, model_type="qwen3_5_text", **changes):
    save_with_head(folder, tiny_base(model_type, **changes))
    byte_tokenizer().save_pretrained(folder)
    return folder


def stored_tensors(head):
    """Under the makers' names, with each expert's matrices on their own."""
    tensors = {}
    for name, tensor in head.state_dict().items():
        experts, _, leaf = name.rpartition(".")
        if experts.endswith(".experts"):
            parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for number, matrices in enumerate(tensor):
                pieces = zip(parts, matrices.chunk(len(parts)), strict=True)
                tensors |= {f"{experts}.{number}.{part}.weight": matrix for part, matrix in pieces}
        elif not (head.wiring.borrows_norm and name.startswith("norm.")):
            tensors[name] = tensor
    return {head.wiring.stored_name(name, head.layer_index): each.clone() for name, each in tensors.items()}


def save_with_head(folder, model, head=None, **options):
    """The head is random unless it is given. `options` are `save_pretrained`'s. It goes into the last shard."""
    tensors, path = stored_tensors(head or MtpHead.for_model(model)), Path(folder)
    model.save_pretrained(folder, **options)
    file = max(path.glob("model*.safetensors"))
    save_file(load_file(file) | tensors, scratch := path / "scratch", {"format": "pt"})
    scratch.replace(file)
    if (index := path / "model.safetensors.index.json").exists():
        listed = json.loads(index.read_text())
        listed["weight_map"] |= dict.fromkeys(tensors, file.name)
        index.write_text(json.dumps(listed))
    config = json.loads((path / "config.json").read_text())
    count = "mtp_num_hidden_layers" if config["model_type"].startswith("qwen") else "num_nextn_predict_layers"
    config.get("text_config", config)[count] = 1
    (path / "config.json").write_text(json.dumps(config, indent=2))
    return folder
