output_dir: run
numerics: bitwise
model:
  language: {architecture: deepseek_v3, num_layers: 1, hidden_size: 4, num_attention_heads: 2, ffn_hidden_size: 4,
             num_experts: 3, kv_lora_rank: 2, qk_head_dim: 2, qk_pos_emb_head_dim: 2, v_head_dim: 2,
             moe_router_bias_update_rate: 0.05, init_method_std: 0.3}
data: {train: train.json, valid: train.json, seq_length: 32}
objective: {type: dpo, beta: 1}
batch: {micro_batch_size: 1, global_batch_size: 2}
train: {train_iters: 6}
optimizer: {type: muon, lr: 3e-2}
