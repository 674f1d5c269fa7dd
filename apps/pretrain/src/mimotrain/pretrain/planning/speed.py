"""A rough model of a step's time: good for ranking layouts, not for promising a figure."""

import math
from collections.abc import Iterable

from mimotrain.mimo_models import encoder_parameters, language_parameters, recomputed_layers
from mimotrain.pgroups import ordered_axes
from mimotrain.pretrain.planning.job import Job, Layout
from mimotrain.pretrain.planning.tiles import Tiles

_BEST_SHARE_OF_PEAK = 0.6
_SMALL_MATRIX = 256
"""The rows or columns at which a matrix product runs at half of its best rate."""
_FORWARD_SHARE = 0.5
"""Of a frozen language model's two passes, each of which has one product with each weight."""
_HIDDEN_BY_OVERLAP = 0.5
_FSDP_NOT_HIDDEN = 0.2
"""Of the shorter of an FSDP's computing and exchanging, the share that does not overlap with the other."""
_LAUNCH_S = 1.2e-3
"""The host's time to launch one layer's forward and backward kernels, which no layout divides."""
_LATENCY_S = 2e-5
"""The latency of one collective."""
_COLLECTIVES = {"tp": 8, "cp": 2, "ep": 4}
"""Those of one layer's two passes, for each axis that is split."""


def speed(job: Job, layout: Layout) -> tuple[float, float]:
    """Returns a step's seconds, from its computation, its pipeline bubble and its exchanges, and that bubble."""
    seconds, bubble = _passes(job, layout, job.config.model.encoders)
    if job.frozen:
        # DPO's reference shares the features of a frozen tower, unless an FSDP splits it.
        towers = job.config.model.encoders.items()
        run = [name for name, each in towers if job.teacher or layout.uses_fsdp or not each.frozen]
        seconds += _passes(job.frozen, layout.for_frozen(job.frozen), run, _FORWARD_SHARE)[0]
    return seconds + (_orthogonalising(job, layout) if job.uses_muon else 0), bubble


def _orthogonalising(job: Job, layout: Layout) -> float:
    """Returns Muon's seconds for the language model, whose matrices all of its ranks share out."""
    settings, counts = job.config.model.language, language_parameters(job.description, 1, 1, 1, 1, 0)
    side = settings.lora.rank if settings.lora else settings.hidden_size
    weights = (counts.trainable + counts.experts) / (layout.tp * layout.cp * layout.dp * layout.pp)
    # Five iterations, each of two products and a smaller third. Each weight's update travels there and back.
    exchange = 2 * job.value_bytes / _bandwidth(job, layout, "dp") if job.ranks > 1 else 0
    return weights * (25 * side / _matmul_rate(job, side, side) + exchange)


def _passes(job: Job, layout: Layout, encoders: Iterable[str], share: float = 1) -> tuple[float, float]:
    """Returns the same for one model, with these of its encoders and this share of its language model's passes."""
    tiles = Tiles(job, layout, job.virtual) if job.virtual else None
    count, stage_s = layout.micro_batches(job), [share * each for each in _language_stages(job, layout, tiles)]
    beside_s, outside_s = 0.0, tiles.step_s() if tiles else 0.0
    for name in encoders:
        seconds, placement = _encoder_seconds(job, layout, name, tiles), layout.encoder(name).placement
        if placement == "shared":
            stage_s[0] += seconds
        elif placement == "separate":
            beside_s = max(beside_s, seconds)
        else:
            outside_s += count * seconds
    if layout.uses_fsdp:
        computing, exchanging = stage_s[0], share * _fsdp_exchange(job, layout)
        return count * (max(computing, exchanging) + _FSDP_NOT_HIDDEN * min(computing, exchanging)), 0.0
    busy = count * max(*stage_s, beside_s)
    idle = busy / count * (layout.pp - 1) / layout.vpp + beside_s
    return busy + idle + outside_s + _gradient_exchange(job, layout), idle / (busy + idle)


def _language_stages(job: Job, layout: Layout, tiles: Tiles | None) -> list[float]:
    """Returns one micro-batch's seconds on the first stage and on the last."""
    settings, tp, cp, size = job.config.model.language, layout.tp, layout.cp, layout.row_samples(job)
    tokens, layers = size * job.samples.tokens / cp, math.ceil(settings.num_layers / layout.pp)
    rate = _matmul_rate(job, tokens, settings.hidden_size / tp) * tp * cp
    row = tokens * settings.hidden_size * job.value_bytes
    keys = 2 * tokens * settings.kv_heads * settings.head_size * job.value_bytes / tp
    # With tiles, every tp rank has the whole row, and gathers what is saved of it. Keys get their whole gradient.
    tp_rows, cp_keys, sent = (6 + 6 * tiles.mlp_rows, 3, row) if tiles else (8, 2, row / tp)
    exchanges = tp_rows * row * (tp - 1) / tp / _bandwidth(job, layout, "tp")
    exchanges += cp_keys * keys * (cp - 1) / _bandwidth(job, layout, "cp")
    exchanges += 4 * settings.moe_router_topk * sent * (1 - 1 / layout.ep) / _bandwidth(job, layout, "ep")
    exchanges += _LATENCY_S * sum(_COLLECTIVES.get(axis, 0) for axis in layout.splits())
    flops = size * job.flops.language(job.samples.tokens, 0) / settings.num_layers
    if tiles:
        block = max(_LAUNCH_S, tiles.layer_launch_s(), _tiled_layer(job, tiles, flops / tp / cp) + exchanges)
        block += tiles.routed_share * tiles.blocks * _LATENCY_S  # The host waits for each block's routing.
    else:
        block = max(_LAUNCH_S, flops / rate + exchanges)
    recomputed = recomputed_layers(layers, layout.recompute, layout.recompute_layers)
    body = (layers + recomputed / 3) * block
    if layout.pp > 1:
        body += 2 * layout.vpp * sent / _bandwidth(job, layout, "pp")
    last = body + size * job.samples.tokens * job.samples.target_share * job.flops.per_target / rate
    last += tiles.output_s() if tiles else 0.0
    return [last] if layout.pp == 1 else [body, last]


def _tiled_layer(job: Job, tiles: Tiles, flops: float) -> float:
    """Returns the device's seconds for a rank's `flops` of the mean layer, in products of one tile each."""
    settings = job.config.model.language
    columns = settings.hidden_size / tiles.virtual.slices["language"]
    expert = 3 * settings.hidden_size * settings.expert_size / tiles.layout.tp
    rows = tiles.routed_share * tiles.blocks * tiles.block_tokens * settings.moe_router_topk
    routed = (3 if settings.trains_own_weights else 2) * 2 * expert * rows
    seconds = (flops - routed) / _matmul_rate(job, tiles.block_tokens, columns)
    return seconds + routed / _matmul_rate(job, tiles.expert_rows, columns) + tiles.layer_memory_s()


def _encoder_seconds(job: Job, layout: Layout, name: str, tiles: Tiles | None) -> float:
    """Returns an encoder's seconds for the items of one micro-batch of every language replica."""
    settings, choice = job.config.model.encoders[name], layout.encoder(name)
    if not (items := layout.units_at_once(job, name)):
        return 0.0
    tokens, passes = items * settings.positions, 1 if settings.frozen else 2
    flops = job.flops.encoder(name, [settings.positions]) * items
    sent = 4 * passes * settings.used_layers * tokens * settings.hidden_size * job.value_bytes * (1 - 1 / choice.tp)
    rows, slices = settings.positions if tiles else tokens, job.slices(name) or choice.tp
    seconds, launch = flops / choice.tp / _matmul_rate(job, rows, settings.hidden_size / slices), _LAUNCH_S
    if tiles:  # Each item has passes of its own.
        seconds += items * tiles.item_memory_s(name)
        launch = items * max(launch, tiles.encoder_layer_launch_s(name))
    seconds += sent / job.gpu.node_gbps / 1e9
    seconds = max(seconds, settings.used_layers * launch * passes / 2)
    if choice.placement != "shared":
        features = tokens * job.config.model.language.hidden_size * job.value_bytes
        seconds += 2 * features / _link_bandwidth(job, job.ranks)
    return seconds / choice.pp * (4 / 3 if layout.recompute and not settings.frozen else 1)


def _gradient_exchange(job: Job, layout: Layout) -> float:
    """Returns the seconds to reduce the gradients in fp32 or fp64, and to gather the updated weights."""
    counts = language_parameters(job.description, layout.tp, layout.ep, layout.pp, 1, 0)
    replicas, sum_bytes = layout.dp * layout.cp, 8 if job.virtual else 4
    values = counts.trainable * (1 - 1 / replicas) + counts.experts * (1 - layout.ep / replicas)
    seconds = values * (sum_bytes * _HIDDEN_BY_OVERLAP + job.value_bytes) / _bandwidth(job, layout, "dp")
    for name in job.config.model.encoders:
        choice = layout.encoder(name)
        values = encoder_parameters(job.description, name, choice.tp).trainable * (1 - 1 / choice.dp)
        seconds += values * (sum_bytes + job.value_bytes) / _link_bandwidth(job, job.ranks)
    return seconds


def _fsdp_exchange(job: Job, layout: Layout) -> float:
    """Returns one micro-batch's seconds to gather the weights, once in each pass, and to reduce the gradients."""
    counts = [language_parameters(job.description, layout.tp, layout.ep, 1, 1, 0)]
    counts += [encoder_parameters(job.description, name, layout.tp) for name in job.config.model.encoders]
    sent = sum(2 * job.value_bytes * sum(count) + 4 * (count.trainable + count.experts) for count in counts)
    return sent * (1 - 1 / (layout.dp * layout.cp)) / _bandwidth(job, layout, "dp")


def _matmul_rate(job: Job, rows: float, columns: float) -> float:
    """Returns the FLOPs per second of a matrix product of this size."""
    return job.gpu.tflops * 1e12 * _BEST_SHARE_OF_PEAK / (1 + _SMALL_MATRIX / rows + _SMALL_MATRIX / columns)


def _bandwidth(job: Job, layout: Layout, axis: str) -> float:
    """Returns the bytes per second within a group along `axis`."""
    axes = ordered_axes(layout.order)
    spanned = ["tp", "ep"] if axis == "ep" else [other for other in axes[: axes.index(axis) + 1] if other != "ep"]
    return _link_bandwidth(job, math.prod(getattr(layout, other) for other in spanned))


def _link_bandwidth(job: Job, span: int) -> float:
    """Returns the bytes per second within a group that lies among `span` consecutive ranks."""
    inside = job.ranks <= job.ranks_per_node or job.ranks_per_node % span == 0
    return 1e9 * (job.gpu.node_gbps if inside else job.gpu.network_gbps)
