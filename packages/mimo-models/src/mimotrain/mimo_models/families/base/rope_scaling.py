"""A rotary embedding, and the ways to stretch it over a longer context."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ...errors import require
from ...lazy import PreTrainedConfig, Tensor, torch, transformers
from ...module_settings import Settings
from ...roles import ChangesFunction

_YARN_KEYS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")


class RopeScaling(Settings):
    """Stretches the rotary embedding. The keys are transformers'."""

    rope_type: ChangesFunction[Literal["linear", "llama3", "yarn"]]
    """All frequencies alike; only the low ones; or only the low ones, with sharper attention."""
    factor: ChangesFunction[Annotated[float, Field(ge=1)]]
    """How much slower they turn."""
    low_freq_factor: ChangesFunction[PositiveFloat | None] = None
    """For llama3."""
    high_freq_factor: ChangesFunction[PositiveFloat | None] = None
    """For llama3."""
    original_max_position_embeddings: ChangesFunction[PositiveInt | None] = None
    """For llama3 and yarn: the context length before stretching."""
    attention_factor: ChangesFunction[PositiveFloat | None] = None
    """For yarn: multiplies the rotated queries and keys. Default: 1 + 0.1 x ln(factor)."""
    beta_fast: ChangesFunction[PositiveFloat | None] = None
    """For yarn: a frequency with more turns than this in the original context is left alone. Default: 32."""
    beta_slow: ChangesFunction[PositiveFloat | None] = None
    """For yarn: a frequency with fewer turns than this is slowed by the whole factor. Default: 1."""
    mscale: ChangesFunction[PositiveFloat | None] = None
    """For yarn: with mscale_all_dim, another way to give attention_factor."""
    mscale_all_dim: ChangesFunction[PositiveFloat | None] = None
    """For yarn."""
    truncate: ChangesFunction[bool | None] = None
    """For yarn: round the ends of the range between beta_fast and beta_slow. Default: true."""

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {value}" for key, value in self if value is not None) + "}"

    @classmethod
    def read(cls, config: PreTrainedConfig, rope: Mapping[str, Any] | None = None) -> Self | None:
        """Returns the scaling in a transformers config, if it has any. `rope` is the part for one kind of block."""
        rope = rope or config.rope_parameters
        require("rope_type", rope["rope_type"], ["default", "linear", "llama3", "yarn"])
        if rope["rope_type"] == "default":
            return None
        values = {key: rope[key] for key in cls.model_fields if key in rope and key not in _YARN_KEYS}
        if rope["rope_type"] == "yarn":
            values |= {key: rope[key] for key in _YARN_KEYS if rope.get(key) or rope.get(key) is False}
            if not rope.get("factor"):
                values["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
        return cls(**values)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = [self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings]
        if self.rope_type == "llama3" and not all(given):
            raise ValueError("llama3 needs low_freq_factor, high_freq_factor and original_max_position_embeddings")
        if self.rope_type == "yarn" and not self.original_max_position_embeddings:
            raise ValueError("yarn needs original_max_position_embeddings")
        unused = ("low_freq_factor", "high_freq_factor") if self.rope_type == "yarn" else _YARN_KEYS
        for key in unused:
            if getattr(self, key) is not None:
                raise ValueError(f"{key} does nothing for rope_type {self.rope_type}. Remove it")
        return self


class Rotary(NamedTuple):
    """A block's rotary embedding. A model's blocks may differ in all but the size."""

    size: int
    """The channels of a head that are rotated."""
    base: float
    scaling: RopeScaling | None = None

    def parameters(self) -> dict[str, object]:
        """Returns transformers' `rope_parameters`."""
        scaling = self.scaling.model_dump(exclude_none=True) if self.scaling else {}
        return {"rope_type": "default", "rope_theta": self.base, **scaling}

    def frequencies(self) -> tuple[Tensor, float]:
        """Returns the frequencies, and the factor on their cosines and sines."""
        if not (scaling := self.scaling):
            return 1 / self.base ** (torch.arange(0, self.size, 2) / self.size), 1.0
        context = round(scaling.factor * (scaling.original_max_position_embeddings or 1))  # It only spares a warning.
        values = {"head_dim": self.size, "rope_parameters": self.parameters(), "max_position_embeddings": context}
        return transformers.ROPE_INIT_FUNCTIONS[scaling.rope_type](transformers.LlamaConfig(**values))
