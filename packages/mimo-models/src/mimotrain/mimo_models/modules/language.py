"""The language model: megatron-core's `HybridModel`, fed packed rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from ..description import ModelDescription, layers_by_stage
from ..layers.attention.context_parallel import own_part
from ..layers.block import only
from ..layers.cross_entropy import Targets
from ..layers.divergence import Teaching
from ..layers.linear import Embedding
from ..layers.norms import Norm
from ..layers.output_layer import OutputLayer
from ..layers.tiling.base import RankTiling
from ..layers.tiling.tiles import Tiled, each
from ..layers.token_rows import TokenRows
from ..parameters.tensors import TensorSpec, TensorSpecs, nested
from ..settings import LanguageSettings
from . import generation, teacher
from .half_block import HalfBlock, RotationTables, packed_segments
from .specs import BuildOptions, block_config, tiling_of, transformer_config


class LanguageModel(HybridModel):
    """One pipeline stage of a decoder."""

    input_rows: TokenRows | None = None
    output_rows: TokenRows | None = None
    """Set these to train some rows of a frozen embedding and output layer."""

    def __init__(
        self, description: ModelDescription, groups: ProcessGroupCollection, options: BuildOptions, chunk: int
    ) -> None:
        settings = description.settings.language
        stages, stage = groups.pp.size() * options.chunks, chunk * groups.pp.size() + groups.pp.rank()
        layer = ModuleSpec(HalfBlock, params={"description": description, "options": options})
        layers = HybridStackSubmodules(attention_layer=layer, mlp_layer=layer, final_norm=Norm)
        config = _config(settings, groups, options, chunk)
        super().__init__(
            config,
            ModuleSpec(HybridStack, submodules=layers),
            vocab_size=description.padded_vocab_size(config.tiling.slices.size),
            max_sequence_length=description.seq_length,
            # A letter for each half of a block, and a bar between stages.
            hybrid_layer_pattern="|".join("*-" * count for count in layers_by_stage(settings.num_layers, stages)),
            pre_process=stage == 0,
            post_process=stage == stages - 1,
            share_embeddings_and_output_weights=description.tied_embeddings,
            scatter_embedding_sequence_parallel=False,
            pg_collection=groups,
            vp_stage=chunk if options.chunks > 1 else None,
        )
        if self.post_process:
            OutputLayer.take_over(self.output_layer, description.vocab_size)
            self.decoder.post_layer_norm = False  # `forward` calls the final norm, on each block of tokens.
        self.settings = settings
        self.real_vocab_size = description.vocab_size
        if self.pre_process:
            self.embedding.word_embeddings.__class__ = Embedding
            self.embedding.embedding_dropout = torch.nn.Identity()  # Dropout is for the residual branches alone.
        self._rotation_tables = RotationTables(settings, config)
        self.bidirectional_media = description.settings.bidirectional_media
        """The encoders whose placeholders `forward` needs as `bidirectional`, on every stage."""
        self.first_choices: Tensor | None = None
        """After a forward pass in evaluation mode: [1, T], the likeliest token at each target."""
        self.real_tokens: int | None = None
        """Set this if the row ends in padding, which the routers then leave out of their counts."""
        self.summed_loss = False
        """Set this to promise that the loss is the sum of the returned losses times `loss_mask`, and nothing else.

        The output layer then takes its gradients in the forward pass, and computes no product twice. The last block
        may leave out the tokens that are no targets.
        """
        self.targets_only = False
        """Set this to allow only the second of those."""
        self.teaches = False
        """Set this for the last stage to return its final hidden states, [this rank's targets, hidden]."""
        self.teaching: Teaching | None = None
        """Set this, with `summed_loss`, for the losses to be divergences from a teacher."""
        self.cross_entropies: Tensor | None = None
        """After a forward pass with `teaching`: [1, T], what the losses would have been without it."""
        self.input_requires_grad = groups.ep.size() > 1
        """Whether a backward pass runs even if the embedding is frozen and the row has no media. Under ep, this rank
        would otherwise skip exchanges that its peers enter."""
        self._last_block_can_skip = settings.native.last_block_can_skip and not config.sequence_parallel
        self.requires_grad_(not settings.frozen)

    def tensor_specs(self) -> TensorSpecs:
        """Declares this stage's tensors."""
        blocks = self.settings.native.blocks
        tensors = blocks[-1].norm_tensors("decoder.final_norm", "final_norm")
        for place, layer in enumerate(self.decoder.layers):
            index, half = divmod(layer.layer_number - 1, 2)
            tensors |= nested(blocks[index].halves[half], f"decoder.layers.{place}", f"layers.{index}")
        output = "embedding.weight" if self.share_embeddings_and_output_weights else "output.weight"
        for key, name in (("embedding.word_embeddings.weight", "embedding.weight"), ("output_layer.weight", output)):
            sections = [(name, self.real_vocab_size), (None, self.vocab_size - self.real_vocab_size)]
            tensors[key] = TensorSpec(sections, (self.settings.hidden_size,), axis=0, groups=1)
        return tensors

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        """Returns what trains of a tied embedding. megatron-core adds up its gradients on the first and last stage."""
        rows = self.input_rows or self.output_rows
        return rows.weight if rows else super().shared_embedding_or_output_weight()

    def numbered_layers(self) -> list[tuple[int, torch.nn.Module]]:
        """Returns this stage's layers, each with its number in the whole model."""
        return [(layer.layer_number, layer) for layer in self.decoder.layers]

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens: Tensor,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        media: Sequence[tuple[Tensor, Tensor]] = (),
        bidirectional: Tensor | None = None,
        forks: Tensor | None = None,
    ) -> Tensor:
        """Returns losses [1, T], computed where `loss_mask` is not zero; without labels, logits [1, T, vocabulary].

        `media` holds pairs of positions in the row and the features that go there, [placeholders, hidden], with any
        deepstack levels beside them. `position_ids` is [1, T], or under M-RoPE may be [3, 1, T]. Arguments and results
        are whole rows under every layout. A stage before the last returns its share of the hidden states.
        `loss_mask` may be on the host, which saves waiting for the device. `bidirectional`, on the host, has the
        positions of the tokens that see all of their unbroken run, and `forks` has the row's `Forks`.
        """
        self.first_choices = None
        tp, tiling = self.pg_collection.tp, self.config.tiling
        hidden: Any = self._embedded(input_ids, position_ids, media) if self.pre_process else None
        table = self._rotation_tables(position_ids)
        segments = packed_segments(cu_seqlens, bidirectional, self.real_tokens, forks)
        mask, weights = self._targets(loss_mask if self.post_process and labels is not None else None, input_ids.device)
        early = (self.summed_loss or self.targets_only) and self._last_block_can_skip
        with tiling.saving(whole=True):  # The inputs of layers that are recomputed.
            hidden = self.decoder(hidden, segments, rotary_pos_emb=table, padding_mask=mask if early else None)
        if not self.post_process:
            return hidden
        rows = None if mask is None else tiling.rows(mask, hidden.device)
        hidden = self.decoder.final_norm(tiling.cut(hidden, like=rows if early else None))
        if self.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False, group=tp)
        hidden = each(torch.squeeze, only(None if early else rows, hidden), 1)
        if self.teaches:
            return tiling.join(hidden)
        places = only(rows, tiling.cut(own_part(torch.arange(input_ids.size(1), device=table.device), tiling.blocks)))
        return self._output(hidden, input_ids.size(1), labels, tiling.join(places), weights)

    @torch.no_grad()
    def last_logits(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens: Tensor,
        media: Sequence[tuple[Tensor, Tensor]] = (),
        bidirectional: Tensor | None = None,
    ) -> Tensor:
        """Returns the logits at each sample's last token, [samples, vocabulary], on a model that is not split."""
        tiling = self.config.tiling
        with tiling.in_one_block():
            hidden, table = self._embedded(input_ids, position_ids, media), self._rotation_tables(position_ids)
            segments = packed_segments(cu_seqlens, bidirectional)
            last = self.decoder(hidden, segments, rotary_pos_emb=table)[cu_seqlens[1:] - 1]
            return self._logits(each(torch.squeeze, self.decoder.final_norm(tiling.cut(last)), 1))

    generate = generation.generate
    next_token = generation.next_token
    taught_by = teacher.taught_by

    def _embedded(self, input_ids: Tensor, position_ids: Tensor, media: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        hidden = self.embedding(input_ids=input_ids, position_ids=position_ids)
        if self.input_rows:
            hidden = self.input_rows.in_embeddings(hidden, input_ids.T, self.config.numerics.weight_gradients)
        if (scale := self.settings.native.embedding_scale) != 1:
            hidden = hidden * torch.tensor(scale, dtype=hidden.dtype)  # It is rounded to bf16, as in transformers.
        for positions, features in media:
            width = max(hidden.size(-1), features.size(-1))
            hidden = _widened(hidden, width).index_copy(0, positions, _widened(features, width).unsqueeze(1))
        hidden = own_part(hidden, self.config.tiling.blocks)
        if self.input_requires_grad and torch.is_grad_enabled():
            hidden.requires_grad_()
        if self.config.sequence_parallel:
            hidden = scatter_to_sequence_parallel_region(hidden, group=self.pg_collection.tp)
        return hidden

    def _targets(self, loss_mask: Tensor | None, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """Returns a mask of this rank's targets, and under `summed_loss` their weights.

        There is no mask if the whole row is targets. A rank's share cannot decide that: picking rows changes strides.
        """
        if loss_mask is None:
            return None, None
        row = loss_mask[0].cpu()
        weights = own_part(row, self.config.tiling.blocks)
        mask = weights != 0
        own = weights[mask].to(device, torch.float32, non_blocking=True) if self.summed_loss else None
        return None if row.all() else mask, own

    def _output(
        self, hidden: Tiled, length: int, labels: Tensor | None, places: Tensor, weights: Tensor | None
    ) -> Tensor:
        """`hidden` is that of the tokens at `places` in the row."""
        tiling = self.config.tiling

        def in_row(values: Tensor) -> Tensor:
            row = values.new_zeros(length, *values.shape[1:]).index_copy_(0, places, values)
            # Each rank fills in its own tokens, and gets the gradient of those alone.
            row = tiling.merged(row, self.pg_collection.cp)
            return row.unsqueeze(0).clone()  # A forward step could not edit a view in place.

        if labels is None:
            return in_row(self._logits(hidden))
        targets = Targets(labels[0, places], not self.training, weights)
        losses, choices = self.output_layer(
            hidden, self.tied_weight(), targets, self.output_rows, teaching=self.teaching
        )
        self.first_choices = None if choices is None else in_row(choices)
        if self.teaching:
            losses, self.cross_entropies = losses[:, 0], in_row(losses[:, 1].detach())
        return in_row(losses)

    def _logits(self, hidden: Tiled) -> Tensor:
        logits, _ = self.output_layer(hidden, self.tied_weight(), runtime_gather_output=True)
        if self.output_rows:
            logits = self.output_rows.in_logits(logits, hidden)
        return self.config.tiling.join(logits)[:, : self.real_vocab_size].float()

    def tied_weight(self) -> Tensor | None:
        return super().shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None


def _widened(rows: Tensor, width: int) -> Tensor:
    return F.pad(rows, (0, width - rows.size(-1))) if rows.size(-1) < width else rows


def _recomputation(
    settings: LanguageSettings, groups: ProcessGroupCollection, options: BuildOptions, chunk: int
) -> dict[str, object]:
    """Returns megatron-core's settings for a chunk's share of `recompute_layers`. Earlier chunks are served first."""
    if options.recompute_layers is None:
        return {}
    pp = groups.pp
    chunks = layers_by_stage(settings.num_layers, pp.size() * options.chunks)[pp.rank() :: pp.size()]
    blocks = max(0, min(chunks[chunk], options.recompute_layers - sum(chunks[:chunk])))
    return {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2 * blocks}


def _config(
    settings: LanguageSettings, groups: ProcessGroupCollection, options: BuildOptions, chunk: int
) -> TransformerConfig:
    tiling = tiling_of("language", settings.hidden_size, groups, options)
    return transformer_config(
        settings,
        groups,
        options,
        tiling,
        num_layers=2 * settings.num_layers,  # HybridModel counts attention and MLP as a layer each.
        is_hybrid_model=True,
        pipeline_model_parallel_size=groups.pp.size(),
        virtual_pipeline_model_parallel_size=options.chunks if options.chunks > 1 else None,
        context_parallel_size=groups.cp.size(),
        linear_cp_layout="zigzag",
        expert_model_parallel_size=groups.ep.size() if settings.num_experts else 1,  # A teacher may have none.
        sequence_parallel=options.sequence_parallel and isinstance(tiling, RankTiling),  # The other has its own way.
        **_recomputation(settings, groups, options, chunk),
        **block_config(settings.native.blocks, settings.native.activation),
    )
