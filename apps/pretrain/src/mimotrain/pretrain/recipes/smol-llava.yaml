# Pretrained models on a laptop: a projector learns to show SigLIP's view of handwritten digits to SmolLM2.
# It downloads about 1 GB. For your own data, add data.train=my.json.
output_dir: runs/smol-llava
model:
  language:
    from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    # The sizes are spelt out so that `plan` needs no download. They are checked against the model's.
    num_layers: 30
    hidden_size: 576
    num_attention_heads: 9
    num_query_groups: 3
    ffn_hidden_size: 1536
    rotary_base: 100000
    vocab_size: 49152
    max_position_embeddings: 8192
    frozen: true
  encoders:
    image:
      from_pretrained: google/siglip-base-patch16-224
      type: siglip
      num_layers: 12
      hidden_size: 768
      num_attention_heads: 12
      layernorm_epsilon: 1e-6
      feature_layer: -2
      frozen: true
data:
  train: builtin:digits/train
  valid: builtin:digits/valid
  seq_length: 1024
batch:
  micro_batch_tokens: 1024
  global_batch_size: 8
train:
  train_iters: 100
optimizer:
  lr: 1e-3
  lr_warmup_iters: 5
  lr_decay_style: cosine
  weight_decay: 0
checkpoint:
  save_interval: 25
  keep_last: 1
