output_dir: run
seed: 0
precision: auto
tokenizer: bytes
model:
  language:
    num_layers: 1
    hidden_size: 4
    num_attention_heads: 2
    ffn_hidden_size: 4
    layernorm_epsilon: 1.0e-05
    hidden_dropout: 0.0
    attention_dropout: 0.0
    init_method_std: 0.02
    frozen: false
    num_query_groups: 1
    kv_channels: null
    rotary_base: 10000.0
    vocab_size: null
    make_vocab_size_divisible_by: 128
    share_embeddings_and_output_weights: true
    num_experts: 2
    moe_router_topk: 2
    moe_aux_loss_coeff: 0.0
  encoders:
    image:
      num_layers: 1
      hidden_size: 2
      num_attention_heads: 1
      ffn_hidden_size: null
      layernorm_epsilon: 1.0e-05
      hidden_dropout: 0.0
      attention_dropout: 0.0
      init_method_std: 0.02
      frozen: true
      type: clip
      image_size: 2
      patch_size: 1
      num_mel_bins: 80
      max_source_positions: 1500
      feature_layer: -1
      projector:
        type: mlp
        frozen: false
data:
  train: train.json
  valid: null
  media_root: null
  seq_length: 32
  truncate: false
  on_bad_record: error
  max_bad_records: 100
  num_workers: 0
batch:
  micro_batch_size: 1
  global_batch_size: null
  rampup_batch_size: null
  step_batch_size_schedule: 0:1 64:2
  schedule_unit: tokens
  decrease_batch_size_if_needed: false
train:
  train_iters: 8
  train_samples: null
  train_tokens: null
  eval_interval: null
  log_interval: 1
  exit_interval: 3
  exit_duration_in_mins: null
  loss_spike_factor: null
  rerun_bad_steps: false
  skip_bad_steps: 0
optimizer:
  lr: 0.03
  min_lr: 0.0
  lr_warmup_iters: null
  lr_warmup_samples: null
  lr_warmup_tokens: null
  lr_decay_iters: null
  lr_decay_samples: null
  lr_decay_tokens: null
  lr_decay_style: linear
  lr_wsd_decay_iters: null
  lr_wsd_decay_samples: null
  lr_wsd_decay_tokens: null
  lr_wsd_decay_style: exponential
  weight_decay: 0.01
  clip_grad: 1.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-08
  modules: {}
parallel:
  order: tp-cp-ep-dp-pp
  use_tp_pp_dp_mapping: false
  data_parallel: ddp
  num_distributed_optimizer_instances: 1
  overlap_grad_reduce: true
  create_all_gather_group: false
  recompute_granularity: null
  distributed_timeout_minutes: 30.0
  language:
    tp: 1
    pp: 1
    vpp: 1
    cp: 1
    ep: 1
    dp: null
    sequence_parallel: false
  encoders: {}
checkpoint:
  save: true
  save_interval: null
  keep_last: null
  pretrained_checkpoint: null
  pretrained_modules: null
