"""Gives a language model's linear layers their adapters, and those their logical names."""

from functools import partial
from typing import Any

from ..families.base.lora import LORA_A, LORA_B
from ..layers.lora import Adapter
from .pieces import Piece


def add_adapters(chunk: Any) -> None:
    """Freezes a chunk, and adds the adapters that its settings ask for, to it and to its `pieces`."""
    lora, tp, adapted = chunk.settings.lora, chunk.pg_collection.tp, chunk.settings.adapted_layers
    chunk.requires_grad_(False)
    for key, pieces in list(chunk.pieces.items()):
        if not (layer := _layer_of(pieces[0]) if pieces else None) or not key.endswith(".weight"):
            continue
        # A rank may hold no row of a part, as when ranks outnumber key heads, and must still have that part's A.
        fused = _FUSED.get(key.split(".")[-2], ())
        names = [f"{layer.rpartition('.')[0]}.{part}" for part in fused] or [layer]
        parts = {name: [piece for piece in pieces if _layer_of(piece) == name] for name in names if name in adapted}
        if not parts:
            continue
        linear, rows = (
            chunk.get_submodule(key.removesuffix(".weight")),
            [[p.rows for p in own] for own in parts.values()],
        )
        linear.adapter = Adapter(linear.weight, rows, lora.rank, lora.scale, tp, chunk.config.sequence_parallel)
        linear.forward = partial(linear.adapter, layer=linear.forward)
        middle, inputs = slice(0, lora.rank), pieces[0].box[1]
        chunk.pieces[key.replace(".weight", ".adapter.a")] = [
            Piece(
                f"language.{name}{LORA_A}",
                (lora.rank, adapted[name][1]),
                (middle, inputs),
                slice(place * lora.rank, (place + 1) * lora.rank),
            )
            for place, name in enumerate(parts)
        ]
        chunk.pieces[key.replace(".weight", ".adapter.b")] = [
            Piece(f"language.{name}{LORA_B}", (adapted[name][0], lora.rank), (piece.box[0], middle), piece.rows)
            for name, own in parts.items()
            for piece in own
        ]


def _layer_of(piece: Piece) -> str:
    return piece.name.removeprefix("language.").removesuffix(".weight")


_FUSED = {
    "linear_qkv": ("query", "key", "value"),
    "linear_fc1": ("gate", "up"),
    "in_proj": ("gate", "qkv", "beta", "decay"),
}
"""The parts of megatron-core's fused layers."""
