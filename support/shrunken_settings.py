"""The sizes of a tiny model, and what some families need beside them."""

LAYERS, WIDTH, HEADS, HEAD, VOCABULARY, IMAGE, PATCH = 6, 64, 4, 16, 256, 16, 4


def _all(value, names):
    return dict.fromkeys(names.split(), value)


LAYER_COUNTS = _all(
    LAYERS,
    """num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers num_encoder_layers
    num_decoder_layers layers num_blocks conf_num_hidden_layers speech_encoder_layers""",
)

# Each replaces the value of that name in any config that has one, unless the feature is off (0 or None).
SIZES = {
    **_all(
        WIDTH,
        """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim out_hidden_size projection_dim
        output_dim word_embed_proj_dim encoder_hidden_size decoder_hidden_size text_hidden_size vision_hidden_size
        projector_hidden_size lru_width attention_hidden_size input_embedding_size output_embedding_size
        image_text_hidden_size patch_embed_hidden_size hidden_dim output_channels vision_output_dim
        projector_input_dim projector_output_dim adapter_out_dim ple_embed_dim mm_embed_dim output_proj_dims""",
    ),
    **_all(
        96,
        """intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim d_ff dff dim_ff d_inner ffn_hidden_size mlp_dim
        intermediate_size_mlp dense_intermediate_size feed_forward_size first_dense_intermediate_size
        mlp_only_intermediate_size projection_intermediate_size projection_hidden_size projection_hidden_dim
        decoder_intermediate_size alignment_intermediate_size speech_encoder_intermediate_size""",
    ),
    **_all(
        32,
        """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size
        kv_lora_rank q_lora_rank o_lora_rank qk_head_dim index_head_dim indexer_head_dim""",
    ),
    **_all(
        HEADS,
        """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_kv_heads
        swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        index_n_heads indexer_n_heads num_attention_heads_per_layer num_sliding_attention_heads
        speech_encoder_attention_heads""",
    ),
    **_all(
        HEAD,
        """head_dim d_kv d_head dim_head v_head_dim qk_rope_head_dim qk_nope_head_dim swa_head_dim kv_channels
        linear_key_head_dim linear_value_head_dim linear_head_dim attention_head_size global_head_dim
        hidden_size_per_layer_input hc_lowrank mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size""",
    ),
    **_all(
        VOCABULARY,
        """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size
        ngram_vocab_size_base encoder_hash_byte_group_vocab pronunciation_vocab_size shape_vocab_size""",
    ),
    **_all(4, "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num num_query_tokens"),
    **_all(
        2,
        """num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts moe_top_k num_kv_shared_layers
        hc_sinkhorn_iters""",
    ),
    **_all(1, "n_group num_expert_group topk_group first_k_dense_replace"),
    **_all(8, "rotary_dim sliding_window sliding_window_size"),
    "image_size": IMAGE,
    "patch_size": PATCH,
    "num_position_embeddings": 16,
    "mm_tokens_per_image": 4,
    "deepstack_visual_indexes": [1, 3, 4],
    "fullatt_block_indexes": [1, 3],
    "global_attn_indexes": [1, 3],
    "cross_attention_layers": [1, 4],
    "intermediate_layers_indices": [1, 4],
    "image_grid_pinpoints": [[IMAGE, IMAGE]],
}

_MOE = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1, 2], "latent_channels": 32, "num_res_blocks": 1}
_CHAMELEON_CODES = [*"ABCDEFGHIJ", *(f"B{digit}" for digit in "ABCDEF")]  # 0 to 15, in its lettering
_SAM = {"downsample_channels": [WIDTH, WIDTH], "window_size": 2}
_GEMMA4 = {"num_kv_shared_layers": 2, "global_head_dim": 32, "pooling_kernel_size": 2, "position_embedding_size": 16}

# A plain name is set in every config that has it, and a dotted one in that part. `...` leaves a value for the config
# to work out. "rope" goes into the rotary parameters, and "new" to the constructor, before the shrinking.
FAMILIES = {
    "bamba granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16},
    "bamba": {"attn_layer_indices": [1, 4]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 3},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron_h nemotron_h_omni": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "zamba zamba2": _all(..., "attention_hidden_size attention_head_dim mamba_headdim hybrid_layer_ids kv_channels"),
    "lfm2 lfm2_moe lfm2_vl": {"layer_types": ["conv", "full_attention"] * 3},
    "blt": {"hidden_size_global": WIDTH, "use_cache": False},
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_v2 dots1 deepseek_ocr2": _MOE,
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "layer_types": ...},
    "hrm_text": {"num_layers_per_stack": ..., "L_cycles": 1},
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl ministral": {"head_dim": HEAD},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1, 2, 1, 4, 1]},
    "mimo_v2_flash nemotron": {"num_key_value_heads": 2},
    "qwen4_exp qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "qwen4 qwen4_text qwen4_moe qwen4_moe_text qwen4_exp qwen4_exp_text": {
        "ple_layer_ids": [3],
        "split_ngram_parts": 2,
        "number_of_conv_states": ...,
        "eos_token_id": 2,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xlstm": {"qk_dim_factor": 1.0},
    "musicgen musicgen_melody": {"num_codebooks": 1},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "gemma4 gemma4_text gemma4_unified gemma4_unified_text diffusion_gemma": _GEMMA4,
    "gemma4 gemma4_unified": {"new": {"vision_config": {}}},
    "gemma4_unified": {"patch_size": 2, "model_patch_size": ...},
    "gemma4 gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "diffusion_gemma": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "cohere_compass cohere_compass_text": {
        "rope": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "apertus1p5": _VQ
    | {"codebook_dim": WIDTH, "codebook_size": 16, "image_token_offset": 210, "audio_token_offset": 226},
    "nemotron_h_omni": {"image_token_id": 200},
    "gemma3n": {
        "vision_config.model_args": {"channel_multiplier": 0.125},
        "vision_config.hidden_size": 2048,
        "vision_soft_tokens_per_image": 256,
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "blip-2 instructblip instructblipvideo": {"image_token_index": 200, "video_token_index": 200},
    "minicpm_ocr minicpmv4_6 minicpmv4_7": {"image_token_id": 200, "insert_layer_id": 2},
    "chameleon emu3 janus": _VQ | {"num_embeddings": 16, "codebook_size": 16, "image_token_id": 200},
    "chameleon": {
        "vocabulary_map": {"<image>": 200} | {f"IMGIMG{name}Z": 210 + n for n, name in enumerate(_CHAMELEON_CODES)}
    },
    "emu3": {
        "vocabulary_map": {"<image>": 200, "<|extra_200|>": 201}
        | {f"<|visual token {n:06}|>": 210 + n for n in range(16)}
    },
    "cosmos3_edge glm46v glm4v glm_ocr glmga hy_v4_vl paddleocr_vl": {"rope": {"mrope_section": [4, 2, 2]}},
    "qwen2_vl qwen2_5_vl qwen2_5_omni_thinker": {"rope": {"mrope_section": [4, 2, 2]}},
    "ernie4_5_vl_moe": {"rope": {"mrope_section": [3, 3, 2]}},
    "glm4v_moe": {"rope": {"mrope_section": [2, 1, 1]}},
    "hunyuan_vl": {"rope": {"mrope_section": [3, 3, 2]}},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"new": {"vision_start_token_id": 1000}},
    "deepseek_ocr2 unlimited_ocr": _SAM | {"mlp_layer_types": ["dense", "sparse"] * 3},
    "florence2": {"patch_size": [7, 3, 3, 3], "vision_config.depths": [1, 1, 2, 1]},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0], [-2, 3]],
        "spatial_target_layers": [1, 2, 4, 5],
    },
    "kosmos-2.5 pix2struct": {"patch_embed_hidden_size": 3 * PATCH * PATCH, "latent_query_num": 4},
    "kimi_k25": {"projection_hidden_size": WIDTH},
    "llama4": {"vision_config.intermediate_size": 4 * WIDTH},
    "mllama": {"vision_output_dim": 3 * WIDTH, "num_global_layers": 2},
    "molmo2 molmo3": {"adapter_config.vision_feature_layer": [4, 2]},
    "muse_glimmer muse_spark": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {
        "audio_config.out_hidden_size": WIDTH,
        "audio_config.num_hidden_layers": 4,
        "hidden_sizes": [WIDTH] * 4,
    },
    "pp_formulanet": _all(WIDTH, "post_conv_in_channels post_conv_mid_channels post_conv_out_channels"),
    "vipllava": {"vision_feature_layer": [-2, -5, 3]},
    "nemo_speechlm": {"audio_hidden_size": WIDTH},
    "vibevoice_asr": {"num_filters": 2},
}
