# A small language model learns, from scratch, the text of Python's built-in help. For your own, add data.train=my.txt.
# Muon ends on a lower loss: add optimizer.type=muon and optimizer.lr=1e-2.
output_dir: runs/text
model:
  language:
    num_layers: 4
    hidden_size: 64
    num_attention_heads: 4
    ffn_hidden_size: 128
data:
  train: builtin:text/train
  valid: builtin:text/valid
  seq_length: 128
batch:
  micro_batch_size: 4
  global_batch_size: 16
train:
  train_iters: 300
  eval_interval: 100
optimizer:
  lr: 3e-3
  lr_warmup_iters: 10
  lr_decay_style: cosine
