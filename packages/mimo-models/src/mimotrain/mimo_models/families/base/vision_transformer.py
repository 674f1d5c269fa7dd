"""What vision transformers share."""

import math
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from ...errors import ModelError
from ...huggingface.weight_map import WeightMap, weights
from .encoder import Activation, EncoderFamily, Inputs
from .family import require
from .media import ItemLayout, MediaSize
from .settings import read_sizes, write_sizes

if TYPE_CHECKING:
    from torch import Tensor

ATTENTION = {f"attention.{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value")}
ATTENTION["attention.output"] = "self_attn.out_proj"
_BLOCK = {**ATTENTION, "attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"}
_BLOCK |= {"mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"}
# The PIL forms of transformers' processors, because those on torchvision round differently.
_PROCESSORS = {"clip": "CLIPImageProcessorPil", "siglip": "SiglipImageProcessorPil", "llava": "LlavaImageProcessorPil"}


class VisionTransformer(EncoderFamily):
    """An encoder of images in patches. Unless it is `replicated`, they are squares of one size."""

    modality = "image"
    keys = frozenset({"image_size", "patch_size", "pad_to_square"})
    class_token: ClassVar[bool] = False
    """Whether a class token precedes the patches. The stem then ends in a norm, and has no bias."""

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        require("activation", config.hidden_act, get_args(Activation))
        require("num_channels", config.num_channels, [3])
        return {
            **read_sizes(config),
            "type": cls.name,
            "activation": config.hidden_act,
            "layernorm_epsilon": config.layer_norm_eps,
            "image_size": config.image_size,
            "patch_size": config.patch_size,
        }

    def config(self, **more: Any) -> Any:
        import transformers

        settings = self.settings
        return transformers.AutoConfig.for_model(
            self.model_types[0],
            **write_sizes(settings) | {"num_hidden_layers": settings.used_layers},
            hidden_act=settings.derived["activation"],
            layer_norm_eps=settings.layernorm_epsilon,
            image_size=settings.image_size,
            patch_size=settings.patch_size,
            **more,
        )

    @property
    def weight_map(self) -> WeightMap:
        keys = weights({"patch_embedding": "embeddings.patch_embedding"}, bias=not self.class_token)
        keys["position_embedding"] = "embeddings.position_embedding.weight"
        if self.class_token:
            keys |= {"class_token": "embeddings.class_embedding", **weights({"input_norm": "pre_layrnorm"}, bias=True)}
        if self.has_final_norm:
            keys |= weights({"final_norm": "post_layernorm"}, bias=True)
        return WeightMap(
            keys | weights(_BLOCK, blocks="encoder.layers", bias=True),
            # All of these follow the feature layer, or are not weights.
            unused=("post_layernorm.*", "head.*", "visual_projection.*", "embeddings.position_ids"),
            constants={} if self.has_final_norm else {"post_layernorm.weight": 1, "post_layernorm.bias": 0},
        )

    @property
    def positions(self) -> int:
        return self.settings.patches + self.class_token

    @property
    def dropped_tokens(self) -> int:
        """The tokens at the start of an image that are not projected."""
        return int(self.class_token and not self.settings.keep_class_token)

    def tokens(self, rows: int, columns: int) -> int:
        """Returns the placeholders of a grid of patches."""
        pool = self.settings.projector.pool
        return math.ceil(rows / pool) * math.ceil(columns / pool) + self.settings.keep_class_token

    def layout(self, processor: Any, size: MediaSize) -> ItemLayout:
        return ItemLayout(self.settings.image_tokens, self.flops(self.positions))

    def unit_tokens(self, inputs: Inputs) -> list[int]:
        units, _, *sides = inputs["pixel_values"].shape
        return [self.tokens(*(side // self.settings.patch_size for side in sides))] * units

    def pool(self, hidden: "Tensor", columns: int | None = None) -> "Tensor":
        from ...layers.pooling import pool_grid

        settings, tokens = self.settings, hidden[:, self.dropped_tokens :]
        if settings.keep_class_token:
            return tokens
        columns = columns or settings.image_size // settings.patch_size
        return pool_grid(tokens.unflatten(1, (-1, columns)), settings.projector.pool)

    def build_stem(self) -> Any:
        from ...layers.patch_embedding import PatchEmbedding

        settings = self.settings
        sizes = settings.image_size, settings.patch_size, settings.hidden_size
        return PatchEmbedding(*sizes, class_token=self.class_token, eps=settings.layernorm_epsilon)

    def stem_flops(self, positions: int) -> int:
        return 2 * (positions - self.class_token) * self.settings.hidden_size * 3 * self.settings.patch_size**2

    def stem_parameters(self) -> tuple[int, int]:
        vectors = 3 * self.settings.patch_size**2 + self.positions + (3 if self.class_token else 1)
        return vectors * self.settings.hidden_size, 0

    def default_processor(self) -> Any:
        raise NotImplementedError

    def load_processor(self, source: str | None) -> Any:
        import transformers

        processor = self._pretrained_processor(source) if source else self.default_processor()
        if not self.settings.pad_to_square:
            return processor
        values = {key: value for key, value in processor.to_dict().items() if key != "image_processor_type"}
        return transformers.LlavaImageProcessorPil(**{"do_center_crop": False} | values | {"do_pad": True})

    def _pretrained_processor(self, source: str) -> Any:
        import transformers
        from transformers.image_processing_base import ImageProcessingMixin

        values, _ = ImageProcessingMixin.get_image_processor_dict(source)
        kind = values.get("image_processor_type") or values.get("feature_extractor_type") or self.name
        family = kind.lower().partition("imageprocessor")[0].removesuffix("featureextractor")
        if family not in _PROCESSORS:
            raise ModelError(f"{source} has the image processor {kind}, which is not implemented here.")
        return getattr(transformers, _PROCESSORS[family]).from_pretrained(source)

    def prepare(self, processor: Any, item: Any) -> dict[str, "Tensor"]:
        # Left to guess, the processor takes the height of an image 1 or 3 pixels high for its channels.
        pixels = processor(item, return_tensors="pt", input_data_format="channels_last")["pixel_values"]
        if pixels.shape[2:] != (side := self.settings.image_size, side):
            raise ModelError(
                f"the image processor of {self.settings.from_pretrained or self.name} gives {tuple(pixels.shape[2:])} "
                f"pixels, but its model takes {side} x {side}."
            )
        return {"pixel_values": pixels}
