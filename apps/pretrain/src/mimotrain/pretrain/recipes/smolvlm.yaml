# SmolVLM-256M on a laptop: its projector and language model learn to read handwritten digits.
# It downloads 0.5 GB. For your own data, add data.train=my.json, and model.encoders.image.processor=null for full size.
output_dir: runs/smolvlm

model:
  from_pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
  # The sizes are spelt out so that `plan` needs no download. They are checked against the model's.
  language:
    num_layers: 30
    hidden_size: 576
    num_attention_heads: 9
    num_query_groups: 3
    ffn_hidden_size: 1536
    rotary_base: 100000
    vocab_size: 49280
    max_position_embeddings: 8192
    share_embeddings_and_output_weights: false
  encoders:
    image:
      type: idefics3
      num_layers: 12
      hidden_size: 768
      num_attention_heads: 12
      layernorm_epsilon: 1e-6
      image_size: 512
      frozen: true
      projector: {type: linear, bias: false, pool: 4}
      # A digit has 8 x 8 pixels. One small view takes 4 tokens, where the default 17 tiles would take 1,088.
      processor:
        do_image_splitting: false
        size: {longest_edge: 128}
        max_image_size: {longest_edge: 128}

data:
  train: builtin:digits/train
  valid: builtin:digits/valid
  seq_length: 2048

batch:
  micro_batch_tokens: 256
  global_batch_size: 16

train:
  train_iters: 140

optimizer:
  lr: 1e-4
  lr_warmup_iters: 5
  lr_decay_style: cosine
  weight_decay: 0
