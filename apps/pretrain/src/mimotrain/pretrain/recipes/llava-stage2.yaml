# LLaVA-1.5's second stage: the projector from llava-stage1 and Vicuna learn to follow instructions.
# The data is llava_v1_5_mix665k.json from liuhaotian/LLaVA-Instruct-150K, with the image sets that it names.
output_dir: runs/llava-stage2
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
      pad_to_square: true
      frozen: true
data:
  train: LLaVA-Instruct/llava_v1_5_mix665k.json
  seq_length: 2048
  truncate: true
  # Vicuna v1's format.
  chat_template: >-
    {{ bos_token }}A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful,
    detailed, and polite answers to the user's questions.
    {% for message in messages %}{% if message.role == 'assistant' %}ASSISTANT: {{ message.content }}{{ eos_token }}{%
    else %}USER: {{ message.content + ' ' }}{% endif %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}
batch:
  micro_batch_tokens: 8192
  global_batch_size: 128
train:
  train_samples: 665298
optimizer:
  lr: 2e-5
  lr_warmup_samples: 19959  # 3%
  lr_decay_style: cosine
  weight_decay: 0
parallel:
  data_parallel: distributed_optimizer
checkpoint:
  pretrained_checkpoint: runs/llava-stage1
  save_interval: 500
  keep_last: 1
