"""The project's own parameter names, and where each rank's tensors lie in them.

A logical parameter is the same under every layout: unsplit, unpadded, and with megatron-core's fused tensors
(query, key and value; gate and up) taken apart.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

_RENAMES = [
    (r"^embedding\.word_embeddings", "embedding"),
    (r"^output_layer", "output"),
    (r"^decoder\.final_norm", "final_norm"),
    (r"^stem\.norm", "input_norm"),
    (r"^stem\.", ""),
    (r"^projector\.encoder\.(?=weight|bias)", "projector.linear."),
    (r"^projector\.encoder", "projector"),
    (r"\.input_layernorm", ".attention_norm"),
    (r"\.pre_mlp_layernorm", ".mlp_norm"),
    (r"\.q_layernorm", ".query_norm"),
    (r"\.k_layernorm", ".key_norm"),
    (r"\.self_attention\.out_proj", ".linear_attention.output"),
    (r"\.self_attention\.(?=in_proj|conv|A_log|dt_bias|output_norm)", ".linear_attention."),
    (r"\.self_attention", ".attention"),
    (r"\.shared_experts\.gate_weight", ".shared_expert_gate.weight"),
    (r"\.shared_experts", ".shared_expert"),
    (r"\.linear_proj", ".output"),
    (r"\.linear_fc2", ".down"),
]


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a rank's tensor, which form one box of a logical parameter."""

    name: str
    shape: tuple[int, ...]
    """Of the whole logical parameter."""
    box: tuple[slice, ...]
    """The part of it that these rows hold."""
    rows: slice
    """The rows of the rank's tensor."""


def pieces_of(module: Any, prefix: str) -> dict[str, list[Piece]]:
    """Returns the pieces that each parameter holds, by its name in `module`, which must not be wrapped yet."""
    pieces, unsplit = {}, getattr(module, "logical_names", {})
    for key, parameter in module.named_parameters():
        if key in unsplit:
            box = tuple(slice(0, size) for size in parameter.shape)
            pieces[key] = [Piece(f"{prefix}.{unsplit[key]}", tuple(parameter.shape), box, box[0])]
            continue
        name = f"{prefix}.{_logical_name(module, key)}"
        if ".experts." in key:
            experts = module.get_submodule(key.partition(".experts.")[0]).local_expert_indices
            pieces[key] = list(_expert_pieces(module, name, parameter, experts))
        else:
            pieces[key] = list(_pieces(module, name, parameter, parameter.shape, module.pg_collection.tp))
    return pieces


def _logical_name(module: Any, name: str) -> str:
    if name == "output_layer.weight" and module.share_embeddings_and_output_weights:
        return "embedding.weight"
    if layer := re.match(r"decoder\.layers\.(\d+)\.", name):
        name = f"layers.{module.block_of(int(layer[1]))}.{name[layer.end() :]}"
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _expert_pieces(module: Any, name: str, parameter: Tensor, experts: list[int]) -> Iterator[Piece]:
    """Yields the pieces of a parameter that holds the weights of the rank's `experts`, one below the other."""
    rows = len(parameter) // len(experts)
    for place, expert in enumerate(experts):
        own_name, shape = name.replace(".experts.", f".experts.{expert}."), (rows, parameter.size(1))
        for piece in _pieces(module, own_name, parameter, shape, module.pg_collection.expt_tp):
            yield replace(piece, rows=slice(place * rows + piece.rows.start, place * rows + piece.rows.stop))


def _pieces(module: Any, name: str, parameter: Tensor, held_shape: tuple[int, ...], group: Any) -> Iterator[Piece]:
    split = getattr(parameter, "tensor_model_parallel", False)
    axis = parameter.partition_dim if split else 0  # type: ignore[attr-defined]
    rank, ranks = (group.rank(), group.size()) if split else (0, 1)

    def piece(name: str, total: int, start: int, count: int, first_row: int = 0) -> Piece:
        """Returns the piece of `count` indices from `start` along the split axis, which has `total` in all."""
        shape, box = list(held_shape), [slice(0, size) for size in held_shape]
        shape[axis], box[axis] = total, slice(start, start + count)
        return Piece(name, tuple(shape), tuple(box), slice(first_row, first_row + box[0].stop - box[0].start))

    held = held_shape[axis]
    first = rank * held
    if ".linear_qkv." in name:
        # Rows run group by group: the group's query heads, then its key head, then its value head.
        settings, row = module.settings, 0
        queries = settings.num_attention_heads * (1 + module.config.attention_output_gate)
        sizes = {"query": queries // settings.kv_heads, "key": 1, "value": 1}
        for index in range(settings.kv_heads):
            for part, heads in sizes.items():
                size = heads * settings.head_size
                start, stop = max(row, first), min(row + size, first + held)
                if start < stop:
                    logical = name.replace("linear_qkv", part)
                    offset = index * size + start - row
                    yield piece(logical, size * settings.kv_heads, offset, stop - start, start - first)
                row += size
    elif name.endswith((".in_proj.weight", ".conv_weight")):
        # A gated delta net's tensors hold this rank's heads of one section after the other.
        sizes, layer, row = module.settings.delta_net, name.rpartition(".linear_attention.")[0], 0
        qkv, heads = [sizes.key_width, sizes.key_width, sizes.value_width], [sizes.linear_num_value_heads]
        projections = {"gate": [sizes.value_width], "qkv": qkv, "beta": heads, "decay": heads}
        for part, sections in (projections if ".in_proj." in name else {"conv": qkv}).items():
            for index, size in enumerate(sections):
                start = sum(sections[:index]) + rank * size // ranks
                yield piece(f"{layer}.linear_attention.{part}.weight", sum(sections), start, size // ranks, row)
                row += size // ranks
    elif ".linear_fc1." in name:
        parts = ["gate", "up"] if module.config.gated_linear_unit else ["up"]
        size = held // len(parts)
        for index, part in enumerate(parts):
            yield piece(name.replace("linear_fc1", part), size * ranks, rank * size, size, index * size)
    elif name in ("language.embedding.weight", "language.output.weight"):
        if first < module.real_vocab_size:
            yield piece(name, module.real_vocab_size, first, min(held, module.real_vocab_size - first))
    else:
        yield piece(name, held * ranks, first, held)
