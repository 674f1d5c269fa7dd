"""The `model` section of a config: one description for every layout."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

Probability = Annotated[float, Field(ge=0, lt=1)]


class ModelError(ValueError):
    """A model that cannot be built as described."""


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class TransformerSettings(_Settings):
    """What language models and encoders have in common."""

    num_layers: PositiveInt
    """Transformer blocks."""
    hidden_size: PositiveInt
    """Width of the residual stream."""
    num_attention_heads: PositiveInt
    """Query heads."""
    ffn_hidden_size: PositiveInt | None = None
    """Width inside the MLP. Default: 4 x hidden_size."""
    layernorm_epsilon: PositiveFloat = 1e-5
    """Epsilon of the norms."""
    hidden_dropout: Probability = 0.0
    """Dropout on the residual branches."""
    attention_dropout: Probability = 0.0
    """Dropout on the attention weights."""
    init_method_std: PositiveFloat = 0.02
    """Standard deviation of the initial weights."""
    frozen: bool = False
    """Keep the weights as they are. A frozen module runs without dropout."""

    @property
    def ffn_size(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size

    @property
    def head_size(self) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} is not a multiple of num_attention_heads {self.num_attention_heads}"
            )
        return self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads


class LanguageSettings(TransformerSettings):
    """A Llama-style language model: RMSNorm, SwiGLU, RoPE and grouped-query attention."""

    num_query_groups: PositiveInt | None = None
    """Key and value heads. Default: num_attention_heads."""
    kv_channels: PositiveInt | None = None
    """Size of one head. Default: hidden_size / num_attention_heads."""
    rotary_base: PositiveFloat = 10000.0
    """Base of the rotary position embedding."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding that take part in the loss. Default: the tokenizer's size."""
    make_vocab_size_divisible_by: PositiveInt = 128
    """Each rank's share of the embedding is padded to a multiple of this. Padding never affects a result."""
    share_embeddings_and_output_weights: bool = True
    """Use the embedding as the output layer."""
    num_experts: Annotated[int, Field(ge=2)] | None = None
    """Replaces each MLP with this many experts, each of ffn_hidden_size."""
    moe_router_topk: PositiveInt = 2
    """Experts that each token visits."""
    moe_aux_loss_coeff: Annotated[float, Field(ge=0)] = 0.0
    """Weight of the load-balancing loss. It is taken per micro-batch, so above 0 the result depends on the layout."""

    @property
    def head_size(self) -> int:
        return self.kv_channels or super().head_size

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"num_attention_heads {self.num_attention_heads} is not a multiple of num_query_groups {self.kv_heads}"
            )
        if not self.num_experts and (self.moe_router_topk != 2 or self.moe_aux_loss_coeff):
            raise ValueError("moe_router_topk and moe_aux_loss_coeff do nothing without num_experts")
        if self.num_experts and self.moe_router_topk > self.num_experts:
            raise ValueError(f"moe_router_topk {self.moe_router_topk} is more than num_experts {self.num_experts}")
        if self.head_size % 2:
            raise ValueError(
                f"rotary embeddings need an even head size, but it is {self.head_size}. "
                "Change hidden_size, num_attention_heads or kv_channels"
            )
        return self


class ProjectorSettings(_Settings):
    """Maps an encoder's features to the language model's width."""

    type: Literal["linear", "mlp"] = "mlp"
    """One linear layer, or two with a GELU between them."""
    frozen: bool = False
    """Keep the weights as they are."""


class EncoderSettings(TransformerSettings):
    """An encoder and its projector."""

    type: Literal["clip", "siglip", "whisper"]
    """The architecture, which also gives the modality."""
    image_size: PositiveInt = 224
    """Side of the square that images are resized to, in pixels."""
    patch_size: PositiveInt = 16
    """Side of a patch, in pixels. Each patch becomes one token."""
    num_mel_bins: PositiveInt = 80
    """Frequency bands of Whisper's spectrogram."""
    max_source_positions: Annotated[int, Field(ge=2)] = 1500
    """Whisper's window, in tokens of 20 ms. Every clip is padded to it, and a longer one is a bad record."""
    feature_layer: int = -1
    """The hidden state that is projected, counted as in transformers: -1 follows the last block, -2 the one before."""
    projector: ProjectorSettings = ProjectorSettings()
    """The projector."""

    @property
    def modality(self) -> Literal["image", "audio"]:
        return "audio" if self.type == "whisper" else "image"

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def used_layers(self) -> int:
        """Blocks up to the feature layer. Later ones are never built."""
        return self.feature_layer % (self.num_layers + 1)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        _ = self.head_size
        audio = self.modality == "audio"
        for name in ("image_size", "patch_size") if audio else ("num_mel_bins", "max_source_positions"):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does nothing for type {self.type}. Remove it")
        if audio and self.hidden_size % 2:
            raise ValueError(f"Whisper's position embeddings need an even hidden_size, not {self.hidden_size}")
        if self.patch_size > self.image_size:
            raise ValueError(f"patch_size {self.patch_size} is larger than image_size {self.image_size}")
        if not 1 <= abs(self.feature_layer) <= self.num_layers:
            raise ValueError(
                f"feature_layer {self.feature_layer} names no block: use 1 to {self.num_layers}, "
                f"or -1 to -{self.num_layers}"
            )
        return self


class ModelSettings(_Settings):
    """A language model and any number of encoders."""

    language: LanguageSettings
    """The language model."""
    encoders: dict[str, EncoderSettings] = {}
    """Encoders, under names of your choice. None gives a text model."""

    def split_sizes(self, name: str) -> dict[str, int]:
        """The sizes that tensor parallelism splits in the module called `name`, by their keys."""
        module: TransformerSettings = self.language if name == "language" else self.encoders[name]
        key = "model.language" if name == "language" else f"model.encoders.{name}"
        sizes = {f"{key}.num_attention_heads": module.num_attention_heads, f"{key}.ffn_hidden_size": module.ffn_size}
        sizes[f"{key}'s key and value width"] = 2 * module.kv_heads * module.head_size
        if name != "language":
            sizes[f"{key}.projector's width, model.language.hidden_size"] = self.language.hidden_size
        return sizes

    @model_validator(mode="after")
    def _check_modules(self) -> Self:
        for name in self.encoders:
            if name == "language" or not name.replace("-", "_").isidentifier():
                raise ValueError(f"an encoder cannot be named {name!r}: use letters, digits, _ and -, not 'language'")
        if self.language.frozen and all(e.frozen and e.projector.frozen for e in self.encoders.values()):
            raise ValueError("every module is frozen, so there is nothing to train")
        return self
