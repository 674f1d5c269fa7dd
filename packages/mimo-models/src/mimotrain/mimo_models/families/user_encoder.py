"""An encoder of the user's own. docs/encoders.md describes what its class must have."""

import functools
import json
import math
from dataclasses import dataclass, field
from typing import Any

from ..errors import ModelError
from ..huggingface.weight_map import WeightMap
from ..lazy import Array, Module, Tensor, torch
from ..parameters.buffers import Buffers, set_buffers
from ..standalone.items import ItemLayout, ItemProcessor, MediaSize
from .base import user_code
from .base.encoder_settings import NO_SIZES, EncoderSettings
from .base.media import Inputs, ItemTensors, MediaProcessor, split_by_units
from .base.towers import ReplicatedTower
from .base.visual_media import VisualMedia

_USED_KEYS = {"type", "from_pretrained", "options", "video_processor", "frozen", "projector", "init_method_std"}
_USUAL_SIDE = 224


@dataclass(frozen=True, eq=False)
class TowerState:
    """What makes an instance without weights the same as a run's tower: its seed, and any checkpoint's buffers."""

    seed: int = 0
    buffers: Buffers = field(default_factory=dict)


class UserImages(VisualMedia):
    family: "UserEncoder"
    any_size = True

    def item_processor(self) -> ItemProcessor:
        from ..standalone.own_classes import OwnImages

        return OwnImages(**self.item_fields(), example=self.family.example)

    def layout(self, size: MediaSize) -> ItemLayout:
        if self.settings.projector.pool > 1 and isinstance(self.family.example.count(size.height, size.width), int):
            raise ModelError(f"projector.pool needs {self.settings.type}.count to return rows and columns.")
        return super().layout(size)


class UserAudio(MediaProcessor[Array]):
    family: "UserEncoder"
    modality = "audio"
    any_size = True

    def __init__(self, family: "UserEncoder") -> None:
        super().__init__(family)
        self.sampling_rate = family.example.sampling_rate

    def item_processor(self) -> ItemProcessor[Array]:
        from ..standalone.own_classes import OwnAudio

        pool = self.settings.projector.pool
        return OwnAudio(pool=pool, sampling_rate=self.sampling_rate, example=self.family.example)


class UserEncoder(ReplicatedTower):
    """The user's class is both tower and processor."""

    name = user_code.CLASS_FORM
    keys = frozenset({"options"})
    weight_map = WeightMap({})  # transformers has none of its weights.
    state = TowerState()

    def check(self) -> None:
        if self.settings.lora:
            raise ValueError(
                "lora does not work with your own class. Remove it. The class may hold adapters of its own, since a "
                "parameter that does not require a gradient is not trained"
            )
        for key, declared in EncoderSettings.model_fields.items():
            if key not in _USED_KEYS and getattr(self.settings, key) != NO_SIZES.get(key, declared.default):
                raise ValueError(f"{key} does nothing for your own class, which takes `options`. Remove it")

    @property
    def example(self) -> Any:
        """An instance without weights."""
        name, options = self.settings.type, json.dumps(self.settings.options)
        return _without_weights(user_code.load_class(name), name, options, self.state)

    @property
    def media_class(self) -> type[MediaProcessor]:
        return UserAudio if self.example.modality == "audio" else UserImages

    @property
    def feature_size(self) -> int:
        return self.example.width * self.pooled_tokens

    @property
    def code_digest(self) -> str:
        return user_code.source_digest(self.settings.type)

    @property
    def positions(self) -> int:
        from ..standalone.own_classes import grid_of

        size = [self.example.sampling_rate] if self.example.modality == "audio" else [_USUAL_SIDE] * 2
        return math.prod(grid_of(self.example, *size))

    def flops(self, positions: int) -> float:
        return 2 * sum(self.parameters(1)) * positions  # As if each token met each weight once.

    def parameters(self, tp: int) -> tuple[float, float]:
        sizes = [(weight.numel(), weight.requires_grad) for weight in self.example.parameters()]
        return sum(size for size, learns in sizes if learns), sum(size for size, learns in sizes if not learns)

    def matrix_weights(self, tp: int) -> float:
        from ..parameters.plain_modules import hidden_matrices

        learning = ((key, weight) for key, weight in self.example.named_parameters() if weight.requires_grad)
        return sum(weight.numel() for key, weight in learning if hidden_matrices(self.example, key))

    def split_items(self, inputs: Inputs, lengths: list[int]) -> list[ItemTensors]:
        from ..standalone.own_classes import ROWS

        placeholders = [self.placeholders(*grid) for grid in inputs[ROWS][:, :2].tolist()]
        items = split_by_units({ROWS: inputs[ROWS]}, placeholders, lengths)
        for column, key in enumerate((key for key in inputs if key != ROWS), start=2):
            parts = inputs[key].split([int(item[ROWS][:, column].sum()) for item in items])
            items = [item | {key: part} for item, part in zip(items, parts, strict=True)]
        return [{key: item[key] for key in inputs} for item in items]

    def build_tower(self, seed: int = 0) -> Module:
        return user_code.construct(self.settings.type, (), self.settings.options, seed)

    def logical_names(self, tower: Module) -> dict[str, str]:
        return {key: f"tower.{key}" for key, _ in tower.named_parameters()}

    def encode(self, tower: Module, inputs: Inputs, lengths: list[int]) -> Tensor:
        from ..standalone.own_classes import ROWS, pool_units

        grids, pool = inputs[ROWS][:, :2].tolist(), self.settings.projector.pool
        counts, device = [rows * columns for rows, columns in grids], next(tower.parameters()).device
        rows = tower({key: x.to(device, non_blocking=True) for key, x in inputs.items() if key != ROWS}, counts)
        wanted = (sum(counts), tower.width)
        if rows.shape != wanted:
            raise ModelError(
                f"{self.settings.type} returned {tuple(rows.shape)}, but `count` and `width` make it {wanted}."
            )
        return pool_units(rows, grids, pool, str(tower.modality))


@functools.lru_cache(maxsize=32)
def _without_weights(kind: object, name: str, options: str, state: TowerState) -> Module:
    """Returns an instance for sizing and preparing items, whose parameters take no memory. `kind` keys the cache."""
    from ..standalone.own_classes import without_weights

    module = user_code.construct(name, (), json.loads(options), state.seed)
    set_buffers(module, state.buffers, torch.device("cpu"))
    needed = ["modality", "width", "count", "prepare"]
    if getattr(module, "modality", None) == "audio":
        needed.append("sampling_rate")
    if missing := [member for member in needed if not hasattr(module, member)]:
        raise ModelError(f"{name} lacks {', '.join(missing)}, which an encoder needs.")
    if module.modality not in ("image", "audio") or not list(module.parameters()):
        raise ModelError(f"{name} must have parameters, and the modality 'image' or 'audio'.")
    return without_weights(module)
