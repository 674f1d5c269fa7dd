"""What the family of a language model declares."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from ...errors import ModelError, require
from ...huggingface.weight_map import WeightMap, weights
from ...lazy import PreTrainedConfig, Tensor, torch, transformers
from ...lora import LinearLayer
from ...module_settings import SIZES, write_sizes
from ...sublayers.attention import Attention
from ...sublayers.base import AnySublayer
from ...sublayers.block import Block, NormKind
from ...sublayers.experts import Experts
from ...sublayers.mlp import MLP
from .native import NativeTier, transformer_splits
from .rope_scaling import RopeScaling, Rotary

if TYPE_CHECKING:
    from .language_settings import LanguageSettings


class LanguageFamily(NativeTier):
    """A decoder of pre-norm blocks with rotary positions. A subclass says how it departs from Llama's."""

    registry: ClassVar[dict[str, type["LanguageFamily"]]] = {}
    settings: "LanguageSettings"
    norm: ClassVar[NormKind] = "rms"
    activation: ClassVar[Literal["silu", "gelu", "gelu_pytorch_tanh"]] = "silu"
    """In the MLPs and the experts."""
    post_norms: ClassVar[bool] = False
    """Whether a norm follows each sublayer too."""
    activation_key: ClassVar[str] = "hidden_act"
    """transformers' name for `activation`."""
    epsilon_key: ClassVar[str] = "rms_norm_eps"
    """transformers' name for layernorm_epsilon."""
    sliding_window: ClassVar[int | None] = None
    window_attn_skip_freq: ClassVar[int | None] = None
    """The defaults of those keys. Without the second, every block has the window."""

    def mixer(self, block: int) -> AnySublayer:
        """Returns the first half of a block."""
        return Attention(self.settings, window=self.window(block))

    def mlp(self, block: int) -> AnySublayer:
        """Returns the second half of a block."""
        return Experts(self.settings) if self.settings.has_experts(block) else MLP(self.settings)

    def rotary(self, block: int) -> Rotary:
        """Returns the rotary embedding whose table a block's mixer gets."""
        return Rotary(self.settings.rotary_size, self.settings.rotary_base, self.settings.rope_scaling)

    @property
    def embedding_scale(self) -> float:
        """What the tokens' embeddings are multiplied by."""
        return 1.0

    @property
    def has_windows(self) -> bool:
        """Whether its class in transformers has a sliding window. Otherwise every sample must fit in one."""
        return "window_attn_skip_freq" in self.keys and not self.settings.num_experts

    def window(self, block: int) -> int | None:
        """Returns the tokens that a block's queries see, if not all."""
        frequency = self.settings.window_attn_skip_freq or self.window_attn_skip_freq
        slides = frequency[block] if isinstance(frequency, tuple) else not frequency or (block + 1) % frequency
        return (self.settings.sliding_window or self.sliding_window) if slides and self.has_windows else None

    @property
    def window_settings(self) -> dict[str, object]:
        """The two keys of the window, in the form that `read` gives them."""
        if "window_attn_skip_freq" not in self.keys or not self.has_windows:
            return {}
        windows = [self.window(block) for block in range(self.settings.num_layers)]
        return self._window_settings(max(filter(None, windows), default=None), [*map(bool, windows)])

    @classmethod
    def _window_settings(cls, window: int | None, slides: Sequence[bool]) -> dict[str, object]:
        """Returns the keys for blocks of which those in `slides` have the window. Equal blocks give equal keys."""
        if not (window and any(slides)):  # Two Nones would stand for the family's own window.
            return {"sliding_window": None, "window_attn_skip_freq": 1 if cls.sliding_window else None}
        period = (*slides, False).index(False) + 1
        regular = all(each == bool((index + 1) % period) for index, each in enumerate(slides))
        return {"sliding_window": window, "window_attn_skip_freq": period if regular else tuple(map(int, slides))}

    @cached_property
    def blocks(self) -> Sequence[Block]:
        indices = range(self.settings.num_layers)
        return [Block(self.mixer(index), self.mlp(index), self.norm, self.post_norms) for index in indices]

    @property
    def sublayers(self) -> list[AnySublayer]:
        return [sublayer for block in self.blocks for sublayer in block.sublayers]

    @property
    def last_block_can_skip(self) -> bool:
        """Whether tokens whose output nothing reads may leave the last block once they have given keys and values."""
        # Dropout's masks would shift.
        return not (self.blocks[-1].mlp.needs_every_token or self.settings.hidden_dropout)

    @property
    def weights_for_targets(self) -> int:
        last = self.blocks[-1]
        if not self.last_block_can_skip:
            return 0
        return math.prod(last.linear_layers[f"{last.mixer.name}.output"]) + last.mlp.active_weights

    @property
    def outer_parameters(self) -> int:
        return sum(norm.size for norm in self.blocks[-1].norm_tensors("norm", "norm").values())

    def split_sizes(self) -> dict[str, int]:
        return transformer_splits("model.language", self.settings, self.sublayers)

    @cached_property
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        return {
            f"layers.{index}.{layer}": LinearLayer(block.transformers_keys[f"{layer}.weight"].split(".")[-2], shape)
            for index, block in enumerate(self.blocks)
            for layer, shape in block.linear_layers.items()
        }

    def check_length(self, seq_length: int) -> None:
        settings = self.settings
        if (window := settings.sliding_window) and seq_length > window and not self.has_windows:
            raise ModelError(
                f"the language model has a sliding_window of {window} tokens, which architecture "
                f"{self.name} lacks{' with these experts' if settings.num_experts else ''}. "
                f"It makes no difference up to data.seq_length={window}, and that is {seq_length}."
            )

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        require(cls.activation_key, getattr(config, cls.activation_key), [cls.activation])
        for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
            require(key, bool(getattr(config, key, False)), [False])
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        if "rotary_percent" not in cls.keys:
            require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
        slides = [kind == "sliding_attention" for kind in getattr(config, "layer_types", ["sliding_attention"])]
        window = cls._window_settings(getattr(config, "sliding_window", None), slides)
        if "window_attn_skip_freq" not in cls.keys:
            del window["window_attn_skip_freq"]
        return window | {
            # A model with experts in every block may have no width for a dense MLP.
            **{ours: getattr(config, theirs) for ours, theirs in SIZES.items() if hasattr(config, theirs)},
            "architecture": cls.name,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            "layernorm_epsilon": getattr(config, cls.epsilon_key),
            "rotary_base": rope["rope_theta"],
            "rope_scaling": RopeScaling.read(config, rope),
            "max_position_embeddings": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
        }

    def check(self) -> None:
        settings = self.settings
        if settings.transformers_config:
            raise ValueError(f"transformers_config does nothing for architecture {self.name}. Remove it")
        if settings.num_attention_heads % settings.kv_heads:
            raise ValueError(
                f"num_attention_heads {settings.num_attention_heads} is not a multiple of "
                f"num_query_groups {settings.kv_heads}"
            )
        if settings.head_size % 2 and not settings.latent_head_size:
            raise ValueError(
                f"rotary embeddings need an even head size, but it is {settings.head_size}. "
                "Change hidden_size, num_attention_heads or kv_channels"
            )
        super().check()
        if not settings.rotary_size or settings.rotary_size % 2:
            raise ValueError(
                f"rotary embeddings need an even number of channels, but rotary_percent leaves {settings.rotary_size} "
                f"of each head's {settings.head_size}. Change rotary_percent or kv_channels"
            )
        if frequency := self.settings.window_attn_skip_freq:
            self.settings._check_length("window_attn_skip_freq", frequency)
            if not (self.has_windows and (self.settings.sliding_window or self.sliding_window)):
                raise ValueError("window_attn_skip_freq does nothing without sliding_window, or with experts")
            if settings.sliding_window and not any(map(self.window, range(settings.num_layers))):
                raise ValueError("sliding_window does nothing, as window_attn_skip_freq leaves it out of every block")

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        if name.startswith("language.layers."):
            _, _, index, inside = name.split(".", 3)
            kind, _, own_name = inside.partition(".")
            for sublayer in self.blocks[int(index)].sublayers:
                if sublayer.name == kind and (values := sublayer.initial_weight(own_name, shape)) is not None:
                    return values
        return torch.zeros(shape) if self.norm == "zero_centered_rms" and name.endswith("_norm.weight") else None

    @property
    def exports(self) -> bool:
        """Whether a class in transformers computes this model."""
        return not self.settings.num_experts

    def config(self, **more: object) -> PreTrainedConfig:
        """Returns transformers' config for this model alone. `more` holds what the tokenizer and the data decide."""
        return transformers.AutoConfig.for_model(**more | self.config_values())

    def text_config(self, **more: object) -> PreTrainedConfig:
        """Returns the config for this model as a part of the multimodal class that it comes from."""
        return self.config(**more)

    def rope_parameters(self) -> dict[str, object]:
        return self.rotary(0).parameters()

    def window_values(self) -> dict[str, object]:
        """Returns the window's keys in a config that lists the kinds of its blocks."""
        windows = [self.window(block) for block in range(self.settings.num_layers)]
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        return {"sliding_window": self.settings.sliding_window or self.sliding_window, "layer_types": kinds}

    def config_values(self) -> dict[str, object]:
        settings = self.settings
        return {
            "model_type": self.model_types[0],
            **write_sizes(settings),
            "num_key_value_heads": settings.kv_heads,
            "head_dim": settings.head_size,
            self.activation_key: self.activation,
            self.epsilon_key: settings.layernorm_epsilon,
            "rope_parameters": self.rope_parameters(),
            "tie_word_embeddings": settings.share_embeddings_and_output_weights,
            **settings.model_dump(include={"max_position_embeddings"}, exclude_none=True),
        }

    @property
    def weight_map(self) -> WeightMap:
        keys = weights({"embedding": "embed_tokens"}) | weights({"final_norm": "norm"}, bias=self.norm == "layer")
        for block in self.blocks:
            keys |= {f"layers.*.{ours}": f"layers.*.{theirs}" for ours, theirs in block.transformers_keys.items()}
        return WeightMap(
            keys,
            outside={"output.weight": "lm_head.weight"},
            unused=("*rotary_emb.inv_freq",),  # Older versions of transformers stored it.
        )
