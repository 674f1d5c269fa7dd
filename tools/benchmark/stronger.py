"""transformers' model as a skilled user would train it: no logits but the targets', and faster kernels."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor, nn


class TargetsOnly(nn.Module):
    """A model that gives the Trainer its loss, with the output layer applied to the targets alone."""

    def __init__(self, model: transformers.PreTrainedModel, variant: str, flattened: bool, ragged: bool) -> None:
        super().__init__()
        self.model, self.summed_loss = model, _summed_loss
        language = getattr(model.model, "language_model", getattr(model.model, "text_model", model.model))
        if torch.cuda.is_available():
            # cuDNN's attention builds a graph for each new length.
            torch.backends.cuda.enable_cudnn_sdp(not ragged)
            if flattened and language.config._attn_implementation == "sdpa":
                transformers.AttentionInterface.register("varlen", _varlen_attention)
                language.set_attn_implementation("varlen")
        if variant == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama(model=language, fused_linear_cross_entropy=False)
            self.summed_loss = _liger_summed_loss
        if variant == "compiled":
            # Layer by layer: one graph serves them all, and the hooks that transformers puts on them stay outside it.
            for layer in language.layers:
                layer.forward = torch.compile(layer.forward, dynamic=ragged)
            self.summed_loss = torch.compile(_summed_loss, dynamic=ragged)
        if variant != "targets" and (tower := tower_of(model)):
            # Liger's patch leaves SigLIP as it is, so that variant compiles it too.
            for layer in tower.encoder.layers:
                layer.forward = torch.compile(layer.forward, dynamic=False)

    def forward(self, labels: Tensor, targets: Tensor, num_items_in_batch: Tensor, **inputs: Any) -> dict[str, Tensor]:
        """`targets` holds the places in the flattened `labels` that count. The token before each one predicts it."""
        hidden = self.model.model(**inputs).last_hidden_state.flatten(0, 1).index_select(0, targets - 1)
        loss = self.summed_loss(hidden, self.model.lm_head.weight, labels.flatten()[targets])
        return {"loss": loss / num_items_in_batch}

    def compile_for(self, batches: Iterable[dict[str, Any]]) -> None:
        """Runs every batch without an update, because Triton builds kernels for new sizes as it meets them."""
        weight = self.model.lm_head.weight
        self.train()
        for batch in batches:
            inputs = {key: x.to(weight.device) if torch.is_tensor(x) else x for key, x in batch.items()}
            with torch.autocast(weight.device.type, torch.bfloat16):
                loss = self(**inputs, num_items_in_batch=len(batch["targets"]))["loss"]
            loss.backward()
        self.zero_grad()


def tower_of(model: transformers.PreTrainedModel) -> Any:
    """Returns the vision encoder of a LLaVA or a SmolVLM, and None for a text model."""
    return getattr(model.model, "vision_tower", getattr(model.model, "vision_model", None))


def varlen_arguments(lengths: list[int]) -> dict[str, Any]:
    """Returns the bounds of a flattened row's samples, under the names that transformers gives flash attention."""
    bounds, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds.clone(), "max_length_q": longest, "max_length_k": longest}


def _varlen_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **row: Any
) -> tuple[Tensor, None]:
    """Runs torch's own copy of flash attention on a flattened row, as the flash-attn package would if installed."""
    heads = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    bounds = (row[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    output, *_ = torch.ops.aten._flash_attention_forward(
        *heads, *bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scaling
    )
    return output[None], None


def _summed_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(nn.functional.linear(hidden, weight).float(), labels, reduction="sum")


def _liger_summed_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # By default it would cut a model this narrow into up to 86 chunks, each with a whole weight gradient. This is 3.
    return liger_fused_linear_cross_entropy(
        hidden.bfloat16(), weight.bfloat16(), labels, reduction="sum", chunk_mem_const=32
    )
