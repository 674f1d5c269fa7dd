"""What each block of a language model holds and computes. Imports no torch."""

from itertools import islice
from typing import NamedTuple

from ..description import layers_by_stage
from ..layers.limits import DELTA_RULE_CHUNK
from ..settings import LanguageSettings


class BlockCost(NamedTuple):
    """The costs of a block, or of its half. FLOPs are those of the forward pass."""

    split: int
    """Parameters that tensor parallelism splits, without the routed experts'."""
    replicated: int
    """Parameters that every tensor-parallel rank holds."""
    active_weights: int
    """The weights in the matrices that one token passes through."""
    experts: int = 0
    """The routed experts' parameters."""
    pair_flops: int = 0
    """For each pair of a token and one that it attends to."""
    state_flops: int = 0
    """For each token, in the delta rule."""


def block_costs(settings: LanguageSettings) -> list[BlockCost]:
    """Returns the cost of each block, in order."""
    blocks, costs = settings.blocks, {}
    for block in set(blocks):
        halves = (_delta_net if block.linear_attention else _attention), (_experts if block.experts else _mlp)
        costs[block] = BlockCost(*map(sum, zip(*(half(settings) for half in halves), strict=True)))
    return [costs[block] for block in blocks]


def stage_block_costs(settings: LanguageSettings, pp: int, vpp: int, stage: int) -> list[BlockCost]:
    """Returns the costs of the blocks in all chunks of one pipeline stage."""
    costs = iter(block_costs(settings))
    chunks = [list(islice(costs, count)) for count in layers_by_stage(settings.num_layers, pp * vpp)]
    return [cost for chunk in chunks[stage::pp] for cost in chunk]


def target_only_weights(settings: LanguageSettings) -> int:
    """Returns the weights of the last block that only targets need pass through: its output projection and MLP."""
    if not settings.last_block_can_skip:
        return 0
    heads = settings.num_attention_heads * settings.head_size
    mixed = settings.delta_net.value_width if settings.blocks[-1].linear_attention else heads
    return mixed * settings.hidden_size + _mlp(settings).active_weights


def adapter_weights(settings: LanguageSettings) -> int:
    """Returns the weights in all of LoRA's adapters."""
    return settings.lora.rank * sum(map(sum, settings.adapted_layers.values())) if settings.lora else 0


def _attention(settings: LanguageSettings) -> BlockCost:
    width, family = settings.hidden_size, settings.family
    queries, keys = settings.num_attention_heads * settings.head_size, settings.kv_heads * settings.head_size
    gates = queries * family.attention_output_gate
    matrices = width * (2 * queries + gates + 2 * keys)
    return BlockCost(
        split=matrices + (queries + gates + 2 * keys) * family.qkv_bias,
        replicated=width + 2 * settings.head_size * family.qk_norm,
        active_weights=matrices,
        pair_flops=4 * queries,
    )


def _delta_net(settings: LanguageSettings) -> BlockCost:
    width, sizes, chunk = settings.hidden_size, settings.delta_net, DELTA_RULE_CHUNK
    keys, values, heads = sizes.key_width, sizes.value_width, sizes.linear_num_value_heads
    convolved = 2 * keys + values
    matrices = width * (convolved + 2 * values + 2 * heads)
    return BlockCost(
        split=matrices + convolved * sizes.linear_conv_kernel_dim + 2 * heads,
        replicated=width + sizes.linear_value_head_dim,
        active_weights=matrices,
        state_flops=4 * chunk * (keys + values) + 6 * values * sizes.linear_key_head_dim,
    )


def _mlp(settings: LanguageSettings) -> BlockCost:
    width, matrices = settings.hidden_size, 3 * settings.hidden_size * settings.ffn_size
    return BlockCost(matrices, width, matrices)


def _experts(settings: LanguageSettings) -> BlockCost:
    width, count, shared = settings.hidden_size, settings.num_experts or 0, settings.shared_expert_size or 0
    routers, visited = width * (count + bool(shared)), settings.moe_router_topk * settings.expert_size + shared
    return BlockCost(
        split=3 * width * shared,
        replicated=width + routers,
        active_weights=3 * width * visited + routers,
        experts=3 * width * count * settings.expert_size,
    )
