"""transformers' Trainer, with fused attention, a fused optimizer and data that is already tokenised."""

import json
from typing import Any

import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM, LlavaForConditionalGeneration, Trainer, TrainerCallback, TrainingArguments

from .timing import Timing
from .workload import LR, PAD, Workload

SETTINGS = {
    "default": "a step's samples padded into one batch",
    "grouped": "the same, with the timed samples sorted by length",
    "padding_free": "a step's samples flattened into one row",
    "halves": "half of a step's samples flattened into one row, with gradient accumulation",
    "unpadded": "one sample at a time, with gradient accumulation",
}


def run(workload: Workload, task: str, setting: str) -> Timing:
    transformers.logging.disable_progress_bar()
    kind, timing, cuda = "text" if task == "text" else "multimodal", Timing(), torch.cuda.is_available()
    rows = json.loads((workload.folder / "tokens.json").read_text())[kind]
    rows = [rows[number] for number in workload.order()]
    if setting == "grouped":
        rows[workload.batch :] = sorted(rows[workload.batch :], key=lambda row: len(row["tokens"]))

    attention = "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "sdpa"
    model = (LlamaForCausalLM if kind == "text" else LlavaForConditionalGeneration).from_pretrained(
        workload.folder / kind, attn_implementation=attention
    )
    if task == "projector":
        model.requires_grad_(False).model.multi_modal_projector.requires_grad_(True)
    elif task == "multimodal":
        model.model.vision_tower.requires_grad_(False)
    for parameter in model.parameters():
        if cuda and not parameter.requires_grad:  # It needs no fp32 master, which autocast would convert at every step.
            parameter.data = parameter.data.bfloat16()

    class Clock(TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            if "loss" in logs:
                timing.note()
                timing.losses.append(float(logs["loss"]))

    size = {"unpadded": 1, "halves": workload.batch // 2}.get(setting, workload.batch)
    arguments = TrainingArguments(
        str(workload.folder / "peer"),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=workload.batch // size,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=cuda,
        use_cpu=not cuda,
        dataloader_num_workers=4 * cuda,
        dataloader_pin_memory=cuda,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    collator = _Collator(workload, flatten=setting in ("padding_free", "halves"))
    Trainer(model, arguments, train_dataset=rows, data_collator=collator, callbacks=[Clock()]).train()
    return timing


class _Collator:
    def __init__(self, workload: Workload, flatten: bool) -> None:
        self._folder, self._flatten, self._images = workload.folder, flatten, transformers.SiglipImageProcessorPil()

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        tokens = [torch.tensor(row["tokens"]) for row in rows]
        labels = [ids.clone() for ids in tokens]
        for row, ids in zip(rows, labels, strict=True):
            ids[: row.get("first_target", 1)] = -100
        if self._flatten:
            columns = {"input_ids": tokens, "labels": labels, "position_ids": [torch.arange(len(x)) for x in tokens]}
            batch = {key: torch.cat(parts)[None] for key, parts in columns.items()}
        else:
            # Padding comes last, where causal attention never looks, so the faster kernel without a mask will do.
            batch = {"input_ids": pad_sequence(tokens, True, PAD), "labels": pad_sequence(labels, True, -100)}
        if "image" in rows[0]:
            images = [Image.open(self._folder / row["image"]) for row in rows]
            batch |= self._images(images, return_tensors="pt")
        return batch
