"""Flags and keys of Megatron-LM and other trainers, and what stands for them here, if anything does."""

_SAME_NAME = {
    "": "seed",
    "model.language.": """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
        rotary_base max_position_embeddings vocab_size make_vocab_size_divisible_by hidden_dropout attention_dropout
        init_method_std num_experts moe_router_topk moe_aux_loss_coeff moe_ffn_hidden_size moe_layer_freq
        moe_shared_expert_intermediate_size moe_router_pre_softmax rotary_percent mrope_section linear_attention_freq
        linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
        linear_conv_kernel_dim q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
        moe_router_num_groups moe_router_group_topk moe_router_topk_scaling_factor moe_router_bias_update_rate
        moe_router_load_balancing_type moe_z_loss_coeff""",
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
    "split": "data.valid_fraction, or data.valid for data that is already held out",
    "eval_iters": "data.max_valid_samples, which counts samples",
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
_NOT_IMPLEMENTED = {
    "has AdamW and Muon alone, which optimizer.type chooses": """optimizer.name optimizer.optimizer optimizer.class
        optimizer.kind optim optim_type optimizer_type momentum sgd_momentum nesterov amsgrad muon""",
    "has no fp16 or fp8, and so no loss scaling: precision is fp32 or bf16": """fp8 fp8_format fp8_recipe loss_scale
        initial_loss_scale fp8_margin fp8_param_gather fp8_amax_history_len fp8_amax_compute_algo""",
    "has no quantised training": "quantization quantization_config quantization_bit load_in_4bit load_in_8bit qlora",
    "has no offloading. parallel.data_parallel splits the optimizer's state and the weights": """offload cpu_offload
        cpu_offloading optimizer_cpu_offload deepspeed zero_stage""",
    "has no moving average of the weights": "ema ema_decay use_ema",
    "has no early stopping. A hook can raise to end a run, which saves first": "early_stopping patience",
    "has no reinforcement learning. objective.type=dpo learns from pairs": "reward_model",
    "takes the starting model as DPO's reference": "ref_model",
    "has no such loss. A forward step of your own can compute it": "label_smoothing label_smoothing_factor z_loss",
    "has plain LoRA alone": "use_dora use_rslora lora.bias modules_to_save",
    "has no augmentation, and always shuffles": "augment augmentation shuffle",
}
_OUR_KEYS = {
    "model.language.from_pretrained, or model.from_pretrained for a whole multimodal model": """model_name_or_path
        pretrained_model_name_or_path model_name model_path base_model""",
    "objective.type": "dpo rlhf_type",
    "objective.beta": "dpo_beta pref_beta",
    "objective.loss": "loss_type pref_loss",
    "objective.sft_weight": "rpo_alpha pref_ftx",
    "objective.teacher": "teacher_model teacher_model_name_or_path",
    "train.log_interval": "logging_steps",
    "train.eval_interval": "eval_steps",
    "data.valid_fraction": "val_size val_set_size test_size split_dataset_ratio validation_split_percentage",
    "data.max_valid_samples": "max_eval_samples",
    "data.num_workers": "dataloader_num_workers",
    "data.index_workers": "preprocessing_num_workers dataset_num_proc",
    "train.train_epochs": "epochs num_epochs num_train_epochs max_epochs",
    "train.train_iters": "steps max_steps num_steps",
    "optimizer.lr": "learning_rate",
    "optimizer.lr_warmup_fraction": "warmup_ratio",
    "optimizer.lr_warmup_iters": "warmup_steps",
    "optimizer.lr_decay_style": "lr_scheduler_type lr_scheduler scheduler",
    "optimizer.clip_grad": "max_grad_norm",
    "optimizer.adam_beta1 and adam_beta2": "betas",
    "batch.micro_batch_size": "per_device_train_batch_size",
    "batch.micro_batch_tokens": "max_tokens_per_gpu max_tokens_per_batch packing sample_packing",
    "batch.global_batch_size, from which the accumulation follows": "gradient_accumulation_steps",
    "parallel.recompute_granularity=full": "gradient_checkpointing activation_checkpointing",
    "checkpoint.save_interval": "save_steps",
    "checkpoint.save_optimizer=false": "save_only_model no_save_optim",
    "checkpoint.keep_last": "save_total_limit",
    "data.seq_length": "max_length max_seq_length cutoff_len",
    "model.language.lora.rank": "lora.r lora_r lora_rank",
    "model.language.lora.alpha": "lora_alpha",
    "model.language.lora.dropout": "lora_dropout",
    "model.encoders.NAME.lora, a section like model.language.lora": "vision_lora finetune_vision_layers",
    "model.language.lora.targets": "target_modules lora_target lora_targets lora_target_modules",
}
_HINTS = {name: f" mimotrain {what}." for what, names in _NOT_IMPLEMENTED.items() for name in names.split()}
_HINTS |= {name: f" Here it is {ours}." for ours, names in _OUR_KEYS.items() for name in names.split()}


def megatron_hint(name: str) -> str:
    """Returns a sentence that names our key for a flag of Megatron-LM's, or an empty string for any other name."""
    flag = name.lstrip("-").replace("-", "_").lower()
    ours = (KEPT | RENAMED).get(flag)
    if ours == flag:
        ours = f"{flag}=VALUE"
    return f" Megatron-LM's --{flag.replace('_', '-')} is {ours}." if ours else ""


def other_trainers_hint(key: tuple[str, ...]) -> str:
    """Returns a sentence on a key that other trainers have, or an empty string for any other."""
    names = [name.lstrip("-").replace("-", "_") for name in key[-2:]]
    return _HINTS.get(".".join(names)) or _HINTS.get(names[-1], "")
