"""The `model` section of a config: one description for every layout."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

Probability = Annotated[float, Field(ge=0, lt=1)]
Architecture = Literal["llama", "mistral", "qwen2", "qwen3"]
Activation = Literal["quick_gelu", "gelu", "gelu_pytorch_tanh"]


class ModelError(ValueError):
    """A model that cannot be built as described."""


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class TransformerSettings(_Settings):
    """What language models and encoders have in common."""

    from_pretrained: Annotated[str, Field(min_length=1)] | None = None
    """A Hugging Face name or folder, which gives the weights and every size that is left out."""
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

    @model_validator(mode="before")
    @classmethod
    def _take_sizes(cls, values: Any) -> Any:
        """Settings that have their sizes, as saved ones do, are read without the model that they name."""
        source = values.get("from_pretrained") if isinstance(values, dict) else None
        required = (name for name, field in cls.model_fields.items() if field.is_required())
        if not source or not isinstance(source, str) or all(name in values for name in required):
            return values
        from .huggingface import reading

        return (reading.encoder_values if "projector" in cls.model_fields else reading.language_values)(source) | values

    @model_validator(mode="after")
    def _check_dropout(self) -> Self:
        if self.frozen and (self.hidden_dropout or self.attention_dropout):
            raise ValueError("a frozen module runs without dropout. Remove hidden_dropout and attention_dropout")
        return self

    @property
    def derived(self) -> dict[str, Any]:
        """The values that keys with a default of None stand for."""
        return {"ffn_hidden_size": self.ffn_size, "kv_channels": self.head_size, "num_query_groups": self.kv_heads}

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


class RopeScaling(_Settings):
    """Stretches the rotary embedding. The keys are transformers'."""

    rope_type: Literal["linear", "llama3"]
    """All frequencies alike, or only the low ones."""
    factor: Annotated[float, Field(ge=1)]
    """How much slower they turn."""
    low_freq_factor: PositiveFloat | None = None
    """For llama3."""
    high_freq_factor: PositiveFloat | None = None
    """For llama3."""
    original_max_position_embeddings: PositiveInt | None = None
    """For llama3."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = [self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings]
        if self.rope_type == "llama3" and not all(given):
            raise ValueError("llama3 needs low_freq_factor, high_freq_factor and original_max_position_embeddings")
        return self


class LanguageSettings(TransformerSettings):
    """A Llama-style language model: RMSNorm, SwiGLU, RoPE and grouped-query attention."""

    architecture: Architecture = "llama"
    """qwen2 adds biases to queries, keys and values, and qwen3 norms to queries and keys. An export keeps the name."""
    num_query_groups: PositiveInt | None = None
    """Key and value heads. Default: num_attention_heads."""
    kv_channels: PositiveInt | None = None
    """Size of one head. Default: hidden_size / num_attention_heads."""
    rotary_base: PositiveFloat = 10000.0
    """Base of the rotary position embedding."""
    rope_scaling: RopeScaling | None = None
    """Stretches the rotary embedding."""
    sliding_window: PositiveInt | None = None
    """A pretrained model's attention window. Attention is always full here, so data.seq_length must fit in it."""
    max_position_embeddings: PositiveInt | None = None
    """The context length that an export states. Default: data.seq_length."""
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
    activation: Activation | None = None
    """In the MLPs. Default: the type's own."""
    image_size: PositiveInt = 224
    """Side of the square that images are resized to, in pixels."""
    patch_size: PositiveInt = 16
    """Side of a patch, in pixels. Each patch becomes one token."""
    keep_class_token: bool = False
    """Project CLIP's class token too, which is LLaVA's cls_patch."""
    pad_to_square: bool = False
    """Pad an image with the mean colour before resizing it, so that none of it is cropped or stretched."""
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
    def positions(self) -> int:
        """The tokens that the blocks see for one item."""
        return self.max_source_positions if self.modality == "audio" else self.patches + (self.type == "clip")

    @property
    def image_tokens(self) -> int:
        return self.patches + self.keep_class_token

    @property
    def derived(self) -> dict[str, Any]:
        usual = {"clip": "quick_gelu", "siglip": "gelu_pytorch_tanh", "whisper": "gelu"}[self.type]
        return super().derived | {"activation": self.activation or usual}

    @property
    def used_layers(self) -> int:
        """Blocks up to the feature layer. Later ones are never built."""
        return self.feature_layer % (self.num_layers + 1)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        _ = self.head_size
        audio = self.modality == "audio"
        unused = ["image_size", "patch_size", "pad_to_square"] if audio else ["num_mel_bins", "max_source_positions"]
        for name in unused + ["keep_class_token"] * (self.type != "clip"):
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

    from_pretrained: Annotated[str, Field(min_length=1)] | None = None
    """A whole LLaVA checkpoint. Short for the from_pretrained of both language and encoders.image."""
    language: LanguageSettings
    """The language model."""
    encoders: dict[str, EncoderSettings] = {}
    """Encoders, under names of your choice. None gives a text model."""

    @model_validator(mode="before")
    @classmethod
    def _share_source(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("from_pretrained")):
            return values

        def sourced(module: Any) -> Any:
            return {"from_pretrained": values["from_pretrained"]} | module if isinstance(module, dict) else module

        encoders = values.get("encoders") or {}
        if isinstance(encoders, dict):
            encoders = encoders | {"image": sourced(encoders.get("image") or {})}
        return values | {"language": sourced(values.get("language") or {}), "encoders": encoders}

    def module(self, name: str) -> LanguageSettings | EncoderSettings:
        return self.language if name == "language" else self.encoders[name]

    def split_sizes(self, name: str) -> dict[str, int]:
        """The sizes that tensor parallelism splits in the module called `name`, by their keys."""
        module = self.module(name)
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
