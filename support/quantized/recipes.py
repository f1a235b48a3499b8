"""For each checkpoint, named format-variant-kind, the module that writes it and that module's settings."""

_GROUPS = {"group_size": 32}
_AWQ = {"quant_method": "awq", "format": "gemm", "sym": False}
_LAYERS = {"k_proj": {"bits": 8}, "o_proj": {"group_size": 64}, "layers.1.self_attn.q_proj": {"bits": 16}}
_MIXED = {
    "": "FP8_DEFAULT_CFG",
    "*0.mlp.experts": "NVFP4_DEFAULT_CFG",
    "*1.mlp.experts": "MXFP8_DEFAULT_CFG",
    "*0.self_attn.o_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "*1.self_attn.o_proj": "INT8_WEIGHT_ONLY_CFG",
    "*1.self_attn.[qkv]_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
}

RECIPES = {
    "gptq-4sym-dense": ("gptq", {}),
    "gptq-4sym-moe": ("gptq", {}),
    "gptq-4asymact-dense": ("gptq", {"sym": False, "desc_act": True}),
    "gptq-v2-dense": ("gptq", {"sym": False, "format": "gptq_v2"}),
    "gptq-8sym-dense": ("gptq", {"bits": 8}),
    "awq-gemm-dense": ("gptq", _AWQ),
    "awq-gemm-moe": ("gptq", _AWQ),
    "ct-w4a16-dense": ("compressed", {"preset": "W4A16"} | _GROUPS),
    "ct-w4a16-moe": ("compressed", {"preset": "W4A16"} | _GROUPS),
    "ct-w4a16-vision": ("compressed", {"preset": "W4A16"} | _GROUPS),
    "ct-w4a16asym-dense": ("compressed", {"preset": "W4A16_ASYM"} | _GROUPS),
    "ct-w8a8-dense": ("compressed", {"preset": "W8A8"}),
    "ct-w8a16-moe": ("compressed", {"preset": "W8A16", "strategy": "channel", "group_size": None}),
    "ct-fp8dynamic-dense": ("compressed", {"preset": "FP8_DYNAMIC"}),
    "ct-fp8block-moe": ("compressed", {"preset": "FP8_BLOCK", "block_structure": [32, 32]}),
    "ct-actorder-dense": ("actorder", {}),
    "fp8-block-dense": ("fp8", {}),
    "fp8-block-moe": ("fp8", {}),
    "mxfp4-random-gptoss": ("mxfp4", {}),
    "ct-w4a16-gptoss": ("compressed", {"preset": "W4A16"} | _GROUPS),
    "ct-nvfp4repacked-gptoss": ("compressed", {"preset": "NVFP4A16", "repack": True}),
    "ct-mxfp4-llama4": ("compressed", {"preset": "MXFP4A16"}),
    "modelopt-mixed-moe": ("modelopt", {"presets": _MIXED}),
    "modelopt-fp8nvfp4-llama4": ("modelopt", {"presets": {"": "FP8_DEFAULT_CFG", "*layers.1": "NVFP4_DEFAULT_CFG"}}),
    "autoround-gptq-moe": ("autoround", {"layout": "auto_round:auto_gptq", "layer_config": _LAYERS}),
    "autoround-asym-dense": ("autoround", {"layout": "auto_round", "sym": False, "layer_config": _LAYERS}),
    "autoround-awq-dense": ("autoround", {"layout": "auto_round:auto_awq", "sym": False}),
}
