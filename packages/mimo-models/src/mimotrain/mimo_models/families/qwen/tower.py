"""Qwen's towers, which take an image at its own size, and a video two frames at a time."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from ...huggingface.weight_map import WeightMap, weights
from ..base.encoder import Activation, Inputs
from ..base.family import require
from ..base.media import ItemLayout, MediaSize
from ..base.processing import evenly_spaced
from ..base.transformers_tower import TransformersTower

if TYPE_CHECKING:
    from torch import Tensor

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_EPSILON = 1e-6
_FPS_OF_A_LIST = 24
"""What the processors assume of frames that come without a rate."""
_USUAL_SIDE = 32
"""In patches, for estimates that know no data."""
_BLOCK = {"attention.qkv": "attn.qkv", "attention.output": "attn.proj"}
_NORMS = {"attention_norm": "norm1", "mlp_norm": "norm2"}


class QwenTower(TransformersTower):
    """The mergers, which end transformers' module, are the projector here: they may learn while the rest is frozen."""

    any_size = True
    mrope = True
    special_tokens = (START, END, IMAGE, VIDEO)
    own_projector = "merger"
    model_class: ClassVar[str]
    gated: ClassVar[bool] = False
    """Whether the blocks have RMSNorm and SwiGLU, or LayerNorm and a plain MLP."""

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        require("in_channels", config.in_channels, [3])
        options = {key: getattr(config, key) for key in cls.config_options}
        return {
            "type": cls.name,
            "num_layers": config.depth,
            "hidden_size": config.hidden_size,
            "num_attention_heads": config.num_heads,
            "ffn_hidden_size": config.intermediate_size,
            "patch_size": config.patch_size,
            "options": {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()},
            "projector": {"type": "merger", "pool": config.spatial_merge_size, "bias": True},
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {"layernorm_epsilon": _EPSILON, "projector": {"type": "merger", "pool": 2}}

    @property
    def options(self) -> dict[str, Any]:
        """The values of `config_options`, with the published models' proportions for those that are not given."""
        return {"temporal_patch_size": 2} | self.settings.options

    def check(self) -> None:
        super().check()
        settings = self.settings
        fixed = {"layernorm_epsilon": _EPSILON, "attention_dropout": 0, "feature_layer": -1}
        for key, value in fixed.items():
            if getattr(settings, key) != value:
                raise ValueError(f"{key} is always {value} for type {self.name}. Remove it")
        if settings.head_size % 4:
            raise ValueError(f"{self.name}'s rotary embedding needs a head size that 4 divides: {settings.head_size}")
        if settings.projector.type == "merger" and not settings.projector.bias:
            raise ValueError("a merger always has biases. Remove projector.bias")
        for key, value in self.options.items():
            if not key.endswith("_indexes"):
                if not (isinstance(value, int | float) and value > 0):
                    raise ValueError(f"options.{key} is {value!r}, not a positive number")
            elif not (isinstance(value, list) and value == [n for n in range(settings.num_layers) if n in value]):
                raise ValueError(f"options.{key} must list blocks from 0 to {settings.num_layers - 1}, in order")

    # Sizes and costs.

    @property
    def has_final_norm(self) -> bool:
        return True  # It is the merger's.

    @property
    def positions(self) -> int:
        return _USUAL_SIDE**2

    @property
    def feature_size(self) -> int:
        return super().feature_size * (1 + self.deepstack_levels)

    @property
    def _patch_values(self) -> int:
        return 3 * self.options["temporal_patch_size"] * self.settings.patch_size**2

    @property
    def _block_weights(self) -> int:
        return self.settings.hidden_size * (4 * self.settings.hidden_size + (2 + self.gated) * self.settings.ffn_size)

    def flops(self, positions: int) -> float:
        side = math.isqrt(positions)
        return self._grid_flops(side, side)

    def _grid_flops(self, rows: int, columns: int) -> float:
        """Returns the FLOPs for one image, or one step of a video, of this many patches."""
        settings = self.settings
        per_patch = self._patch_values * settings.hidden_size + settings.num_layers * self._block_weights
        return 2 * rows * columns * per_patch + 4 * settings.hidden_size * self._attended_pairs(rows, columns)

    def _attended_pairs(self, rows: int, columns: int) -> int:
        """Returns the pairs of a patch and one that it attends to, in all blocks."""
        return self.settings.num_layers * (rows * columns) ** 2

    def projector_weights(self, width: int) -> int:
        if self.settings.projector.type != "merger":
            return super().projector_weights(width)
        return self.feature_size * (super().feature_size + width)

    def saved_values(self, tp: int) -> float:
        return super().saved_values(tp) + self.settings.hidden_size  # The items' attention outputs, joined.

    def parameters(self, tp: int) -> tuple[float, float]:
        width, inner = self.settings.hidden_size, self.settings.ffn_size
        vectors = 7 * width + 2 * inner if self.gated else 9 * width + inner
        stem = width * (self._patch_values + (0 if self.gated else 1 + self.settings.patches))
        return stem + self.settings.num_layers * (self._block_weights + vectors), 0

    # Media.

    def _processor_sizes(self) -> dict[str, Any]:
        sizes = {"patch_size": self.settings.patch_size, "merge_size": self.settings.projector.pool}
        return sizes | {"temporal_patch_size": self.options["temporal_patch_size"]}

    def default_processor(self) -> Any:
        import transformers

        token = (self.settings.patch_size * self.settings.projector.pool) ** 2
        colours = {} if self.gated else {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        size = {"shortest_edge": 4 * token, "longest_edge": 1280 * token}
        return transformers.Qwen2VLImageProcessor(**self._processor_sizes(), **colours, size=size)

    def load_video_processor(self, source: str | None) -> Any:
        import transformers

        kind = transformers.Qwen2VLVideoProcessor if self.gated else transformers.Qwen3VLVideoProcessor
        return kind.from_pretrained(source) if source else kind(**self._processor_sizes())

    def video_options(self, given: dict[str, Any]) -> dict[str, Any]:
        # The processors take a rate or a number, and Qwen2.5-VL's heeds neither unless it is told to sample.
        return {"do_sample_frames": True, "fps": None} | given if given.keys() & {"fps", "num_frames"} else given

    def _grid(self, processor: Any, size: MediaSize, frames: int = 0) -> tuple[int, int]:
        """Returns the rows and columns of patches. The processor itself resizes, but a batch of no items."""
        import torch

        for key, ours in self._processor_sizes().items():
            if getattr(processor, key) != ours:
                raise ValueError(f"the processor's {key} is {getattr(processor, key)}, but the tower's is {ours}")
        patch, sides = self.settings.patch_size, (size.height, size.width)
        options = {"factor": patch * processor.merge_size}
        if frames:
            options["temporal_factor"] = processor.temporal_patch_size
            options["cap_pixels_per_frame"] = processor.cap_pixels_per_frame
        if processor.do_resize:
            empty = torch.empty(0, frames or 1, 3, *sides, dtype=torch.uint8)
            sides = processor.resize(empty, processor.size, processor.resample, **options).shape[-2:]
        if any(side % options["factor"] for side in sides):
            raise ValueError(f"without do_resize, its sides must be multiples of {options['factor']}")
        return sides[0] // patch, sides[1] // patch

    def _layout(self, rows: int, columns: int, times: Sequence[int]) -> ItemLayout:
        """Returns the placeholders of a grid of patches at each of these positions in time."""
        import numpy as np

        pool = self.settings.projector.pool
        positions = np.stack(np.meshgrid(times, range(rows // pool), range(columns // pool), indexing="ij"))
        return ItemLayout(
            positions[0].size, len(times) * self._grid_flops(rows, columns), positions=positions.reshape(3, -1)
        )

    def layout(self, processor: Any, size: MediaSize) -> ItemLayout:
        layout = self._layout(*self._grid(processor, size), [0])
        return replace(layout, text=START + IMAGE * layout.count + END, placeholder=IMAGE)

    def video_layout(self, processor: Any, video_processor: Any, size: MediaSize) -> ItemLayout:
        from transformers.video_utils import VideoMetadata

        step, frames = video_processor.temporal_patch_size, list(range(size.frames))
        if not size.fps:
            frames = evenly_spaced(size.frames, video_processor.num_frames or video_processor.max_frames)
        elif video_processor.do_sample_frames and size.frames >= step:
            rate = {"num_frames": video_processor.num_frames, "fps": video_processor.fps}
            frames = video_processor.sample_frames(VideoMetadata(size.frames, size.fps), **rate).tolist()
        frames += frames[-1:] * (step - len(frames))
        grid = self._grid(video_processor, size, len(frames))
        fps = size.fps or _FPS_OF_A_LIST
        steps = [(frames[at], frames[min(at + step, len(frames)) - 1]) for at in range(0, len(frames), step)]
        seconds = [(first / fps + last / fps) / 2 for first, last in steps]
        layout = self._timed_layout(*grid, seconds, step / (len(frames) / size.frames * fps))
        return replace(layout, placeholder=VIDEO, frames=frames)

    def _timed_layout(self, rows: int, columns: int, seconds: list[float], interval: float) -> ItemLayout:
        """Returns a video's layout, given the time of each of its steps, and the mean time from one to the next."""
        layout = self._layout(rows, columns, [0] * len(seconds))
        step = START + VIDEO * (layout.count // len(seconds)) + END
        return replace(layout, text="".join(f"<{time:.1f} seconds>{step}" for time in seconds))

    def prepare(self, processor: Any, item: Any) -> "dict[str, Tensor]":
        batch = self.process(processor, item)
        return {"pixel_values": batch["pixel_values"], "grid_thw": batch["image_grid_thw"]}

    def prepare_video(self, processor: Any, video_processor: Any, frames: list[Any]) -> "dict[str, Tensor]":
        batch = self.process_video(video_processor, frames)
        return {"pixel_values": batch["pixel_values_videos"], "grid_thw": batch["video_grid_thw"]}

    def split_items(self, inputs: Inputs, lengths: list[int]) -> "list[dict[str, Tensor]]":
        pixels = inputs["pixel_values"].split(inputs["grid_thw"].prod(1).tolist())
        return [{"pixel_values": x, "grid_thw": grid[None]} for x, grid in zip(pixels, inputs["grid_thw"], strict=True)]

    # Modules.

    def config(self, **more: Any) -> Any:
        import transformers

        settings = self.settings
        values = {
            "model_type": self.model_types[0],
            "depth": settings.num_layers,
            "hidden_size": settings.hidden_size,
            "num_heads": settings.num_attention_heads,
            "intermediate_size": settings.ffn_size,
            "patch_size": settings.patch_size,
            "spatial_merge_size": settings.projector.pool,
        }
        return transformers.AutoConfig.for_model(**values | self.options | more)

    def build_with_projector(self, width: int) -> Any:
        module = importlib.import_module(f"transformers.models.{self.name}.modeling_{self.name}")
        return getattr(module, self.model_class)._from_config(self.config(out_hidden_size=width))

    def build_exported(self) -> Any:
        import torch

        from .merger import Join

        tower = self.build_with_projector(1)
        tower.merger = Join(self.settings.projector.pool**2)
        if hasattr(tower, "deepstack_merger_list"):
            tower.deepstack_merger_list = torch.nn.ModuleList(tower.merger for _ in tower.deepstack_merger_list)
        return tower

    def build_tower(self) -> Any:
        from .modeling import LinearStem, RaggedAttention

        tower = super().build_tower()
        tower.patch_embed.proj = LinearStem(tower.patch_embed.proj)
        for block in tower.blocks:
            block.attn = RaggedAttention(block.attn)
        return tower

    def build_projector(self, width: int) -> Any:
        from .merger import Mergers

        sizes = self.settings.hidden_size, self.settings.projector.pool**2, width
        return Mergers(*sizes, levels=self.deepstack_levels, rms_norm=self.gated, eps=_EPSILON)

    def encode(self, tower: Any, inputs: Inputs, lengths: list[int]) -> "Tensor":
        import torch
        from transformers.vision_utils import get_vision_position_ids

        pixels, grids = inputs["pixel_values"], inputs["grid_thw"]
        # The tower would work these out wherever `grids` is: beside its weights, it would wait for the device.
        positions = get_vision_position_ids(grids, self.settings.projector.pool).to(pixels.device, non_blocking=True)
        output = tower(pixels, grids, position_ids=positions, **self._tables(tower, grids, pixels.device))
        levels = output.deepstack_features if self.deepstack_levels else []
        return torch.cat([output.pooler_output, *levels], dim=1) if levels else output.pooler_output

    def _tables(self, tower: Any, grids: "Tensor", device: Any) -> "dict[str, Tensor]":
        """Returns the further arguments of the tower that follow from the items' sizes."""
        raise NotImplementedError


class Qwen25VLTower(QwenTower):
    name = "qwen2_5_vl"
    model_types = ("qwen2_5_vl_vision",)
    model_class = "Qwen2_5_VisionTransformerPretrainedModel"
    keys = frozenset({"patch_size", "options"})
    config_options = ("temporal_patch_size", "tokens_per_second", "window_size", "fullatt_block_indexes")
    gated = True

    def saved_values(self, tp: int) -> float:
        # transformers' RMSNorm keeps its input in fp32 and one more copy, and its gated MLP both of its factors.
        return super().saved_values(tp) + 4 * self.settings.hidden_size + 2 * self.settings.ffn_size

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        require("hidden_act", config.hidden_act, ["silu"])
        return super().read(config)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return super().defaults() | {"patch_size": 14}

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

    @property
    def _window(self) -> int:
        """The side of a window of attention, in patches."""
        pool = self.settings.projector.pool
        return int(self.options["window_size"] // self.settings.patch_size // pool * pool)

    def _attended_pairs(self, rows: int, columns: int) -> int:
        window, full = self._window, len(self.options["fullatt_block_indexes"])
        in_windows = math.prod(side // window * window**2 + (side % window) ** 2 for side in (rows, columns))
        return full * (rows * columns) ** 2 + (self.settings.num_layers - full) * in_windows

    def _timed_layout(self, rows: int, columns: int, seconds: list[float], interval: float) -> ItemLayout:
        import numpy as np

        # In fp32, as transformers does, since the result is rounded down.
        times = np.arange(len(seconds), dtype=np.float32) * (np.float32(interval) * self.options["tokens_per_second"])
        layout = self._layout(rows, columns, times.astype(int).tolist())
        return replace(layout, text=START + VIDEO * layout.count + END)

    def _tables(self, tower: Any, grids: "Tensor", device: Any) -> "dict[str, Tensor]":
        from transformers.vision_utils import get_vision_window_index

        order, bounds = get_vision_window_index(grids, tower.spatial_merge_size, tower.window_size, tower.patch_size)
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
    config_options: ClassVar[tuple[str, ...]] = ("temporal_patch_size",)
    activation = "gelu_pytorch_tanh"

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        require("hidden_act", config.hidden_act, get_args(Activation))
        side = math.isqrt(config.num_position_embeddings) * config.patch_size
        return super().read(config) | {"activation": config.hidden_act, "image_size": side}

    def config(self, **more: Any) -> Any:
        settings = self.settings
        return super().config(
            hidden_act=settings.derived["activation"], num_position_embeddings=settings.patches, **more
        )

    def _tables(self, tower: Any, grids: "Tensor", device: Any) -> "dict[str, Tensor]":
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights

        rows, shares = get_vision_interpolation_indices_and_weights(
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
        return len(self.options["deepstack_visual_indexes"]) * (self.settings.projector.type == "merger")
