"""Megatron-LM's flags, and the keys that stand for them here."""

_SAME_NAME = {
    "": "seed",
    "model.language.": """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
        rotary_base max_position_embeddings vocab_size make_vocab_size_divisible_by hidden_dropout attention_dropout
        init_method_std num_experts moe_router_topk moe_aux_loss_coeff moe_ffn_hidden_size moe_layer_freq
        moe_shared_expert_intermediate_size moe_router_pre_softmax rotary_percent mrope_section linear_attention_freq
        linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
        linear_conv_kernel_dim""",
    "data.": "seq_length num_workers",
    "batch.": """micro_batch_size global_batch_size rampup_batch_size step_batch_size_schedule
        decrease_batch_size_if_needed""",
    "train.": "train_iters train_samples eval_interval log_interval exit_interval exit_duration_in_mins",
    "optimizer.": """lr min_lr lr_decay_style lr_decay_iters lr_decay_samples lr_warmup_iters lr_warmup_samples
        lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples weight_decay clip_grad adam_beta1 adam_beta2
        adam_eps lr_warmup_fraction""",
    "parallel.": """use_tp_pp_dp_mapping overlap_grad_reduce num_distributed_optimizer_instances create_all_gather_group
        overlap_param_gather recompute_granularity recompute_num_layers distributed_timeout_minutes""",
    "parallel.language.": "sequence_parallel",
    "checkpoint.": "save_interval pretrained_checkpoint async_save",
}

RENAMED = {
    "tensor_model_parallel_size": "parallel.language.tp",
    "pipeline_model_parallel_size": "parallel.language.pp",
    "context_parallel_size": "parallel.language.cp",
    "expert_model_parallel_size": "parallel.language.ep",
    "virtual_pipeline_model_parallel_size": "parallel.language.vpp",
    "num_virtual_stages_per_pipeline_rank": "parallel.language.vpp",
    "num_layers_per_virtual_pipeline_stage": "parallel.language.vpp, which counts chunks and not layers",
    "encoder_tensor_model_parallel_size": "parallel.encoders.NAME.tp",
    "encoder_pipeline_model_parallel_size": "parallel.encoders.NAME.pp",
    "use_distributed_optimizer": "parallel.data_parallel=distributed_optimizer",
    "use_torch_fsdp2": "parallel.data_parallel=torch_fsdp2",
    "use_megatron_fsdp": "parallel.data_parallel=megatron_fsdp",
    "recompute_activations": "parallel.recompute_granularity=selective",
    "recompute_method": "parallel.recompute_num_layers, for block. For uniform, leave that key out",
    "deterministic_mode": "numerics=bitwise",
    "bf16": "precision=bf16",
    "fp16": "precision=bf16, as there is no fp16",
    "swiglu": "model.language.architecture, all of which use SwiGLU",
    "normalization": "model.language.architecture, all of which use RMSNorm",
    "position_embedding_type": "model.language.architecture, all of which use RoPE",
    "norm_epsilon": "model.language.layernorm_epsilon",
    "group_query_attention": "model.language.num_query_groups",
    "untie_embeddings_and_output_weights": "model.language.share_embeddings_and_output_weights=false",
    "add_qkv_bias": "model.language.architecture=qwen2",
    "qk_layernorm": "model.language.architecture=qwen3",
    "num_moe_experts": "model.language.num_experts",
    "freeze_lm": "model.language.frozen=true",
    "freeze_vit": "model.encoders.NAME.frozen=true",
    "tokenizer_type": "tokenizer",
    "tokenizer_model": "tokenizer",
    "data_path": "data.train",
    "train_data_path": "data.train",
    "valid_data_path": "data.valid",
    "split": "data.valid, which names the held-out data itself",
    "eval_iters": "data.valid, all of which is evaluated",
    "data_cache_path": "data.cache_dir",
    "mock_data": "data.train={synthetic: {}}",
    "save": "output_dir",
    "load": "output_dir, from which a run resumes by itself",
    "tensorboard_dir": "output_dir",
    "finetune": "checkpoint.pretrained_checkpoint",
    "rerun_mode": "train.rerun_bad_steps",
    "transformer_impl": "performance.transformer_engine",
    "wandb_project": "wandb.project",
    "wandb_entity": "wandb.entity",
    "wandb_exp_name": "wandb.name",
}
KEPT = {name: f"{section}{name}" for section, names in _SAME_NAME.items() for name in names.split()}


def megatron_hint(name: str) -> str:
    """Returns a sentence that names our key for a flag of Megatron-LM's, or an empty string for any other name."""
    flag = name.lstrip("-").replace("-", "_").lower()
    ours = (KEPT | RENAMED).get(flag)
    if ours == flag:
        ours = f"{flag}=VALUE"
    return f" Megatron-LM's --{flag.replace('_', '-')} is {ours}." if ours else ""
