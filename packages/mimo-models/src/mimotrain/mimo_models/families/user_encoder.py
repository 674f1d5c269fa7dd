"""An encoder of the user's own. docs/encoders.md describes what its class must have."""

import functools
import json
from typing import TYPE_CHECKING, Any

from ..errors import ModelError
from .base import user_code
from .base.encoder import NO_SIZES, EncoderFamily, EncoderSettings, Inputs
from .base.media import ItemLayout, MediaSize

if TYPE_CHECKING:
    from torch import Tensor

_ROWS = "_rows"
"""An input of ours, [units, 2 + tensors]: each unit's grid of tokens, and its rows in each of the user's tensors."""
_USED = {"type", "options", "video_processor", "frozen", "projector", "init_method_std"}
_USUAL_SIDE = 224


class UserEncoder(EncoderFamily):
    name = user_code.CLASS_FORM
    keys = frozenset({"options"})
    replicated = True
    any_size = True

    def check(self) -> None:
        for key, field in EncoderSettings.model_fields.items():
            if key not in _USED and getattr(self.settings, key) != NO_SIZES.get(key, field.default):
                raise ValueError(f"{key} does nothing for your own class, which takes `options`. Remove it")

    @property
    def _example(self) -> Any:
        return _without_weights(
            user_code.load_class(self.settings.type), self.settings.type, json.dumps(self.settings.options)
        )

    @property
    def modality(self) -> Any:  # type: ignore[override]
        return self._example.modality

    @property
    def sampling_rate(self) -> int | None:  # type: ignore[override]
        return self._example.sampling_rate if self.modality == "audio" else None

    @property
    def feature_size(self) -> int:
        return self._example.width * self.settings.projector.pool ** (2 if self.modality == "image" else 1)

    @property
    def code_digest(self) -> str:
        return user_code.source_digest(self.settings.type)

    @property
    def positions(self) -> int:
        rows, columns = self._grid(*[self.sampling_rate] if self.sampling_rate else [_USUAL_SIDE] * 2)
        return rows * columns

    def flops(self, positions: int) -> float:
        return 2 * sum(self.parameters(1)) * positions  # As if each token met each weight once.

    def parameters(self, tp: int) -> tuple[float, float]:
        sizes = [(weight.numel(), weight.requires_grad) for weight in self._example.parameters()]
        return sum(size for size, learns in sizes if learns), sum(size for size, learns in sizes if not learns)

    def load_processor(self, source: str | None) -> None:
        return None

    def _grid(self, *size: int) -> tuple[int, int]:
        """Returns the rows and columns of tokens. Tokens that form no grid are one row."""
        shape = self._example.count(*size)
        if isinstance(shape, int) and self.modality == "image" and self.settings.projector.pool > 1:
            raise ModelError(f"projector.pool needs {self.settings.type}.count to return rows and columns.")
        rows, columns = (1, shape) if isinstance(shape, int) else shape
        if rows * columns < 1:
            raise ValueError(f"{self.settings.type}.count gives it no tokens")
        return rows, columns

    def _pooled(self, rows: int, columns: int) -> int:
        return -(-rows // self.settings.projector.pool) * -(-columns // self.settings.projector.pool)

    def layout(self, processor: Any, size: MediaSize) -> ItemLayout:
        rows, columns = self._grid(size.samples) if self.sampling_rate else self._grid(size.height, size.width)
        return ItemLayout(self._pooled(rows, columns), self.flops(rows * columns))

    def prepare(self, processor: Any, item: Any) -> "dict[str, Tensor]":
        import torch

        grid = self._grid(len(item)) if self.sampling_rate else self._grid(item.height, item.width)
        tensors = dict(self._example.prepare(item))
        return tensors | {_ROWS: torch.tensor([[*grid, *map(len, tensors.values())]])}

    def unit_tokens(self, inputs: Inputs) -> list[int]:
        return [self._pooled(*grid) for grid in inputs[_ROWS][:, :2].tolist()]

    def split_items(self, inputs: Inputs, lengths: list[int]) -> "list[dict[str, Tensor]]":
        items = super().split_items({_ROWS: inputs[_ROWS]}, lengths)
        for column, key in enumerate((key for key in inputs if key != _ROWS), start=2):
            parts = inputs[key].split([int(item[_ROWS][:, column].sum()) for item in items])
            items = [item | {key: part} for item, part in zip(items, parts, strict=True)]
        return [{key: item[key] for key in inputs} for item in items]

    def build_tower(self) -> Any:
        return user_code.construct(self.settings.type, (), self.settings.options)

    def logical_names(self, tower: Any) -> dict[str, str]:
        return {key: f"tower.{key}" for key, _ in tower.named_parameters()}

    def encode(self, tower: Any, inputs: Inputs, lengths: list[int]) -> "Tensor":
        import torch

        from ..layers.pooling import pool_grid, pool_sequence

        grids, pool = inputs[_ROWS][:, :2].tolist(), self.settings.projector.pool
        counts, device = [rows * columns for rows, columns in grids], next(tower.parameters()).device
        rows = tower({key: x.to(device, non_blocking=True) for key, x in inputs.items() if key != _ROWS}, counts)
        if rows.shape != (wanted := (sum(counts), tower.width)):
            raise ModelError(
                f"{self.settings.type} returned {tuple(rows.shape)}, but `count` and `width` make it {wanted}."
            )
        if pool == 1:
            return rows
        if self.sampling_rate:
            return torch.cat([pool_sequence(unit[None], pool)[0] for unit in rows.split(counts)])
        units = zip(rows.split(counts), grids, strict=True)
        return torch.cat([pool_grid(unit.unflatten(0, grid)[None], pool)[0] for unit, grid in units])


@functools.cache
def _without_weights(kind: type, name: str, options: str) -> Any:
    """Returns an instance for sizing and preparing items, whose parameters take no memory."""
    import torch

    with torch.random.fork_rng(devices=[]):
        module = user_code.construct(name, (), json.loads(options))
    needed = [
        "modality",
        "width",
        "count",
        "prepare",
        *["sampling_rate"] * (getattr(module, "modality", "") == "audio"),
    ]
    if missing := [member for member in needed if not hasattr(module, member)]:
        raise ModelError(f"{name} lacks {', '.join(missing)}, which an encoder needs.")
    if module.modality not in ("image", "audio") or not list(module.parameters()):
        raise ModelError(f"{name} must have parameters, and the modality 'image' or 'audio'.")
    for parameter in module.parameters():
        parameter.data = parameter.new_zeros(()).expand_as(parameter)
    return module
