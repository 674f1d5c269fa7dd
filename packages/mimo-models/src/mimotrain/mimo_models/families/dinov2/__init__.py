"""DINOv2, which interpolates its position embeddings to whatever size its processor gives."""

from types import SimpleNamespace

from ...errors import require
from ...huggingface.weight_map import VIT_RENAMES, WeightMap, weights
from ...lazy import ImageProcessor, PreTrainedConfig, PreTrainedModel, Tensor, torch, transformers
from ...standalone.items import ItemProcessor
from ..base.media import Inputs
from ..base.vision_transformer import TransformersTower
from ..base.visual_media import TransformersMedia

_USUAL_SIDE = 224
_ATTENTION = {f"attention.{part}": f"attention.attention.{part}" for part in ("query", "key", "value")}
_BLOCK = {**_ATTENTION, "attention.output": "attention.output.dense", "attention_norm": "norm1", "mlp_norm": "norm2"}
_BLOCK |= {"mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"}


class Dinov2Media(TransformersMedia):
    def default_processor(self) -> ImageProcessor:
        side, usual = self.settings.image_size, transformers.image_utils
        sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
        colours = {"image_mean": usual.IMAGENET_DEFAULT_MEAN, "image_std": usual.IMAGENET_DEFAULT_STD}
        return transformers.BitImageProcessor(**sizes, **colours)

    def item_processor(self) -> ItemProcessor:
        from .standalone import Dinov2Items

        return Dinov2Items(**self.item_fields())


class Dinov2(TransformersTower):
    name = "dinov2"
    model_types = ("dinov2",)
    media_class = Dinov2Media
    keys = TransformersTower.keys | {"keep_class_token"}
    class_token = True
    final_norm = "layernorm"
    has_hidden_dropout = True

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        require("qkv_bias", config.qkv_bias, [True])
        require("use_swiglu_ffn", config.use_swiglu_ffn, [False])
        mlp_width = config.hidden_size * config.mlp_ratio
        return super().read(SimpleNamespace(**config.to_dict() | {"intermediate_size": mlp_width}))

    def check(self) -> None:
        super().check()
        if self.settings.ffn_size % self.settings.hidden_size:
            raise ValueError("DINOv2's ffn_hidden_size must be a multiple of its hidden_size")

    def config(self, **more: object) -> PreTrainedConfig:
        settings = self.settings
        return super().config(
            mlp_ratio=settings.ffn_size // settings.hidden_size,
            hidden_dropout_prob=settings.hidden_dropout,
            attention_probs_dropout_prob=settings.attention_dropout,
            use_mask_token=False,
        )

    @property
    def weight_map(self) -> WeightMap:
        keys = weights({"patch_embedding": "embeddings.patch_embeddings.projection"}, bias=True)
        keys |= {"position_embedding": "embeddings.position_embeddings", "class_token": "embeddings.cls_token"}
        keys |= weights(_BLOCK, blocks="encoder.layer", bias=True) | weights({"final_norm": "layernorm"}, bias=True)
        keys["layers.*.attention_scale"] = "encoder.layer.*.layer_scale1.lambda1"
        keys["layers.*.mlp_scale"] = "encoder.layer.*.layer_scale2.lambda1"
        return WeightMap(
            keys,
            unused=("embeddings.mask_token",),
            constants={} if self.has_final_norm else {"layernorm.weight": 1, "layernorm.bias": 0},
            renames=VIT_RENAMES,
        )

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        return torch.ones(shape) if name.endswith("_scale") else None

    @property
    def positions(self) -> int:
        return (min(self.settings.image_size, _USUAL_SIDE) // self.settings.patch_size) ** 2 + 1

    def stem_parameters(self) -> tuple[int, int]:
        settings = self.settings  # The blocks' layer scales are counted here too.
        return (3 * settings.patch_size**2 + settings.patches + 3 + 2 * settings.used_layers) * settings.hidden_size, 0

    def saved_values(self, tp: int) -> float:
        return super().saved_values(tp) + 2 * self.settings.hidden_size  # The inputs of the two layer scales.

    def build_tower(self) -> PreTrainedModel:
        from .modeling import Dinov2Stem

        tower = super().build_tower()
        tower.embeddings = Dinov2Stem(tower.config)
        return tower

    def encode(self, tower: PreTrainedModel, inputs: Inputs, lengths: list[int]) -> Tensor:
        pixels = inputs["pixel_values"]
        return self.pool(tower(pixels).last_hidden_state, pixels.size(3) // self.settings.patch_size).flatten(0, 1)
