# Every key that the latest release accepts, as that release stores them.
output_dir: /runs/released
seed: 0
precision: auto
tokenizer: bytes
model:
  from_pretrained: null
  language:
    from_pretrained: null
    num_layers: 2
    hidden_size: 16
    num_attention_heads: 2
    ffn_hidden_size: null
    layernorm_epsilon: 1.0e-05
    hidden_dropout: 0.0
    attention_dropout: 0.0
    init_method_std: 0.02
    frozen: false
    architecture: llama
    num_query_groups: null
    kv_channels: null
    rotary_base: 10000.0
    rope_scaling:
      rope_type: linear
      factor: 2.0
      low_freq_factor: null
      high_freq_factor: null
      original_max_position_embeddings: null
    sliding_window: null
    max_position_embeddings: null
    vocab_size: null
    make_vocab_size_divisible_by: 128
    share_embeddings_and_output_weights: true
    num_experts: null
    moe_router_topk: 2
    moe_aux_loss_coeff: 0.0
    lora:
      rank: 2
  encoders:
    image:
      from_pretrained: null
      num_layers: 1
      hidden_size: 8
      num_attention_heads: 2
      ffn_hidden_size: null
      layernorm_epsilon: 1.0e-05
      hidden_dropout: 0.0
      attention_dropout: 0.0
      init_method_std: 0.02
      frozen: false
      type: clip
      activation: null
      image_size: 224
      patch_size: 16
      keep_class_token: false
      pad_to_square: false
      num_mel_bins: 80
      max_source_positions: 1500
      feature_layer: -1
      projector:
        type: mlp
        frozen: false
    second:
      from_pretrained: null
      num_layers: 1
      hidden_size: 8
      num_attention_heads: 2
      ffn_hidden_size: null
      layernorm_epsilon: 1.0e-05
      hidden_dropout: 0.0
      attention_dropout: 0.0
      init_method_std: 0.02
      frozen: false
      type: siglip
      activation: null
      image_size: 224
      patch_size: 16
      keep_class_token: false
      pad_to_square: false
      num_mel_bins: 80
      max_source_positions: 1500
      feature_layer: -1
      projector:
        type: linear
        frozen: false
    audio:
      from_pretrained: null
      num_layers: 1
      hidden_size: 8
      num_attention_heads: 2
      ffn_hidden_size: null
      layernorm_epsilon: 1.0e-05
      hidden_dropout: 0.0
      attention_dropout: 0.0
      init_method_std: 0.02
      frozen: false
      type: whisper
      activation: null
      image_size: 224
      patch_size: 16
      keep_class_token: false
      pad_to_square: false
      num_mel_bins: 80
      max_source_positions: 1500
      feature_layer: -1
      projector:
        type: mlp
        frozen: false
data:
  train:
  - path: /data/a.json
    dataset: null
    subset: null
    data_files: null
    split: null
    synthetic: null
    weight: 2.0
    preprocess: null
    columns:
      text: body
    media_root: null
  - path: null
    dataset: null
    subset: null
    data_files: null
    split: null
    synthetic:
      count: 8
      mean_length: null
      images_per_sample: 0.0
      target_share: 1.0
      seed: 0
    weight: 1.0
    preprocess: null
    columns: null
    media_root: null
  valid: /data/b.json
  media_root: null
  columns: {}
  caption_prompt: ''
  chat_template: null
  seq_length: 2048
  truncate: false
  on_bad_record: error
  max_bad_records: 100
  max_image_pixels: 250000000
  max_audio_seconds: 3600.0
  max_record_characters: 50000000
  cache_dir: null
  num_workers: null
batch:
  micro_batch_size: 1
  global_batch_size: 4
  rampup_batch_size: null
  step_batch_size_schedule: null
  schedule_unit: tokens
  decrease_batch_size_if_needed: false
train:
  train_iters: 2
  train_samples: null
  train_tokens: null
  eval_interval: null
  log_interval: 1
  exit_interval: null
  exit_duration_in_mins: null
  loss_spike_factor: null
  rerun_bad_steps: false
  skip_bad_steps: 0
optimizer:
  lr: 0.001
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
  modules:
    image:
      lr: 0.0001
      projector_lr: null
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
  encoders:
    image:
      placement: colocated
      tp: 1
      pp: 1
      dp: null
checkpoint:
  save: true
  save_interval: null
  keep_last: null
  pretrained_checkpoint: null
  pretrained_modules: null
performance:
  feature_cache: null
  transformer_engine: null
  compile: false
  peak_tflops: null
wandb:
  project: released
