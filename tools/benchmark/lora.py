"""Short conversations of ragged lengths, and the adapters that both trainers start from."""

import json
import subprocess
import sys

import numpy as np

from .workload import ASSISTANT, EOS, LORA_RANK, SHORT_TASKS, USER, Workload, conversation

MEAN_LENGTH = 64


def write_data(workload: Workload) -> None:
    """Writes the conversations into the workload's folder."""
    workload, rng, records, rows = workload.of_task("lora"), np.random.default_rng(0), [], []
    for _, length in sorted(workload.text_lengths(MEAN_LENGTH)):
        record, question, answer = conversation(rng, None, max(length, 6))
        records.append(record)
        rows.append({"tokens": [USER, *question, ASSISTANT, *answer, EOS], "first_target": len(question) + 2})
    folder = workload.folder
    (folder / "lora.json").write_text(json.dumps(records))
    tokens = json.loads((folder / "tokens.json").read_text())
    (folder / "tokens.json").write_text(json.dumps(tokens | dict.fromkeys(SHORT_TASKS, rows)))


def write_adapters(workload: Workload) -> None:
    """Writes mimotrain's untrained adapters in peft's form."""
    folder = workload.folder
    untrained = {
        "output_dir": str(folder / "untrained"),
        "model": {"language": {"from_pretrained": str(folder / "text"), "lora": {"rank": LORA_RANK}}},
        "data": {"train": str(folder / "lora.json"), "seq_length": 2048},
        "batch": {"micro_batch_size": 1, "global_batch_size": 1},
        "train": {"train_iters": 1},
        "optimizer": {"lr": 0},
    }
    (folder / "untrained.yaml").write_text(json.dumps(untrained))
    for command in (["train", "untrained.yaml"], ["export", "untrained", "adapter", "--adapter"]):
        subprocess.run(
            [sys.executable, "-m", "mimotrain.pretrain", *command], cwd=folder, stdout=sys.stderr, check=True
        )
