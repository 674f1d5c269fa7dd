"""mimotrain, through `pretrain()`."""

import torch

from mimotrain.pretrain import Config, Hook, StepRecord, pretrain

from .timing import Timing
from .workload import LR, Workload


def run(workload: Workload, task: str) -> Timing:
    folder, cuda = workload.folder, torch.cuda.is_available()
    if task == "text":
        model = {"language": {"from_pretrained": str(folder / "text")}}
        data = {"train": str(folder / "train.txt"), "seq_length": workload.window}
    else:
        frozen = {"language": {"frozen": task == "projector"}, "encoders": {"image": {"frozen": True}}}
        model = {"from_pretrained": str(folder / "multimodal"), **frozen}
        data = {"train": str(folder / "train.json"), "seq_length": 2048}
    batch = {"micro_batch_size": workload.batch if cuda else 2, "global_batch_size": workload.batch}
    cache = {"feature_cache": str(folder / "features")} if task == "projector" else {}
    return _timed(workload, workload.steps, model=model, data=data, batch=batch, performance=cache)


def run_dense(workload: Workload) -> Timing:
    """A model of SmolLM2-1.7B's shape, at sequence 4,096, for its share of a GPU's peak rate."""
    sizes = {"num_layers": 24, "hidden_size": 2048, "num_attention_heads": 32, "ffn_hidden_size": 8192}
    return _timed(
        workload,
        steps=10,
        tokenizer=str(workload.folder / "text"),
        model={"language": sizes},
        data={"train": str(workload.folder / "train.txt"), "seq_length": 4096},
        batch={"micro_batch_size": 1, "global_batch_size": 16},
        performance={"compile": True},
    )


def _timed(workload: Workload, steps: int, **sections: object) -> Timing:
    timing = Timing()

    class Clock(Hook):
        def after_step(self, record: StepRecord) -> None:
            timing.note()
            timing.losses.append(record.loss or 0.0)
            timing.tflops.append(record.metrics["tflops_per_rank"])

    common = {
        "output_dir": workload.folder / "ours",
        "train": {"train_iters": steps + 1},
        "optimizer": {"lr": LR, "lr_decay_style": "constant", "weight_decay": 0},
        "checkpoint": {"save": False},
    }
    pretrain(Config.model_validate(common | sections), hooks=[Clock()])
    return timing
