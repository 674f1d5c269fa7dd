"""Preference pairs, and TRL's trainer on them."""

import json
import time

import numpy as np
import torch
import transformers

from .timing import StepTimer, Timing
from .workload import LR, MEAN_TEXT, Workload, conversation

SETTINGS = {"default": 1, "halves": 2, "unpadded": None}
"""Into how many padded batches a step is cut. None gives each pair its own. TRL does not flatten pairs."""


def write_data(workload: Workload) -> None:
    """Writes pairs whose prompt is as long as the chosen answer. The rejected one's length is drawn apart."""
    workload, rng, records = workload.of_task("dpo"), np.random.default_rng(0), []
    lengths = [length for _, length in sorted(workload.text_lengths(MEAN_TEXT))]
    for length, other in zip(lengths, rng.permutation(lengths), strict=True):
        (prompt, chosen), (_, rejected) = (conversation(rng, None, n)[0]["conversations"] for n in (length, other))
        turns = {"prompt": ("user", prompt), "chosen": ("assistant", chosen), "rejected": ("assistant", rejected)}
        records.append({key: [{"role": role, "content": turn["value"]}] for key, (role, turn) in turns.items()})
    (workload.folder / "dpo.json").write_text(json.dumps(records))


def run(workload: Workload, task: str, name: str) -> Timing:
    """Trains with the rival `name`: one of `SETTINGS`, with or without `precomputed:` in front."""
    import datasets
    import trl

    variant, _, setting = name.rpartition(":")
    if setting not in SETTINGS or variant not in ("", "precomputed"):
        raise ValueError(f"TRL has no setting {name}")
    parts, cuda = SETTINGS[setting] or workload.batch, torch.cuda.is_available()
    records = json.loads((workload.folder / "dpo.json").read_text())
    pairs, timing = datasets.Dataset.from_list([records[n] for n in workload.order()]), Timing(workload.warm_up)
    arguments = trl.DPOConfig(
        str(workload.folder / "peer"),
        per_device_train_batch_size=workload.batch // parts,
        gradient_accumulation_steps=parts,
        precompute_ref_log_probs=bool(variant),
        gradient_checkpointing=False,
        max_length=None,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=cuda,
        use_cpu=not cuda,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    reference_seconds = []

    class Trainer(trl.DPOTrainer):
        def compute_ref_log_probs(self, *args: object) -> tuple[torch.Tensor, ...]:
            start = time.perf_counter()
            found = tuple(each.cpu() for each in super().compute_ref_log_probs(*args))
            reference_seconds.append(time.perf_counter() - start)
            return found

    model = transformers.LlamaForCausalLM.from_pretrained(workload.folder / "text")
    Trainer(model, args=arguments, train_dataset=pairs, callbacks=[StepTimer(timing)]).train()
    timing.ends[-1] += sum(reference_seconds[workload.warm_up * parts :])  # The timed pairs' part of the first pass.
    return timing
