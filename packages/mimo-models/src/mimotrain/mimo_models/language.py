"""The language model: megatron-core's `HybridModel`, fed packed rows."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from .description import ModelDescription
from .head import Head
from .layers import Norm, attention_parts, layer_spec, mlp_parts, transformer_config


class LanguageModel(HybridModel):
    """One pipeline stage of a Llama-style model."""

    def __init__(self, description: ModelDescription, groups: ProcessGroupCollection, dtype: torch.dtype) -> None:
        settings = description.settings.language
        config = transformer_config(
            settings,
            groups,
            dtype,
            num_layers=2 * settings.num_layers,  # HybridModel counts attention and MLP as a layer each.
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
        )
        layers = HybridStackSubmodules(
            attention_layer=layer_spec(**attention_parts()), mlp_layer=layer_spec(**mlp_parts()), final_norm=Norm
        )
        super().__init__(
            config,
            ModuleSpec(HybridStack, submodules=layers),
            vocab_size=description.padded_vocab_size(groups.tp.size()),
            max_sequence_length=description.seq_length,
            hybrid_layer_pattern="*-" * settings.num_layers,
            share_embeddings_and_output_weights=description.tied_embeddings,
            scatter_embedding_sequence_parallel=False,
            pg_collection=groups,
        )
        self.settings = settings
        self.real_vocab_size = description.vocab_size
        if self.pre_process:
            self.embedding.embedding_dropout = torch.nn.Identity()  # Llama has none.
        # Not a buffer, so that it stays fp32 when the model is cast.
        self.frequencies = settings.rotary_base ** -(torch.arange(0, settings.head_size, 2) / settings.head_size)
        self.first_choices: Tensor | None = None
        """After a forward pass in evaluation mode: [1, T], the likeliest token at each target."""
        self.requires_grad_(not settings.frozen)

    def block_of(self, layer: int) -> int:
        """The block of the whole model that this stage's `layer` is half of."""
        return (self.decoder.layers[layer].layer_number - 1) // 2

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens: Tensor,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        media: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        """Per-token losses [1, T], computed where `loss_mask` is not zero; without labels, logits [1, T, vocabulary].

        `media` holds pairs of positions in the row and the features that go there.
        """
        self.first_choices = None
        hidden = self.embedding(input_ids=input_ids, position_ids=position_ids)
        for positions, features in media:
            hidden = hidden.index_copy(0, positions, features.unsqueeze(1))
        self.frequencies = self.frequencies.to(position_ids.device)
        angles = torch.outer(position_ids[0].float(), self.frequencies).repeat(1, 2)
        hidden = self.decoder(hidden, cu_seqlens.cpu(), rotary_pos_emb=angles[:, None, None])

        weight = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        head = Head(self.output_layer, weight, self.real_vocab_size, self.pg_collection.tp)
        hidden = hidden.squeeze(1)
        if labels is None:
            return head.logits(hidden).unsqueeze(0)
        targets = (torch.ones_like(labels) if loss_mask is None else loss_mask)[0].nonzero().squeeze(1)
        losses, choices = head.losses(hidden.index_select(0, targets), labels[0, targets], choose=not self.training)

        def in_row(values: Tensor) -> Tensor:
            return values.new_zeros(labels.size(1)).index_copy(0, targets, values).unsqueeze(0)

        self.first_choices = None if choices is None else in_row(choices)
        return in_row(losses)
