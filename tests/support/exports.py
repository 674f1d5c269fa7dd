"""One short run of each family and option, with its export."""

import functools
import json

import transformers
from commands import call
from harness import make_job, train
from pretrained import LLAMA3, causal, stored
from whole_models import store_gemma, store_qwen, store_smolvlm

SHORT = ["train.train_iters=1", "data.seq_length=256", "batch.global_batch_size=4", "batch.micro_batch_size=4"]
_SIZES = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "init_method_std": 0.2}
_TOWER = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "patch_size": 4, "init_method_std": 0.2}
_SMALL_PICTURES = {"processor": {"size": {"shortest_edge": 128, "longest_edge": 1600}}}
_YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
WHISPER = {"type": "whisper", "num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "num_mel_bins": 16}


def model(architecture="llama", encoders=None, **language):
    return {"language": _SIZES | {"architecture": architecture} | language, "encoders": encoders or {}}


def tower(kind, **more):
    return {"image": _TOWER | {"type": kind} | (_SMALL_PICTURES if "qwen" in kind else {"image_size": 12}) | more}


def _grown(folder):
    stored(causal("llama", vocab_size=261), folder)
    return {"language": {"from_pretrained": str(folder)}}


def _with_lora(folder):
    stored(causal("mixtral", num_local_experts=3), folder)
    return {"language": {"from_pretrained": str(folder), "lora": {"rank": 2}}}


def _vicuna(folder):
    """A LLaVA whose tokenizer adds BOS, which its template does not write, and has no token for an image."""
    stored(causal("llama", vocab_size=264), folder)
    names = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = transformers.LlamaTokenizer({name: n for n, name in enumerate(names)}, [], add_bos_token=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return {"language": {"from_pretrained": str(folder)}, "encoders": tower("clip")}


def _whole(store, kind, folder):
    store(folder, kind)
    return {"from_pretrained": str(folder)}


CASES = {
    "mixtral": model(num_experts=3, num_query_groups=2),
    "llama": model(rope_scaling={"rope_type": "llama3", **LLAMA3}, rotary_base=500),
    "mistral": model("mistral", kv_channels=6, share_embeddings_and_output_weights=False),
    "qwen2": model("qwen2", rope_scaling=_YARN),
    "qwen3": model("qwen3", kv_channels=16, rope_scaling={"rope_type": "linear", "factor": 2}),
    "qwen3 with one expert": model("qwen3", num_experts=3, moe_router_topk=1),
    "llama with one expert": model(num_experts=3, moe_router_topk=1),
    "one expert and narrow heads": model(num_experts=3, moe_router_topk=1, kv_channels=6),
    "qwen2 with experts": model("qwen2", num_experts=3),
    "qwen3_moe": model("qwen3_moe", num_experts=4, moe_ffn_hidden_size=24, moe_layer_freq=2),
    "qwen3_vl_moe alone": model("qwen3_vl_moe", num_experts=4),
    "qwen3_5_moe alone": model("qwen3_5_moe", num_experts=4, kv_channels=32, num_layers=4),
    "mistral with a window": model("mistral", sliding_window=5),
    "qwen3 with windows": model("qwen3", sliding_window=5, window_attn_skip_freq=[0, 1, 1]),
    "gemma3 alone": model(
        "gemma3", sliding_window=5, window_attn_skip_freq=2, rope_scaling=_YARN, rotary_base_local=50
    ),
    "grown vocabulary": _grown,
    "merged lora": _with_lora,
    "llava": model(encoders=tower("siglip", feature_layer=-2)),
    "llava with experts": model(encoders=tower("clip", keep_class_token=True, pad_to_square=True), num_experts=3),
    "llava with qwen3_moe": model("qwen3_moe", tower("clip"), num_experts=3),
    "vicuna": _vicuna,
    "idefics3": functools.partial(_whole, store_smolvlm, "idefics3"),
    "smolvlm": functools.partial(_whole, store_smolvlm, "smolvlm"),
    "qwen2_5_vl": model("qwen2_5_vl", tower("qwen2_5_vl")),
    "qwen3_vl": model("qwen3_vl", tower("qwen3_vl"), rope_scaling=_YARN),
    "qwen3_vl_moe": model("qwen3_vl_moe", tower("qwen3_vl"), num_experts=4, moe_ffn_hidden_size=24),
    "qwen3_vl_moe with square experts": functools.partial(_whole, store_qwen, "qwen3_vl_moe"),
    "qwen3_5_moe": functools.partial(_whole, store_qwen, "qwen3_5_moe"),
    # An image must fit in the window, as the published ones do. Otherwise transformers 4 lets it see further back.
    "gemma3": model("gemma3", tower("gemma3"), sliding_window=9, window_attn_skip_freq=3, query_pre_attn_scalar=3),
    "pretrained gemma3": functools.partial(_whole, store_gemma, 9),
    "llava with gemma3": model("gemma3", tower("clip"), sliding_window=5, window_attn_skip_freq=3),
    "modules: dinov2": model(encoders=tower("dinov2", feature_layer=-2, projector={"type": "linear", "pool": 2})),
    "modules: clip and whisper": model(
        encoders=tower("clip", keep_class_token=True) | {"audio": WHISPER | {"max_source_positions": 8}}
    ),
    "modules: siglip2": model(encoders=tower("siglip2")),
    "modules: smolvlm": model(encoders=tower("smolvlm", image_size=8, projector={"pool": 2})),
    "modules: merger": model(encoders=tower("qwen3_vl")),
    "modules: qwen3_vl with an mlp": model("qwen3_vl", tower("qwen3_vl", projector={"type": "mlp"})),
}
"""Each is a config's `model`, or a function that stores a pretrained model in a folder and returns one."""


def write_job(folder, encoders):
    """Writes a job with data for these encoders. Its last record for evaluation has typed parts."""
    job = make_job(folder, [int("image" in encoders), 0] * 2, [1] if "audio" in encoders else None)
    if "image" in encoders:
        parts = [{"type": "image", "image": "train-0-0.png"}, {"type": "text", "text": "What?"}]
        typed = {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "Noise."}]}
        (folder / "valid.json").write_text(json.dumps([*json.loads((folder / "valid.json").read_text()), typed]))
    return job


def with_model(job, settings):
    """Returns a copy of the job with another `model`."""
    lines = job.read_text().splitlines()
    start, end = lines.index("model:"), next(n for n, line in enumerate(lines) if line.startswith("data:"))
    copy = job.with_name(f"job-{len(list(job.parent.glob('job*')))}.yaml")
    copy.write_text("\n".join([*lines[:start], f"model: {json.dumps(settings)}", *lines[end:]]))
    return copy


@functools.cache
def exported(case, root):
    """Returns the folder with the case's `job.yaml`, `run` and export `out`, the run's last loss, and the notes."""
    folder = root / f"export-{list(CASES).index(case)}"
    settings = CASES[case](folder / "in") if callable(CASES[case]) else CASES[case]
    job = write_job(folder, ["image"] if "from_pretrained" in settings else settings.get("encoders", ()))
    outcome = train(with_model(job, settings), SHORT, output="run")
    status, notes = call("export", folder / "run", folder / "out")
    assert status == 0, notes
    return folder, outcome.evaluations[-1].valid_loss, notes
