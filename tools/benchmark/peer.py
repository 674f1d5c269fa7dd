"""Times transformers' Trainer, with fused attention, a fused optimizer and data that is already tokenised."""

import json
from itertools import batched
from typing import Any

import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

from .distill import Distilled
from .stronger import TargetsOnly, tower_of, varlen_arguments
from .timing import StepTimer, Timing
from .workload import LR, PAD, SHORT_TASKS, Workload

SETTINGS = {
    "default": "a step's samples padded into one batch",
    "grouped": "the same, with the timed samples sorted by length",
    "padding_free": "a step's samples flattened into one row",
    "halves": "half of a step's samples flattened into one row, with gradient accumulation",
    "quarters": "a quarter of a step's samples flattened into one row, with gradient accumulation",
    "unpadded": "one sample at a time, with gradient accumulation",
}


VARIANTS = {
    "targets": "logits of the targets alone",
    "compiled": "logits of the targets alone, and torch.compile",
    "liger": "logits of the targets alone, and Liger's kernels",
    "precomputed": "the reference's log-probabilities computed first, and timed too",
}
NAMES = {
    **SETTINGS,
    **{
        f"{variant}:{name}": f"{how}; {batches}"
        for variant, how in VARIANTS.items()
        for name, batches in SETTINGS.items()
    },
}
"""Every rival. A setting alone is the Trainer as shipped, and VARIANT:SETTING is a stronger one."""

_CLASSES = {
    "text": transformers.LlamaForCausalLM,
    "multimodal": transformers.LlavaForConditionalGeneration,
    "smolvlm": transformers.Idefics3ForConditionalGeneration,
}


def run(workload: Workload, task: str, name: str) -> Timing:
    """Trains one task with the rival `name`, which is a key of `NAMES`, and returns its timing."""
    transformers.logging.disable_progress_bar()
    variant, _, setting = name.rpartition(":")
    if variant == "precomputed":
        raise ValueError(f"{name} is a rival for dpo")
    kind, cuda = "multimodal" if task == "projector" else task, torch.cuda.is_available()
    timing, timed = Timing(workload.warm_up), slice(workload.batch * workload.warm_up, None)
    rows = json.loads((workload.folder / "tokens.json").read_text())[kind]
    rows = [rows[number] for number in workload.order()]
    if setting == "grouped":
        rows[timed] = sorted(rows[timed], key=lambda row: len(row["tokens"]))

    attention = "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "sdpa"
    base = "text" if task in SHORT_TASKS else kind
    model = _CLASSES[base].from_pretrained(workload.folder / base, attn_implementation=attention)
    if task == "lora":
        import peft

        adapted = peft.PeftModel.from_pretrained(model, workload.folder / "adapter", is_trainable=True)
        model = model if variant else adapted  # peft has put the adapters into `model` itself.
    elif task == "projector":
        model.requires_grad_(False).model.multi_modal_projector.requires_grad_(True)
    elif tower := tower_of(model):
        tower.requires_grad_(False)
    for parameter in model.parameters():
        if cuda and not parameter.requires_grad:  # It needs no fp32 master, which autocast would convert at every step.
            parameter.data = parameter.data.bfloat16()

    parts = {"unpadded": workload.batch, "halves": 2, "quarters": 4}.get(setting, 1)
    size = workload.batch // parts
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
    flatten = setting in ("padding_free", "halves", "quarters")
    collator = _Collator(workload, kind, flatten, stronger=bool(variant))
    if task == "distill":
        model = Distilled(workload, model, variant)
    elif variant:
        model = TargetsOnly(model, variant, flatten, ragged=kind != "text")
        if cuda and variant != "targets":
            model.cuda().compile_for(collator(list(part)) for part in batched(rows, size))
    Trainer(model, arguments, train_dataset=rows, data_collator=collator, callbacks=[StepTimer(timing)]).train()
    return timing


class _Collator:
    def __init__(self, workload: Workload, kind: str, flatten: bool, stronger: bool) -> None:
        self._folder, self._flatten, self._images = workload.folder, flatten, transformers.SiglipImageProcessorPil()
        self._stronger, self._tiled = stronger, kind == "smolvlm"
        if self._tiled:
            self._images = transformers.Idefics3ImageProcessor.from_pretrained(workload.folder / kind)

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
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
        if self._stronger:
            # Found here, on the host, so that the step need not wait for the GPU to count them.
            batch["targets"] = (batch["labels"].flatten() != -100).nonzero().squeeze(1)
            batch |= varlen_arguments([len(ids) for ids in tokens]) if self._flatten else {}
        if "image" in rows[0]:
            images = [Image.open(self._folder / row["image"]) for row in rows]
            # As one sample's images, so that none is padded to the most tiles. The model flattens them anyway.
            batch["pixel_values"] = self._images([images] if self._tiled else images, return_tensors="pt").pixel_values
        return batch
