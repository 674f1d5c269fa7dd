# LLaVA-1.5's first stage: the projector learns to caption, between a frozen CLIP and a frozen Vicuna.
# The data is liuhaotian/LLaVA-Pretrain, with its images unpacked. One epoch is 558,128 samples.
output_dir: runs/llava-stage1
model:
  language:
    from_pretrained: lmsys/vicuna-7b-v1.5
    # The sizes are spelt out so that `plan` needs no download. They are checked against the model's.
    num_layers: 32
    hidden_size: 4096
    num_attention_heads: 32
    ffn_hidden_size: 11008
    vocab_size: 32000
    max_position_embeddings: 4096
    share_embeddings_and_output_weights: false
    frozen: true
  encoders:
    image:
      from_pretrained: openai/clip-vit-large-patch14-336
      type: clip
      num_layers: 24
      hidden_size: 1024
      num_attention_heads: 16
      image_size: 336
      patch_size: 14
      feature_layer: -2
      frozen: true
data:
  train: LLaVA-Pretrain/blip_laion_cc_sbu_558k.json
  media_root: LLaVA-Pretrain/images
  chat_template: plain
  seq_length: 2048
batch:
  micro_batch_tokens: 10240
  global_batch_size: 256
train:
  train_samples: 558128
optimizer:
  lr: 1e-3
  lr_warmup_samples: 16744  # 3%
  lr_decay_style: cosine
  weight_decay: 0
checkpoint:
  save_interval: 500
  keep_last: 1
