"""The bytes that a layout's fullest rank needs. Those of the state are counted; activations are estimated."""

import math
from typing import NamedTuple

from mimotrain.mimo_models.description import LOGITS_AT_ONCE
from mimotrain.mimo_models.estimates.parameters import Held, encoder_parameters, language_parameters
from mimotrain.mimo_models.settings import TransformerSettings
from mimotrain.pretrain.planning.job import Job, Layout


class Memory(NamedTuple):
    parameters: float
    gradients: float
    optimizer: float
    activations: float


def fullest_rank(job: Job, layout: Layout) -> Memory:
    ranks = {stage: [_language(job, layout, stage)] for stage in {0, min(1, layout.pp - 1), layout.pp - 1}}
    alone = []
    for name in job.config.model.encoders:
        memory, placement = _encoder(job, layout, name), layout.encoder(name).placement
        if placement == "separate":
            alone.append(memory)
        for stage, parts in ranks.items():
            if placement == "colocated" or (placement == "shared" and stage == 0):
                parts.append(memory)
    return max([*alone, *(Memory(*map(sum, zip(*parts, strict=True))) for parts in ranks.values())], key=sum)


def _language(job: Job, layout: Layout, stage: int) -> Memory:
    settings, tp, pp = job.config.model.language, layout.tp, layout.pp
    tokens = layout.micro_batch_size * job.config.data.seq_length / layout.cp
    mlps = settings.moe_router_topk if settings.num_experts else 1
    # Interleaving starts further chunks before the first backward pass.
    in_flight = min(layout.micro_batches(job), pp - stage + (layout.vpp > 1) * (pp - 1) / layout.vpp)
    layers = math.ceil(settings.num_layers / pp) * in_flight
    activations = tokens * _kept(job, layout, settings, layers, 3 * mlps) / tp
    if stage == pp - 1:
        activations += 10 * min(LOGITS_AT_ONCE, tokens * job.description.vocab_size / tp)
    held = language_parameters(job.description, tp, layout.ep, pp, layout.vpp, stage)
    return _with_state(job, held, layout.dp * layout.cp, layout.ep, activations)


def _encoder(job: Job, layout: Layout, name: str) -> Memory:
    settings, choice = job.config.model.encoders[name], layout.encoder(name)
    at_once = math.ceil(layout.micro_batch_size * layout.dp / choice.dp)
    rounds = layout.micro_batches(job)
    rounds = rounds if choice.placement == "colocated" else min(rounds, layout.pp + (choice.placement == "separate"))
    layers = 1 if settings.frozen else settings.used_layers * rounds
    # Without sequence parallelism, tp splits only about half of a block's activations.
    per_token = _kept(job, layout, settings, layers, 2) * (1 + 1 / choice.tp) / 2
    features = rounds * 3 * job.config.model.language.hidden_size * job.value_bytes
    replicas = choice.dp * (layout.cp if choice.placement == "shared" else 1)
    held = encoder_parameters(job.description, name, choice.tp)
    return _with_state(job, held, replicas, 1, at_once * settings.positions * (per_token + features))


def _kept(job: Job, layout: Layout, settings: TransformerSettings, layers: float, mlp_tensors: int) -> float:
    """Bytes per token that `layers` blocks keep for the backward pass."""
    attention = 2 * settings.head_size * (settings.num_attention_heads + settings.kv_heads)
    block = 5 * settings.hidden_size + attention + mlp_tensors * settings.ffn_size
    return job.value_bytes * (layers * 2 * settings.hidden_size + block if layout.recompute else layers * block)


def _with_state(job: Job, held: Held, replicas: int, ep: int, activations: float) -> Memory:
    """Gradients are fp32, as are Adam's two moments and, under bf16, the master weights."""
    owned = (held.trainable + held.experts * ep) / replicas
    optimizer = owned * (8 if job.value_bytes == 4 else 12)
    return Memory(sum(held) * job.value_bytes, 4 * (held.trainable + held.experts), optimizer, activations)
