"""A teacher of SmolLM2-360M's shape, and distillation as a plain loop does it."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from .workload import VOCABULARY, Workload, word_tokenizer


def write_teacher(workload: Workload) -> None:
    config = workload.text_config(VOCABULARY, tied=True).to_dict()
    if not workload.tiny:
        sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
        config |= sizes | {"num_hidden_layers": round(32 * workload.sixths / 6)}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).save_pretrained(workload.folder / "teacher")
    word_tokenizer().save_pretrained(workload.folder / "teacher")


class Distilled(nn.Module):
    """Gives the Trainer the forward divergence of the targets, from all logits or from theirs alone."""

    def __init__(self, workload: Workload, student: transformers.PreTrainedModel, variant: str) -> None:
        super().__init__()
        if variant not in ("", "targets"):
            raise ValueError(f"distillation has no {variant} rival")
        dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        teacher = transformers.LlamaForCausalLM.from_pretrained(workload.folder / "teacher", dtype=dtype)
        self.student, self.teacher, self._targets_alone = student, teacher.requires_grad_(False), bool(variant)

    def forward(self, labels: Tensor, num_items_in_batch: Tensor, **inputs: Any) -> dict[str, Tensor]:
        before_targets = (labels.flatten() != -100).nonzero().squeeze(1) - 1

        def log_probs(model: transformers.PreTrainedModel) -> Tensor:
            hidden = model.model(inputs["input_ids"], position_ids=inputs.get("position_ids"))[0].flatten(0, 1)
            logits = model.lm_head(hidden[before_targets] if self._targets_alone else hidden)
            return (logits if self._targets_alone else logits[before_targets]).float().log_softmax(-1)

        with torch.no_grad():
            taught = log_probs(self.teacher)
        divergence = F.kl_div(log_probs(self.student), taught, reduction="sum", log_target=True)
        return {"loss": divergence / num_items_in_batch}
