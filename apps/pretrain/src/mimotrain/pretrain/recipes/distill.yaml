# Distillation on a laptop: LoRA adapters teach SmolLM2-135M to answer sums as SmolLM2-360M does.
# It downloads about 1 GB. For your own text or conversations, add data.train=my.json.
output_dir: runs/distill
objective: {type: distill, teacher: HuggingFaceTB/SmolLM2-360M-Instruct}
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
    lora: {rank: 16}
data:
  train: builtin:sums/train
  valid: builtin:sums/valid
  seq_length: 1024
batch:
  micro_batch_tokens: 1024
  global_batch_size: 4
train:
  train_iters: 30
optimizer:
  lr: 5e-4
  lr_warmup_iters: 3
  lr_decay_style: linear
  weight_decay: 0
