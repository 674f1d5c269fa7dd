"""Values that make the config of any decoder in transformers tiny."""

_BY_SIZE = {
    263: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings max_seq_len n_positions max_target_positions context_length",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    32: "hidden_size d_model n_embd embedding_size word_embed_proj_dim lru_width attention_hidden_size emb_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size chunk_size mamba_chunk_size index_head_dim",
    8: "head_dim kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "state_size ssm_state_size mamba_d_state sliding_window attention_chunk_size global_head_dim "
    "hidden_size_per_layer_input",
    4: "num_hidden_layers num_layers decoder_layers encoder_layers num_attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "rotary_dim index_n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
}
SIZES = {key: size for size, keys in _BY_SIZE.items() for key in keys.split()}
SIZES |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 257, "is_decoder": True}
"""Each goes to the classes that have the key."""

BY_TYPE = {}
