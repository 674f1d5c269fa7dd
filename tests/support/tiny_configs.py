"""Values that make the config of any decoder in transformers tiny."""

_BY_SIZE = {
    263: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    # A row of several samples is longer than these.
    64: "max_position_embeddings max_seq_len n_positions max_target_positions context_length",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    32: "hidden_size d_model n_embd embedding_size word_embed_proj_dim lru_width attention_hidden_size emb_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size chunk_size mamba_chunk_size index_head_dim",
    8: "head_dim kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "state_size ssm_state_size mamba_d_state sliding_window attention_chunk_size "
    "hidden_size_per_layer_input",
    4: "num_hidden_layers num_layers decoder_layers encoder_layers num_attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "rotary_dim index_n_heads mamba_n_heads mamba_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups n_shared_experts",
}
SIZES = {key: size for size, keys in _BY_SIZE.items() for key in keys.split()}
SIZES |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 1, "is_decoder": True}
"""Each goes to the classes that have the key."""

_MIXED = ["conv", "full_attention"] * 2
_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
BY_TYPE = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dory": {"initializer_range": 0.2},  # It divides its scales by this. At 0.02, moving them makes it chaotic.
    "falcon": {"alibi": True},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0},
    "gemma3n_text": _SHARED_KEYS | {"laurel_rank": 4},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "granitemoehybrid": _LINEAR,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _LINEAR,
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": _MIXED},
    "lfm2_moe": {"layer_types": _MIXED},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_head_dim": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": None},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type needs to be built, or to have the parts that set it apart."""
_AFTER_PADDING = "camembert data2vec-text prophetnet roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
"""These count their positions on from the padding's."""
BY_TYPE |= {kind: BY_TYPE.get(kind, {}) | {"max_position_embeddings": 66} for kind in _AFTER_PADDING.split()}
