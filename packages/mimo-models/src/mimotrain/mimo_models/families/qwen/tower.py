"""Qwen's towers."""

import math
import pkgutil
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, get_args

from ...errors import require
from ...huggingface.weight_map import WeightMap, weights
from ...lazy import (
    Device,
    Module,
    PreTrainedConfig,
    PreTrainedModel,
    Tensor,
    initialization,
    torch,
    transformers,
    vision_utils,
)
from ...module_settings import SIZES, read_sizes, write_sizes
from ...parameters.tensors import Shape
from ..base.encoder import Activation
from ..base.media import Inputs, ItemTensors
from ..base.towers import PublishedEncoder, TowerWithProjector
from .media import Qwen25Media, QwenMedia

_EPSILON = 1e-6
_SIZES = SIZES | {"num_layers": "depth", "num_attention_heads": "num_heads", "patch_size": "patch_size"}
_BLOCK = {"attention.qkv": "attn.qkv", "attention.output": "attn.proj"}
_NORMS = {"attention_norm": "norm1", "mlp_norm": "norm2"}


class QwenTower(PublishedEncoder, TowerWithProjector):
    """The mergers, which end transformers' module, are the projector here: they may learn while the rest is frozen."""

    keys = frozenset({"patch_size", "options"})
    media_class = QwenMedia
    projector_type = "merger"
    defaults: ClassVar = {"layernorm_epsilon": _EPSILON, "projector": {"type": "merger", "pool": 2}}
    positions = 32 * 32  # For estimates that know no data.
    has_final_norm = False  # It is the merger's.
    model_class: ClassVar[str]
    config_options: ClassVar[tuple[str, ...]] = ("temporal_patch_size",)
    """The values of transformers' config that our settings have no key for, and keep in `options`."""

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        require("in_channels", config.in_channels, [3])
        options = {key: getattr(config, key) for key in cls.config_options}
        return {
            "type": cls.name,
            **read_sizes(config, _SIZES),
            "options": {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()},
            "projector": {"type": "merger", "pool": config.spatial_merge_size, "bias": True},
        }

    @property
    def options(self) -> dict[str, Any]:
        """The values of `config_options`, with the published models' proportions for those that are not given."""
        return {"temporal_patch_size": 2} | self.settings.options

    def check(self) -> None:
        super().check()
        settings = self.settings
        if unknown := settings.options.keys() - self.config_options:
            takes = list(self.config_options)
            raise ValueError(f"options.{min(unknown)} does nothing for type {self.name}, which takes {takes}")
        fixed = {"layernorm_epsilon": _EPSILON, "hidden_dropout": 0, "attention_dropout": 0, "feature_layer": -1}
        for key, value in fixed.items():
            if getattr(settings, key) != value:
                raise ValueError(f"{key} is always {value} for type {self.name}. Remove it")
        if settings.head_size % 4:
            raise ValueError(f"{self.name}'s rotary embedding needs a head size that 4 divides: {settings.head_size}")
        if self.uses_own_projector and not settings.projector.bias:
            raise ValueError("a merger always has biases. Remove projector.bias")
        for key, value in self.options.items():
            if key.endswith("_indexes"):
                if not (isinstance(value, list) and value == [n for n in range(settings.num_layers) if n in value]):
                    raise ValueError(f"options.{key} must list blocks from 0 to {settings.num_layers - 1}, in order")
            elif not (isinstance(value, int | float) and value > 0):
                raise ValueError(f"options.{key} is {value!r}, not a positive number")

    # Sizes and costs.

    @property
    def feature_size(self) -> int:
        return super().feature_size * (1 + self.deepstack_levels)

    @property
    def block_layers(self) -> dict[str, Shape]:
        width, apart = self.settings.hidden_size, {"attention.query", "attention.key", "attention.value"}
        others = {name: shape for name, shape in super().block_layers.items() if name not in apart}
        return {"attention.qkv": (3 * width, width), **others}

    @property
    def _stem_weights(self) -> int:
        return 3 * self.options["temporal_patch_size"] * self.settings.patch_size**2 * self.settings.hidden_size

    def stem_flops(self, positions: int) -> int:
        return 2 * positions * self._stem_weights

    def flops(self, positions: int) -> float:
        side = math.isqrt(positions)
        return self.grid_flops(side, side)

    def grid_flops(self, rows: int, columns: int) -> float:
        """Returns the FLOPs for one image, or one step of a video, of this many patches."""
        blocks = self.block_flops(self.settings.num_layers * rows * columns, self._attended_pairs(rows, columns))
        return self.stem_flops(rows * columns) + blocks

    def _attended_pairs(self, rows: int, columns: int) -> int:
        """Returns the pairs of a patch and one that it attends to, in all blocks."""
        return self.settings.num_layers * (rows * columns) ** 2

    def projector_weights(self, width: int) -> int:
        if not self.uses_own_projector:
            return super().projector_weights(width)
        return self.feature_size * (super().feature_size + width)

    def saved_values(self, tp: int) -> float:
        return super().saved_values(tp) + self.settings.hidden_size  # The items' attention outputs, joined.

    # Modules.

    def split_items(self, inputs: Inputs, lengths: list[int]) -> list[ItemTensors]:
        pixels = inputs["pixel_values"].split(inputs["grid_thw"].prod(1).tolist())
        return [{"pixel_values": x, "grid_thw": grid[None]} for x, grid in zip(pixels, inputs["grid_thw"], strict=True)]

    def config(self, **more: object) -> PreTrainedConfig:
        values = {"model_type": self.model_types[0], "spatial_merge_size": self.settings.projector.pool}
        return transformers.AutoConfig.for_model(**values | write_sizes(self.settings, _SIZES) | self.options | more)

    @property
    def _class_name(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}:{self.model_class}"

    def build_with_projector(self, width: int) -> PreTrainedModel:
        return pkgutil.resolve_name(self._class_name)._from_config(self.config(out_hidden_size=width))

    def build_exported(self) -> PreTrainedModel:
        from .standalone import remove_mergers

        remove_mergers(tower := self.build_with_projector(1))
        return tower

    def standalone_tower(self, width: int) -> partial:
        from .standalone import GridTower

        config = self.config(out_hidden_size=width)
        return partial(GridTower, class_name=self._class_name, config=config, mergers=self.uses_own_projector)

    def build_tower(self) -> PreTrainedModel:
        from .modeling import LinearStem, RaggedAttention

        with initialization.no_init_weights():
            tower = self.build_exported()
        tower.patch_embed.proj = LinearStem(tower.patch_embed.proj)
        for block in tower.blocks:
            block.attn = RaggedAttention(block.attn)
        return tower

    def build_projector(self, width: int) -> Module:
        from .modeling import Mergers

        sizes = self.settings.hidden_size, self.pooled_tokens, width
        return Mergers(*sizes, levels=self.deepstack_levels, rms_norm=self.gated, eps=_EPSILON)

    def encode(self, tower: PreTrainedModel, inputs: Inputs, lengths: list[int]) -> Tensor:
        pixels, grids = inputs["pixel_values"], inputs["grid_thw"]
        # The tower would work these out wherever `grids` is: beside its weights, it would wait for the device.
        positions = vision_utils.get_vision_position_ids(grids, self.settings.projector.pool)
        positions = positions.to(pixels.device, non_blocking=True)
        output = tower(pixels, grids, position_ids=positions, **self._size_arguments(tower, grids, pixels.device))
        if self.deepstack_levels:
            return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)
        return output.pooler_output

    @abstractmethod
    def _size_arguments(self, tower: PreTrainedModel, grids: Tensor, device: Device) -> Inputs:
        """Returns the further arguments of the tower that follow from the items' sizes."""


class Qwen25VLTower(QwenTower):
    name = "qwen2_5_vl"
    gated = True
    model_types = ("qwen2_5_vl_vision",)
    model_class = "Qwen2_5_VisionTransformerPretrainedModel"
    media_class = Qwen25Media
    defaults: ClassVar = QwenTower.defaults | {"patch_size": 14}
    config_options = ("temporal_patch_size", "tokens_per_second", "window_size", "fullatt_block_indexes")

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        require("hidden_act", config.hidden_act, ["silu"])
        return super().read(config)

    @property
    def options(self) -> dict[str, Any]:
        layers = self.settings.num_layers
        full = [block for block in range(layers) if block % 8 == 7 or block == layers - 1]
        usual = {"tokens_per_second": 2, "window_size": 8 * self.settings.patch_size, "fullatt_block_indexes": full}
        return usual | super().options

    def check(self) -> None:
        super().check()
        if self.settings.activation:
            raise ValueError(f"activation does nothing for type {self.name}, which has SwiGLU. Remove it")
        if self._window < 1:
            raise ValueError("options.window_size is less than patch_size x projector.pool")

    def stem_parameters(self) -> tuple[int, int]:
        return self._stem_weights, 0

    def saved_values(self, tp: int) -> float:
        # transformers' RMSNorm keeps its input in fp32 and one more copy, and its gated MLP the activated gate.
        return super().saved_values(tp) + 4 * self.settings.hidden_size + self.settings.ffn_size

    @property
    def _window(self) -> int:
        """The side of a window of attention, in patches."""
        pool = self.settings.projector.pool
        return int(self.options["window_size"] // self.settings.patch_size // pool * pool)

    def _attended_pairs(self, rows: int, columns: int) -> int:
        window, full = self._window, len(self.options["fullatt_block_indexes"])
        in_windows = math.prod(side // window * window**2 + (side % window) ** 2 for side in (rows, columns))
        return full * (rows * columns) ** 2 + (self.settings.num_layers - full) * in_windows

    def _size_arguments(self, tower: PreTrainedModel, grids: Tensor, device: Device) -> Inputs:
        sizes = tower.spatial_merge_size, tower.window_size, tower.patch_size
        order, bounds = vision_utils.get_vision_window_index(grids, *sizes)
        return {"window_index": order.to(device, non_blocking=True), "cu_window_seqlens": bounds}

    @property
    def weight_map(self) -> WeightMap:
        mlp = {f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
        keys = weights({"patch_embedding": "patch_embed.proj", "projector.input_norm": "merger.ln_q"})
        keys |= weights({"projector.up": "merger.mlp.0", "projector.down": "merger.mlp.2"}, bias=True)
        keys |= weights(_BLOCK | mlp, blocks="blocks", bias=True) | weights(_NORMS, blocks="blocks")
        return WeightMap(keys, unused=("merger.mlp.[02].*",))


class Qwen35Tower(QwenTower):
    """`image_size` is the side of the square that the position embeddings were learnt for."""

    name = "qwen3_5"
    model_types = ("qwen3_5_vision", "qwen3_5_moe_vision")
    model_class = "Qwen3_5VisionModel"
    keys = QwenTower.keys | {"image_size"}
    activation = "gelu_pytorch_tanh"

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        require("hidden_act", config.hidden_act, get_args(Activation))
        side = math.isqrt(config.num_position_embeddings) * config.patch_size
        return super().read(config) | {"activation": config.hidden_act, "image_size": side}

    def stem_parameters(self) -> tuple[int, int]:
        return self._stem_weights + (1 + self.settings.patches) * self.settings.hidden_size, 0  # A bias, and positions.

    def config(self, **more: object) -> PreTrainedConfig:
        settings = self.settings
        return super().config(
            hidden_act=settings.derived["activation"], num_position_embeddings=settings.patches, **more
        )

    def _size_arguments(self, tower: PreTrainedModel, grids: Tensor, device: Device) -> Inputs:
        rows, shares = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        return {
            "interp_indices": rows.to(device, non_blocking=True),
            "interp_weights": shares.to(device, non_blocking=True),
        }

    @property
    def weight_map(self) -> WeightMap:
        merger = {"input_norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
        modules = {"patch_embedding": "patch_embed.proj"}
        for ours, theirs in {"projector": "merger", "projector.levels.*": "deepstack_merger_list.*"}.items():
            modules |= {f"{ours}.{name}": f"{theirs}.{key}" for name, key in merger.items()}
        block = _BLOCK | _NORMS | {"mlp.up": "mlp.linear_fc1", "mlp.down": "mlp.linear_fc2"}
        keys = weights(modules, bias=True) | weights(block, blocks="blocks", bias=True)
        return WeightMap(keys | {"position_embedding": "pos_embed.weight"})


class Qwen3VLTower(Qwen35Tower):
    """With deepstack: some blocks' outputs go through mergers of their own, to the language model's first blocks."""

    name = "qwen3_vl"
    model_types = ("qwen3_vl_vision", "qwen3_vl_moe_vision")
    model_class = "Qwen3VLVisionModel"
    config_options = ("temporal_patch_size", "deepstack_visual_indexes")

    @property
    def options(self) -> dict[str, Any]:
        quarters = {self.settings.num_layers * quarter // 4 - 1 for quarter in (1, 2, 3)} - {-1}
        return {"deepstack_visual_indexes": sorted(quarters)} | super().options

    @property
    def deepstack_levels(self) -> int:
        return len(self.options["deepstack_visual_indexes"]) if self.uses_own_projector else 0
