"""One of transformers' decoders as the language model: whole on each rank, and fed packed rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from ..description import ModelDescription
from ..errors import ModelError
from ..layers.cross_entropy import LinearCrossEntropy, LogSumExp, Scoring, Targets, ToSoftmax
from ..layers.limits import LOGITS_AT_ONCE
from ..layers.tiling.base import Axis, RankTiling
from ..layers.token_rows import OwnRows
from ..modules.specs import BuildOptions, transformer_config
from ..parameters.buffers import Buffer, Buffers
from ..parameters.tensors import TensorSpecs, unsplit
from .anatomy import Decoder
from .attention import attend_by_sample
from .generation import Caching, probe_caching
from .passes import Passes, Row
from .probe import is_noisy, probe
from .unused import attach_unused

if TYPE_CHECKING:
    from .family import TransformersFamily


class TransformersModel(nn.Module):
    """Has the members of `LanguageModel`, for a pipeline of one stage."""

    pre_process = post_process = True
    vp_stage = None
    first_choices: Tensor | None = None
    summed_loss = False
    output_rows: Callable[[], OwnRows] | None = None
    """Set this to train some rows of a frozen output layer."""

    def __init__(
        self,
        family: "TransformersFamily",
        description: ModelDescription,
        groups: ProcessGroupCollection,
        options: BuildOptions,
        device: torch.device,
    ) -> None:
        super().__init__()
        settings = self.settings = family.settings
        if split := [axis for axis in ("tp", "cp", "ep", "pp") if getattr(groups, axis).size() > 1]:
            raise ModelError(f"{split[0]} does not work with {family.whole_because}.")
        sizes = dict.fromkeys(("num_layers", "num_attention_heads", "num_query_groups"), 1)  # Nothing reads them.
        self.config = transformer_config(settings, groups, options, RankTiling(groups.tp, None, False), **sizes)
        self._twin = partial(family.construct, description, torch.float32, noise="none")
        recomputes = options.recompute == "full" or options.recompute_layers
        recompute = partial(_recompute, layers=options.recompute_layers) if recomputes else None
        self.findings = findings = probe(self._twin(), self._twin(noise="published"), device, recompute)
        for key in family.dropouts:
            if not is_noisy(twin := self._twin(noise={key: 0.5}), device):
                raise ModelError(f"model.language.{key} does nothing, because {twin.name} ignores that rate.")

        # Not `self.decoder`, in which megatron-core would look for its layers.
        decoder = self.anatomy = family.construct(description, options.dtype)
        self.model = decoder.model
        if description.settings.encoders and decoder.embedding.embedding_dim != settings.hidden_size:
            raise ModelError(f"{decoder.name} takes no encoders, because its embeddings are not of its hidden_size.")
        # Pieces and FSDP split a tensor by its rows, so a scalar gets one.
        decoder.materialize(lambda name, like: torch.empty(like.shape or 1, dtype=options.dtype))
        _keep_buffers_precise(decoder)
        for key, parameter in self.model.named_parameters():
            parameter.requires_grad &= not (settings.frozen or key in findings.idle)
        if findings.packs:
            attend_by_sample(self.model)
        if recompute:
            recompute(decoder)
        if findings.skips_weights:
            attach_unused(decoder, findings.blocks_apart)
        self.fsdp_units = set(map(type, decoder.blocks)) if findings.blocks_apart else set()
        self.passes = Passes(decoder, findings.packs, findings.head, one_call=options.empty)
        self.unfused = replace(self.passes, head="chosen") if findings.head == "fused" else self.passes
        self.log_sum_exp, self.to_softmax = LogSumExp(), ToSoftmax()

    def tensor_specs(self) -> TensorSpecs:
        shapes = {key: each.shape for key, each in self.model.named_parameters()}
        keys, matrices = self.anatomy.keys.items(), self.anatomy.hidden_matrices
        return {f"model.{key}": unsplit(name, *shapes[key], hidden_matrices=matrices.get(key, 0)) for name, key in keys}

    def numbered_layers(self) -> list[tuple[int, nn.Module]]:
        """Returns none, since no layout splits the layers, and so their dropout needs no seeds of its own."""
        return []

    def set_input_tensor(self, hidden: None) -> None:
        """Does nothing: there is no stage before."""

    def own_buffers(self) -> Buffers:
        """Returns the buffers that the model stores with its weights."""
        return {f"language.{key}": Buffer(self.model.get_buffer(key), True) for key in self.anatomy.buffer_keys}

    def set_buffers(self, buffers: Buffers) -> None:
        for name, own in self.own_buffers().items():
            own.values.copy_(buffers[name].values)

    @cached_property
    def caching(self) -> Caching:
        return probe_caching(self._twin(), self.unfused, self.anatomy.embedding.weight.device)

    def describe(self) -> str:
        """Tells what the probes have allowed."""
        rows = "packed rows" if self.findings.packs else "padded batches"
        logits = {"fused": "logits of targets only, fused with the loss", "chosen": "logits of targets only"}
        whole = "; FSDP gathers it whole" if self.passes.one_call and not self.fsdp_units else ""
        return f"{self.anatomy.name}, on {rows}; {logits.get(self.findings.head, 'logits of all tokens')}{whole}"

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens: Tensor,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        media: Sequence[tuple[Tensor, Tensor]] = (),
        forks: Tensor | None = None,
    ) -> Tensor:
        """Does what `LanguageModel.forward` does. The model numbers each sample's tokens in its own way."""
        self.first_choices, length = None, input_ids.size(1)
        mask = torch.ones(length) if labels is None or loss_mask is None else loss_mask[0].cpu()
        row = Row(input_ids[0], cu_seqlens.diff().tolist(), mask != 0).with_media(media, self.settings.hidden_size)
        passes = self.unfused if labels is None else self.passes
        outputs, places = passes(row) if forks is None else passes.of_forks(row, forks)

        def in_row(values: Tensor) -> Tensor:
            return values.new_zeros(1, length, *values.shape[1:]).index_copy(1, places, values[None])

        if labels is None:
            return in_row(outputs.float())
        self._check_targets(labels[0, places], outputs)
        if self.passes.head == "fused":
            weights = mask.to(places.device, torch.float32, non_blocking=True)[places]
            is_summed = self.summed_loss and loss_mask is not None and torch.is_grad_enabled()
            targets = Targets(labels[0, places], not self.training, weights if is_summed else None)
            losses, choices = self._fused_losses(outputs, targets)
        else:
            losses = F.cross_entropy(outputs.float(), labels[0, places], reduction="none")
            choices = None if self.training else outputs.argmax(1)
        self.first_choices = None if choices is None else in_row(choices)
        return in_row(losses)

    def _check_targets(self, targets: Tensor, outputs: Tensor) -> None:
        """A few models predict fewer tokens than they embed. Only those make the host wait."""
        head: Any = self.anatomy.head
        tokens = len(head.weight) if self.passes.head == "fused" else outputs.size(1)
        if tokens < self.anatomy.embedding.num_embeddings and (targets >= tokens).any():
            raise ModelError(
                f"{self.anatomy.name} predicts only its first {tokens:,} tokens, and the data has the target "
                f"{int(targets.max()):,}. Use the model's own tokenizer."
            )

    def _fused_losses(self, hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
        head: Any = self.anatomy.head
        own, tokens = self.output_rows() if self.output_rows else None, len(head.weight)
        most_rows = max(1, LOGITS_AT_ONCE * (4 if self.log_sum_exp.compiled else 1) // tokens)
        places, sums = [own.places] if own else [], self.config.numerics.weight_gradients
        scoring = Scoring(Axis(1), tokens, most_rows, places, self.log_sum_exp, self.to_softmax, sums)
        return LinearCrossEntropy.apply(scoring, targets, hidden, head.weight, own.values if own else None)


def _recompute(decoder: Decoder, layers: int | None) -> None:
    """Has transformers recompute the first `layers` blocks, or all."""
    blocks = [each for each in decoder.blocks.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not (decoder.model.supports_gradient_checkpointing and blocks):
        raise ModelError(f"transformers cannot recompute the blocks of {decoder.name}. Remove that from parallel.")
    # transformers renamed it within version 5.
    enable = getattr(decoder.model, "activation_checkpointing_enable", decoder.model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    decoder.model.disable_input_require_grads()  # Only the reentrant kind needs it.
    for block in blocks[layers:] if layers else ():
        block.gradient_checkpointing = False


def _keep_buffers_precise(decoder: Decoder) -> None:
    """Makes those stored buffers fp32 that `from_pretrained` would, such as a router's bias."""
    for key in decoder.buffer_keys:
        buffer = decoder.model.get_buffer(key)
        if buffer.is_floating_point() and any(part in key for part in decoder.model._keep_in_fp32_modules_strict or ()):
            buffer.data = buffer.float()
