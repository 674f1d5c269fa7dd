"""A language model's settings, and what its family declares."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ...huggingface.weight_map import WeightMap, weights
from .family import ModuleFamily, require
from .settings import Settings, TransformerSettings, read_sizes, write_sizes
from .whole import WholeFamily


class RopeScaling(Settings):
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
    """The `model.language` section of a config."""

    architecture: str = "llama"
    """The model's family. docs/pretrained.md lists them."""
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
    """The context length that an export states, if it is more than data.seq_length."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding that take part in the loss. Default: the tokenizer's size. A pretrained model's grows to
    that size."""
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

    @field_validator("architecture")
    @classmethod
    def _check_architecture(cls, name: str) -> str:
        return LanguageFamily.check_name(name)

    @classmethod
    def _read(cls, config: Any) -> dict[str, Any]:
        families, wholes = LanguageFamily.by_model_type(), WholeFamily.by_model_type()
        require("model_type", config.model_type, sorted({*families, *wholes}))
        text = config.text_config if config.model_type in wholes else config
        require("model_type", text.model_type, sorted(families))
        tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
        return families[text.model_type].read(text) | {"share_embeddings_and_output_weights": tied}

    def _free_keys(self, pretrained: dict[str, Any]) -> set[str]:
        grows = self.vocab_size is not None and self.vocab_size > pretrained["vocab_size"]
        return {"max_position_embeddings", *["vocab_size"] * grows}

    @property
    def family(self) -> "LanguageFamily":
        return LanguageFamily.registry[self.architecture](self)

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
        self.family.check()
        return self


class LanguageFamily(ModuleFamily[LanguageSettings]):
    """A decoder of pre-norm blocks with RMSNorm, RoPE and SwiGLU. A subclass says how it departs from Llama's."""

    registry: ClassVar[dict[str, type["LanguageFamily"]]] = {}
    qkv_bias: ClassVar[bool] = False
    """Whether queries, keys and values have biases."""
    qk_norm: ClassVar[bool] = False
    """Whether each query and key head is normalised."""

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        require("hidden_act", config.hidden_act, ["silu"])
        for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
            require(key, bool(getattr(config, key, False)), [False])
        rope = dict(config.rope_parameters)
        require("rope_type", rope["rope_type"], ["default", "linear", "llama3"])
        require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
        scaling = {key: rope[key] for key in RopeScaling.model_fields if key in rope}
        windowed = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
        return {
            **read_sizes(config),
            "architecture": cls.name,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            "layernorm_epsilon": config.rms_norm_eps,
            "rotary_base": rope["rope_theta"],
            "rope_scaling": RopeScaling(**scaling) if rope["rope_type"] != "default" else None,
            "sliding_window": getattr(config, "sliding_window", None) if windowed else None,
            "max_position_embeddings": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
        }

    @property
    def exports(self) -> bool:
        """Whether a class in transformers computes this model."""
        return not self.settings.num_experts

    def config(self, **more: Any) -> Any:
        """Returns transformers' config for this model. `more` holds what the tokenizer and the data decide."""
        import transformers

        return transformers.AutoConfig.for_model(**more | self.config_values())

    def config_values(self) -> dict[str, Any]:
        settings = self.settings
        scaling = settings.rope_scaling.model_dump(exclude_none=True) if settings.rope_scaling else {}
        return {
            "model_type": self.model_types[0],
            **write_sizes(settings),
            "num_key_value_heads": settings.kv_heads,
            "head_dim": settings.head_size,
            "rms_norm_eps": settings.layernorm_epsilon,
            "rope_parameters": {"rope_type": "default", "rope_theta": settings.rotary_base, **scaling},
            "tie_word_embeddings": settings.share_embeddings_and_output_weights,
            **settings.model_dump(include={"max_position_embeddings"}, exclude_none=True),
        }

    @property
    def weight_map(self) -> WeightMap:
        projections = {"attention.query": "self_attn.q_proj", "attention.key": "self_attn.k_proj"}
        projections["attention.value"] = "self_attn.v_proj"
        mlp = {f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
        if self.settings.num_experts:
            mlp = {f"mlp.experts.*.{part}": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")}
            mlp["mlp.router"] = "mlp.gate"
        block = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        block |= {"attention.output": "self_attn.o_proj", **mlp}
        if self.qk_norm:
            block |= {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"}
        return WeightMap(
            weights({"embedding": "embed_tokens", "final_norm": "norm"})
            | weights(block, blocks="layers")
            | weights(projections, blocks="layers", bias=self.qkv_bias),
            outside={"output.weight": "lm_head.weight"},
            unused=("*rotary_emb.inv_freq",),  # Older versions of transformers stored it.
        )
