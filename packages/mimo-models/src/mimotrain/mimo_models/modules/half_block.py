"""One layer of the language model, and what it is told of a row.

megatron-core hands every layer the same few tensors, also in recomputation. So those hold what any layer needs, and
each takes its own.
"""

from itertools import chain

import torch
from torch import Tensor

from ..description import ModelDescription
from ..families.base.rope_scaling import Rotary
from ..layers.attention.context_parallel import own_part
from ..layers.attention.rotary import mrope_axes, rotation_table
from ..layers.block import PreNormLayer
from ..layers.numerics import LayerConfig
from ..settings import LanguageSettings
from .specs import BuildOptions, layer_parts


class HalfBlock(PreNormLayer):
    """`HybridStack` builds all layers of a letter alike. This takes its own parts, so that blocks may differ freely."""

    def __init__(self, description: ModelDescription, options: BuildOptions, layer_number: int, **more: object) -> None:
        settings, index = description.settings.language, (layer_number - 1) // 2
        block = settings.native.blocks[index]
        own = {"mixer": block.mixer} if layer_number % 2 else {"mlp": block.mlp}
        parts = layer_parts(options.kernels.linears, description.seq_length, **own)
        super().__init__(submodules=parts, layer_number=layer_number, post_norms=block.post_norms, **more)
        self._table = _rotaries(settings).index(settings.native.rotary(index))

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        rotary_pos_emb: Tensor,
        padding_mask: Tensor | None = None,
        **unused: object,
    ) -> tuple[Tensor, None]:
        """The mask is from `packed_segments`, and the rotary embedding from `RotationTables`."""
        real_tokens, *sizes = attention_mask[:4].tolist()
        cu_seqlens, *pairs = attention_mask[4:].split(sizes)
        runs, forks = (tuple(map(tuple, each.view(-1, 2).tolist())) for each in pairs)
        masks = {key: value for key, value in (("runs", runs), ("forks", forks)) if value}
        return super().forward(hidden_states, cu_seqlens, rotary_pos_emb[self._table], padding_mask, masks, real_tokens)


def packed_segments(
    cu_seqlens: Tensor, bidirectional: Tensor | None, real_tokens: int | None = None, forks: Tensor | None = None
) -> Tensor:
    """Returns on the host: the real tokens; then the sizes and the values of the bounds, the runs and the forks."""
    places = set() if bidirectional is None else set(bidirectional.tolist())
    edges = sorted(places ^ {place + 1 for place in places})
    parts = cu_seqlens.tolist(), edges, [] if forks is None else forks.flatten().tolist()
    real_tokens = parts[0][-1] if real_tokens is None else real_tokens
    return torch.tensor([real_tokens, *map(len, parts), *chain(*parts)], dtype=torch.int32)


class RotationTables:
    """It is no module, so that its frequencies stay in fp32 when the model is cast."""

    def __init__(self, settings: LanguageSettings, config: LayerConfig) -> None:
        self._architecture, self._config = settings.architecture, config
        self._frequencies = [rotary.frequencies() for rotary in _rotaries(settings)]
        sections, interleaved = settings.mrope_sections, settings.native.mrope_interleaved
        self._axes = mrope_axes(settings.rotary_size // 2, sections, interleaved) if sections else None

    def __call__(self, position_ids: Tensor) -> Tensor:
        """Returns a `rotation_table` of this rank's tokens for each of the model's rotary embeddings, stacked."""
        device, config = position_ids.device, self._config
        self._frequencies = [(frequencies.to(device), scale) for frequencies, scale in self._frequencies]
        if position_ids.dim() == 2:
            positions = position_ids[0]
        elif self._axes is not None and position_ids.shape[:-1] == (3, 1):
            self._axes = self._axes.to(device, non_blocking=True)
            positions = position_ids[:, 0].T.index_select(1, self._axes)
        else:
            takes = "[1, T]" if self._axes is None else "[1, T] or [3, 1, T]"
            raise ValueError(f"{self._architecture} takes position_ids of {takes}, not {[*position_ids.shape]}")
        positions = own_part(positions, config.tiling.blocks)
        return torch.stack(
            [rotation_table(positions, own, config.params_dtype, scale) for own, scale in self._frequencies]
        )


def _rotaries(settings: LanguageSettings) -> list[Rotary]:
    return list(dict.fromkeys(map(settings.native.rotary, range(settings.num_layers))))
