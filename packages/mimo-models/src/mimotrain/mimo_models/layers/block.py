"""megatron-core's transformer layer, with only the steps that these models take."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from .fusion import Fusion
from .norms import Norm
from .tiling.tiles import Tiled, each

type Branch = tuple[Tiled, Tensor | None]
"""What a sublayer adds to the residual stream: its output, and a bias that is still to be added."""


class PreNormLayer(TransformerLayer):
    """Attention, an MLP, or both, each between a norm and a residual sum.

    The general `forward` costs the host more time than a small layer's kernels take on a GPU.

    Hidden states wider than the model have deepstack's levels beside them, which are zero at text tokens. Each block
    ends by adding the first one, and passes on the rest. As one tensor, they go wherever the hidden states go: through
    recomputation, over sequence- and context-parallel ranks, and to later pipeline stages.
    """

    def __init__(self, *args: object, post_norms: bool = False, **kwargs: object) -> None:
        """With `post_norms`, each sublayer's output is normalised too, before it is added."""
        super().__init__(*args, **kwargs)
        self.bias_add, config = _BiasAdd(), self.config
        self.post_mixer_norm, self.post_mlp_norm = (
            Norm(config, config.hidden_size, config.layernorm_epsilon)
            if post_norms and not isinstance(sublayer, IdentityOp)
            else None
            for sublayer in (self.self_attention, self.mlp)
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        rotary_pos_emb: Tensor | None = None,
        padding_mask: Tensor | None = None,
        masks: Mapping[str, object] = {},
        real_tokens: int | None = None,
        **unused: object,
    ) -> tuple[Tensor, None]:
        """`padding_mask`, on the host, marks the only tokens whose output the last block need compute.

        That name is the one that megatron-core hands to every layer, in recomputation too. The row's tokens
        after `real_tokens` are padding. `masks` has the mixer's `runs` and `forks`, if the row has any.
        """
        tiling, rows = self.config.tiling, None
        if padding_mask is not None and self.layer_number >= self.config.num_layers - 1:
            rows = tiling.rows(padding_mask, hidden_states.device)
        has_mixer = not isinstance(self.self_attention, IdentityOp)
        with tiling.saving(whole=False):
            stream = tiling.cut(hidden_states, like=None if has_mixer else rows)
            hidden, *levels = each(self._split, stream)
            if has_mixer:
                normed = self.input_layernorm(hidden)
                branch = self.self_attention(
                    normed, attention_mask=attention_mask, rotary_pos_emb=rotary_pos_emb, rows=rows, **masks
                )
                if rows is not None:
                    hidden, *levels = each(self._split, only(rows, stream))
                hidden = self._add(hidden, *_normed(branch, self.post_mixer_norm))
            if not isinstance(self.mlp, IdentityOp):
                normed = self.pre_mlp_layernorm(hidden)
                branch = self.mlp(normed, attention_mask=attention_mask, real_tokens=real_tokens)
                hidden = self._add(hidden, *_normed(branch, self.post_mlp_norm))
                if levels:
                    hidden = each(torch.add, hidden, levels.pop(0))
            return tiling.join(each(_side_by_side, hidden, *levels) if levels else hidden), None

    def _split(self, stream: Tensor) -> tuple[Tensor, ...]:
        width = self.config.hidden_size
        return (stream,) if stream.size(-1) == width else stream.split(width, dim=-1)

    def _add(self, residual: Tiled, branch: Tiled, bias: Tensor | None) -> Tiled:
        if self.training and self.hidden_dropout:
            return self.config.tiling.drawing(self._add_with_dropout, residual, branch, bias, split=False)
        return each(torch.add, residual, branch) if bias is None else self.bias_add(residual, branch, bias)

    def _add_with_dropout(self, residual: Tensor, branch: Tensor, bias: Tensor | None) -> Tensor:
        return residual + F.dropout(branch if bias is None else branch + bias, self.hidden_dropout)


def _normed(branch: Branch, norm: Callable[[Tiled], Tiled] | None) -> Branch:
    if norm is None:
        return branch
    output, bias = branch
    return norm(output if bias is None else each(torch.add, output, bias)), None


def only(rows: Tiled | None, x: Tiled) -> Tiled:
    """Returns the tokens of `x` that `rows` lists, or without it all."""
    return x if rows is None else each(torch.index_select, x, 0, rows)


def _side_by_side(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-1)


class _BiasAdd(Fusion):
    @staticmethod
    def formula(residual: Tensor, branch: Tensor, bias: Tensor) -> Tensor:
        return (branch + bias).add_(residual)
