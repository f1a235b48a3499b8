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
    **_all(2, "num_experts_per_tok moe_topk moe_k top_k_experts moe_top_k num_kv_shared_layers hc_sinkhorn_iters"),
    **_all(1, "n_group topk_group first_k_dense_replace"),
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

# A plain name is set in every config that has it, and a dotted one in that part. `...` leaves a value for the config
# to work out. "rope" goes into the rotary parameters, and "new" to the constructor, before the shrinking.
FAMILIES = {}
