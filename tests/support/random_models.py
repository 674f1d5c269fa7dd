"""Tiny random models with their data and settings, for bitwise numerics. The config's checks refuse some of them."""

import json

from harness import write_records
from whole_models import ragged_job

# Each of Qwen's multimodal families, with its tower.
TOWERS = {
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "gemma3", *TOWERS]
STEPS = 3


def chance(rng, probability):
    return rng.random() < probability


def width(rng, heads):
    """A width that tp can split as it splits the heads, and that is seldom a whole number of a CPU's vectors."""
    return heads * rng.choice([3, 5, 7, 11])


def trained_or_frozen(rng, frozen):
    if chance(rng, frozen):
        return {"frozen": True}
    return {f"{kind}_dropout": 0.1 for kind in ("hidden", "attention") if chance(rng, 0.3)}


def lora(rng, some_targets):
    values = {"rank": rng.choice([2, 3, 5]), "dropout": rng.choice([0, 0.2])}
    return values | rng.choice([{}, {}, {"targets": some_targets}])


def maybe_adapted(rng, encoder, some_targets):
    is_adapted = chance(rng, 0.3) and not encoder.get("frozen")
    return encoder | {"lora": lora(rng, some_targets)} if is_adapted else encoder


def experts(rng, family, heads):
    values = {"num_experts": rng.choice([4, 6]), "moe_router_topk": rng.choice([1, 2, 2, 3])}
    values["moe_aux_loss_coeff"] = rng.choice([0, 0.1, 0.1])
    if values["moe_aux_loss_coeff"] and chance(rng, 0.5):
        values["moe_router_load_balancing_type"] = "seq_aux_loss"
    values["moe_z_loss_coeff"] = rng.choice([None, 0.01])
    if family == "deepseek_v3":
        inner, groups = width(rng, heads), rng.choice([1, 2, values["num_experts"] // 2])
        values |= {"moe_ffn_hidden_size": inner, "moe_shared_expert_intermediate_size": inner * rng.choice([1, 2])}
        values |= {"moe_router_num_groups": groups, "moe_router_group_topk": rng.randint(1, groups)}
        values["moe_router_topk_scaling_factor"] = 2.5
    if family.endswith("moe"):
        values["moe_ffn_hidden_size"] = width(rng, heads)
    if family == "qwen3_moe":
        values |= {"moe_router_pre_softmax": chance(rng, 0.5), "moe_layer_freq": rng.choice([1, 1, 2])}
    if family == "qwen3_5_moe":
        values["moe_shared_expert_intermediate_size"] = width(rng, heads)
    return values


def language_model(rng, family):
    heads, head_size = rng.choice([4, 4, 6, 6, 12]), rng.choice([6, 10, 12])
    values = {
        "architecture": family,
        "num_layers": rng.choice([2, 2, 2, 4]),
        "hidden_size": heads * head_size,
        "num_attention_heads": heads,
        "num_query_groups": rng.choice([groups for groups in (1, 2, 3, 4, 6) if heads % groups == 0]),
        "ffn_hidden_size": width(rng, heads),
        "share_embeddings_and_output_weights": chance(rng, 0.5),
        "init_method_std": 0.1,
    } | trained_or_frozen(rng, 0.1)
    if family != "qwen2_5_vl":
        values |= {"hidden_size": width(rng, heads), "kv_channels": head_size}
    if family.endswith("moe") or (family in ("llama", "mistral", "qwen2", "qwen3") and chance(rng, 0.3)):
        values |= experts(rng, family, heads)
    if family == "deepseek_v3":
        values |= experts(rng, family, heads) | {
            "moe_layer_freq": rng.choice([1, [0] + [1] * (values["num_layers"] - 1)]),
            "num_query_groups": None,
            "kv_channels": None,
            "q_lora_rank": rng.choice([None, 7, 40]),
            "kv_lora_rank": rng.choice([5, 18]),
            "qk_head_dim": rng.choice([3, 6]),
            "qk_pos_emb_head_dim": rng.choice([2, 6]),
            "v_head_dim": rng.choice([5, 12, 14]),
        }
    if family.startswith("qwen3_5"):
        key_heads = rng.choice([heads // 2, heads])
        values |= {
            "kv_channels": 12,
            "rotary_percent": 0.5,
            "linear_attention_freq": 2,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": rng.choice([key_heads, heads]),
            "linear_key_head_dim": rng.choice([4, 6]),
            "linear_value_head_dim": rng.choice([5, 6]),
        }
    if family in ("mistral", "gemma3") and "num_experts" not in values:
        values["sliding_window"] = rng.choice([3, 10, 30])
    if family == "gemma3":
        values["window_attn_skip_freq"] = rng.choice([2, 3])
    if chance(rng, 0.25) and "frozen" not in values:
        some = ["kv_a_proj_with_mqa", "o_proj"] if family == "deepseek_v3" else ["q_proj", "v_proj"]
        values["lora"] = lora(rng, some)
    return values


def encoder(rng, kind, heads):
    """A CLIP or a Whisper. Unless it is placed elsewhere, it shares the tp of a language model with these heads."""
    sizes = {"image_size": 8, "patch_size": 4} if kind == "clip" else {"num_mel_bins": 16, "max_source_positions": 6}
    projector = {"type": rng.choice(["linear", "mlp"]), "bias": chance(rng, 0.8), "frozen": chance(rng, 0.15)}
    return {
        "type": kind,
        "num_layers": 2,
        "hidden_size": heads * rng.choice([3, 5]),
        "num_attention_heads": heads,
        "ffn_hidden_size": width(rng, heads),
        "init_method_std": 0.1,
        "projector": projector | {"pool": rng.choice([1, 1, 2])},
        **sizes,
    } | trained_or_frozen(rng, 0.25)


def qwen_tower(rng, kind):
    pixels = {"size": {"shortest_edge": 128, "longest_edge": 800}}
    own = {
        "qwen2_5_vl": {"options": {"window_size": 16}},
        "qwen3_vl": {"image_size": 12, "options": {"deepstack_visual_indexes": rng.choice([[0], [0, 1]])}},
        "qwen3_5": {"image_size": 12},
    }
    return {
        "type": kind,
        "num_layers": 2,
        "hidden_size": 24,
        "num_attention_heads": 2,
        "ffn_hidden_size": width(rng, 3),
        "patch_size": 4,
        "init_method_std": 0.1,
        "frozen": chance(rng, 0.25),
        "processor": pixels,
        "video_processor": pixels | {"fps": 1, "cap_pixels_per_frame": False},
        **own[kind],
    }


def write_job(rng, folder, family):
    """Writes a config of a family, and its data. It lacks a layout and a micro-batch size. Returns its path."""
    language, encoders = language_model(rng, family), {}
    data = {"train": "train.json", "valid": "valid.json", "cache_dir": str(folder / "index"), "index_workers": 1}
    if family in TOWERS and chance(rng, 0.6):
        encoders["image"] = maybe_adapted(rng, qwen_tower(rng, TOWERS[family]), ["qkv"])
        ragged_job(folder)
        records = json.loads((folder / "train.json").read_text())
        (folder / "valid.json").write_text(json.dumps(rng.sample(records, 2)))
    else:
        for name, kind, share in [("image", "clip", 0.6), ("audio", "whisper", 0.3)]:
            if chance(rng, share):
                tower = encoder(rng, kind, language["num_attention_heads"])
                encoders[name] = maybe_adapted(rng, tower, ["k_proj", "fc2"])
        if family == "gemma3" and "image" in encoders:
            encoders["image"] |= {"type": "gemma3", "image_size": 16, "projector": {"pool": rng.choice([1, 2])}}
        for name, count in [("train", 12), ("valid", 2)]:
            images, clips = (rng.choices([0, 1, 2] if key in encoders else [0], k=count) for key in ("image", "audio"))
            write_records(folder / f"{name}.json", images, clips, seed=rng.getrandbits(32))
    config = {
        "seed": rng.getrandbits(16),
        "numerics": "bitwise",
        "precision": rng.choice(["fp32", "bf16"]),
        "bitwise": {
            "max_tp": rng.choice([None, None, None, 2, 3, 4, 6]),
            "max_cp": rng.choice([1, 2, 2, 3, 4]),
            "unit_tokens": rng.choice([None, 40, 100, 150]),
        },
        "model": {"language": language, "encoders": encoders},
        "data": data | {"seq_length": 256},
        "batch": {"global_batch_size": rng.choice([3, 3, 4])},
        "train": {"train_iters": STEPS, "eval_interval": 1},
        "optimizer": {"type": rng.choice(["adamw", "adamw", "muon"]), "lr": 0.01, "lr_decay_style": "constant"},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    return folder / "job.yaml"
