"""Times mimotrain on a workload, through `pretrain()`."""

import json
from typing import Any

import torch

from mimotrain.pretrain import Hook, StepRecord, load_config

from .profile import Profile
from .timing import Timing
from .workload import LORA_RANK, LR, Workload


def run(workload: Workload, task: str, profile: bool = False) -> Timing:
    """Trains one task with mimotrain, and returns its timing."""
    # Imported here, so that a spawned rival does not wait for megatron-core.
    from mimotrain.pretrain import pretrain

    timing = Timing(workload.warm_up)

    class StepTimer(Hook):
        def after_step(self, record: StepRecord) -> None:
            timing.note(record.loss or 0.0)
            if record.weights_hash:  # Hashing follows a run's last step alone, as a save does, and is no part of it.
                timing.ends[-1] = timing.ends[-2] + record.step_time_s
            if record.step > workload.warm_up:
                timing.tflops.append(record.metrics["tflops_per_rank"])

    common = {
        "output_dir": str(workload.folder / "ours"),
        "train": {"train_iters": workload.warm_up + workload.steps},
        "optimizer": {"lr": LR, "lr_decay_style": "constant", "weight_decay": 0},
        "checkpoint": {"save": False},
    }
    file, alone = workload.folder / "ours.yaml", {"dense": _dense, "qwen3_vl": _qwen3_vl}
    file.write_text(json.dumps(common | (alone[task](workload) if task in alone else _raced(workload, task))))
    pretrain(load_config(file, workload.overrides), hooks=[StepTimer(), *[Profile(timing)] * profile])
    return timing


def _raced(workload: Workload, task: str) -> dict[str, Any]:
    """Returns the config of a task that the Trainer also runs."""
    folder, cuda = workload.folder, torch.cuda.is_available()
    if task == "text":
        model = {"language": {"from_pretrained": str(folder / "text")}}
        data = {"train": str(folder / "train.txt"), "seq_length": workload.window}
    elif task in ("lora", "second_tier"):
        own = {"lora": {"rank": LORA_RANK}} if task == "lora" else {"architecture": "transformers"}
        model = {"language": {"from_pretrained": str(folder / "text"), **own}}
        data = {"train": str(folder / "lora.json"), "seq_length": 2048}
    elif task in ("dpo", "distill"):
        model = {"language": {"from_pretrained": str(folder / "text")}}
        data = {"train": str(folder / ("dpo.json" if task == "dpo" else "lora.json")), "seq_length": 2048}
    else:
        frozen = {"language": {"frozen": task == "projector"}, "encoders": {"image": {"frozen": True}}}
        name, records, length = ("smolvlm", "smolvlm", 4096) if task == "smolvlm" else ("multimodal", "train", 2048)
        model = {"from_pretrained": str(folder / name), **frozen}
        data = {"train": str(folder / f"{records}.json"), "seq_length": length}
    on_cpu = 512 if task == "smolvlm" else 1024  # Longer rows would take more memory than the rival does.
    batch = {"micro_batch_tokens": 16384 if cuda else on_cpu, "global_batch_size": workload.batch}
    cache = {"feature_cache": str(folder / "features")} if task == "projector" else {}
    objectives = {"dpo": {"type": "dpo"}, "distill": {"type": "distill", "teacher": str(folder / "teacher")}}
    return {"model": model, "data": data, "batch": batch, "performance": cache, "objective": objectives.get(task, {})}


def _dense(workload: Workload) -> dict[str, Any]:
    """Returns the config of a model of SmolLM2-1.7B's shape at sequence 4,096, whose MFU is the figure."""
    layers, hidden, heads, length, batch = (2, 64, 4, 64, 2) if workload.tiny else (24, 2048, 32, 4096, 16)
    sizes = {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "ffn_hidden_size": 4 * hidden}
    return {
        "tokenizer": str(workload.folder / "text"),
        "model": {"language": sizes},
        "data": {"train": str(workload.folder / "train.txt"), "seq_length": length},
        "batch": {"micro_batch_size": 1, "global_batch_size": batch},
        "performance": {"compile": True},
    }


def _qwen3_vl(workload: Workload) -> dict[str, Any]:
    """Returns the config of a random model of the qwen3-vl recipe's shape, on samples with one image of 640 x 480."""
    recipe = load_config("qwen3-vl").model
    language, image = (
        each.model_dump(mode="json", exclude={"from_pretrained"})
        for each in (recipe.language, recipe.encoders["image"])
    )
    if workload.tiny:
        sizes = {"num_layers": 3, "hidden_size": 64, "ffn_hidden_size": 64, "num_attention_heads": 2}
        language |= sizes | {"num_query_groups": 2, "vocab_size": None}
        image |= sizes | {"options": {"deepstack_visual_indexes": [0, 1]}}
    length, micro_batch = (400, 2) if workload.tiny else (1024, 4)
    samples = {
        "count": 512 if not workload.tiny else 8,
        "mean_length": length,
        "images_per_sample": 1,
        "target_share": 0.5,
    }
    return {
        "model": {"language": language, "encoders": {"image": image}},
        "data": {"train": {"synthetic": samples}, "seq_length": 2 * length},
        "batch": {"micro_batch_size": micro_batch, "global_batch_size": workload.batch},
    }
