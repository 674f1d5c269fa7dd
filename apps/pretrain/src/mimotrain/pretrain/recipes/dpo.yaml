# Preference tuning on a laptop: LoRA adapters teach SmolLM2 to prefer a right, short answer to a wrong or wordy one.
# It downloads about 0.3 GB. For your own pairs, add data.train=my.json.
output_dir: runs/dpo
objective: {type: dpo, beta: 0.1, sft_weight: 0.5}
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
  train: builtin:preferences/train
  valid: builtin:preferences/valid
  seq_length: 1024
batch:
  micro_batch_tokens: 1024
  global_batch_size: 8
train:
  train_iters: 50
optimizer:
  lr: 4e-4
  lr_warmup_iters: 5
  lr_decay_style: linear
  weight_decay: 0
