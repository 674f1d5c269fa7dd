"""Routes fixed tiles: an expert multiplies each block's rows apart, whichever ranks they came from.

All tensor-parallel ranks route the same tokens, and each sends them to the ranks that hold its slices of the experts.
"""

from typing import cast

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from ...layers.tiling.fixed import FixedTiling
from ...layers.tiling.tiles import Tiled, Tiles, each, tensors_of


def through_experts(layer: MoELayer, hidden: Tiles) -> Tiled:
    """Returns the weighted sum of the outputs of each token's routed experts."""
    logits = each(lambda x, weight: F.linear(x.flatten(0, 1).float(), weight.float()), hidden, layer.router.weight)
    probs, chosen = layer.router.choose(logits)
    blocks = zip(hidden.tensors, tensors_of(chosen), strict=True)
    outputs = hidden.holding([_dispatch(layer, hidden.tiling, *block) for block in blocks])
    return each(_weighted_sum, outputs, probs)


def _weighted_sum(by_choice: Tensor, probs: Tensor) -> Tensor:
    return (by_choice * probs.unsqueeze(2)).sum(1, keepdim=True).to(by_choice.dtype)


def _dispatch(layer: MoELayer, tiling: FixedTiling, block: Tensor, chosen: Tensor) -> Tensor:
    """Returns the output of each of a block's tokens from each of its experts, [tokens, choices, hidden]."""
    ep, experts, held = layer.ep_group, layer.experts, layer.num_local_experts
    order = chosen.flatten().argsort(stable=True)
    sent = torch.zeros(ep.size() * held, dtype=torch.long, device=chosen.device)
    sent.scatter_add_(0, chosen.flatten(), torch.ones_like(order))
    counts = torch.stack([sent, all_to_all(ep, sent)]).cpu().view(2, ep.size(), held)
    to_ranks, from_ranks = counts.sum(2).tolist()
    rows = block.expand(-1, chosen.size(1), -1).flatten(0, 1).index_select(0, order)
    arrived = all_to_all(ep, rows, from_ranks, to_ranks)
    # Even without a row, the weights and the exchanges must take part in the backward pass.
    sizes = {group: size for group, size in enumerate(counts[1].flatten().tolist()) if size} or {0: 0}
    which = [group % held for group in sizes]
    inner = tiling.linear(tiling.whole(arrived.split(list(sizes.values()))), experts.linear_fc1.weight, which, held)
    inner = cast(Tiles, experts.gated_activation(inner, experts.activation_func))
    done = tiling.join(tiling.linear(inner, experts.linear_fc2.weight, which, held))
    return all_to_all(ep, done, to_ranks, from_ranks).index_select(0, order.argsort()).unflatten(0, chosen.shape)
