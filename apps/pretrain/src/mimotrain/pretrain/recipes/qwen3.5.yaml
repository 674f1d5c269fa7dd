# Trains LoRA adapters and the merger of Qwen3.5-9B on your own data: add data.train=my.json. It needs a GPU.
# For all of the language model, add model.language.lora=null optimizer.lr=1e-5, and ask `plan --suggest` for a layout.
output_dir: runs/qwen3.5
model:
  from_pretrained: Qwen/Qwen3.5-9B
  # The sizes are spelt out so that `plan` needs no download. They are checked against the model's.
  language:
    architecture: qwen3_5
    num_layers: 32
    hidden_size: 4096
    num_attention_heads: 16
    num_query_groups: 4
    kv_channels: 256
    ffn_hidden_size: 12288
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    layernorm_epsilon: 1e-6
    rotary_base: 10000000
    vocab_size: 248320
    max_position_embeddings: 262144
    share_embeddings_and_output_weights: false
    lora: {rank: 16, alpha: 32}
  encoders:
    image:
      type: qwen3_5
      num_layers: 27
      hidden_size: 1152
      num_attention_heads: 16
      ffn_hidden_size: 4304
      image_size: 768
      options: {temporal_patch_size: 2}
      frozen: true
      # In pixels: at most 1,024 tokens for an image.
      processor: {size: {shortest_edge: 65536, longest_edge: 1048576}}
      video_processor: {size: {shortest_edge: 65536, longest_edge: 4194304}}
data:
  train: train.json
  seq_length: 4096
batch:
  micro_batch_tokens: 4096
  global_batch_size: 64
train:
  train_iters: 1000  # Or train.train_epochs=1.
optimizer:
  lr: 1e-4
  lr_warmup_fraction: 0.03
  lr_decay_style: cosine
  weight_decay: 0
parallel:
  data_parallel: distributed_optimizer
