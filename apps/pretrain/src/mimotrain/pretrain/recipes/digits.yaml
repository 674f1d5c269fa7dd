# A small LLaVA-style model learns, from scratch, to read handwritten digits.
output_dir: runs/digits
model:
  language:
    num_layers: 4
    hidden_size: 64
    num_attention_heads: 4
    ffn_hidden_size: 128
    init_method_std: 0.1  # The default suits wide models; at this width the image would be ignored for long.
  encoders:
    image:
      type: clip
      num_layers: 2
      hidden_size: 64
      num_attention_heads: 4
      image_size: 8
      patch_size: 4
      init_method_std: 0.1
data:
  train: builtin:digits/train
  valid: builtin:digits/valid
  seq_length: 128
batch:
  micro_batch_size: 8
  global_batch_size: 32
train:
  train_iters: 300
  eval_interval: 100
optimizer:
  lr: 3e-3
  lr_warmup_iters: 10
  lr_decay_style: cosine
