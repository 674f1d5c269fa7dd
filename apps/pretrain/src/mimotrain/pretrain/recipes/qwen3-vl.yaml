# Fine-tunes Qwen3-VL-2B's language model and mergers on your own data: add data.train=my.json. It needs a GPU.
output_dir: runs/qwen3-vl
model:
  from_pretrained: Qwen/Qwen3-VL-2B-Instruct
  # The sizes are spelt out so that `plan` needs no download. They are checked against the model's.
  language:
    architecture: qwen3_vl
    num_layers: 28
    hidden_size: 2048
    num_attention_heads: 16
    num_query_groups: 8
    ffn_hidden_size: 6144
    layernorm_epsilon: 1e-6
    rotary_base: 5000000
    vocab_size: 151936
    max_position_embeddings: 262144
  encoders:
    image:
      type: qwen3_vl
      num_layers: 24
      hidden_size: 1024
      num_attention_heads: 16
      image_size: 768
      options: {temporal_patch_size: 2, deepstack_visual_indexes: [5, 11, 17]}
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
  lr: 1e-5
  lr_warmup_fraction: 0.03
  lr_decay_style: cosine
  weight_decay: 0
parallel:
  data_parallel: distributed_optimizer
