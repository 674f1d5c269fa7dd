"""The settings that every module has."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from .errors import ModelError, UnsupportedOption
from .huggingface.files import read_config
from .lazy import PreTrainedConfig
from .roles import ChangesFunction, SetsUpRun, ShapesWeights, SteersTraining

Probability = Annotated[float, Field(ge=0, lt=1)]

SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
}
"""Our keys for a transformer's sizes, with the names that most of transformers' configs give them."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class TransformerSettings(Settings):
    """The keys that language models and encoders have in common."""

    from_pretrained: SteersTraining[Annotated[str, Field(min_length=1)] | None] = None
    """A Hugging Face name or folder, which gives the weights and every size that is left out."""
    num_layers: ShapesWeights[PositiveInt]
    """Transformer blocks."""
    hidden_size: ShapesWeights[PositiveInt]
    """Width of the residual stream."""
    num_attention_heads: ShapesWeights[PositiveInt]
    """Query heads."""
    ffn_hidden_size: ShapesWeights[PositiveInt | None] = None
    """Width inside the MLP. Default: 4 x hidden_size."""
    layernorm_epsilon: ChangesFunction[PositiveFloat] = 1e-5
    """Epsilon of the norms."""
    hidden_dropout: SteersTraining[Probability] = 0.0
    """Dropout on the residual branches."""
    attention_dropout: SteersTraining[Probability] = 0.0
    """Dropout on the attention weights."""
    init_method_std: SetsUpRun[PositiveFloat] = 0.02
    """Standard deviation of the initial weights."""
    frozen: SetsUpRun[bool] = False
    """Keep the weights as they are. A frozen module runs without dropout."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: object) -> object:
        return cls._completed(values) if isinstance(values, dict) else values

    @classmethod
    def _completed(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Settings that have their sizes, as saved ones do, are read without the model that they name."""
        source = values.get("from_pretrained")
        required = (name for name, field in cls.model_fields.items() if field.is_required())
        if source and isinstance(source, str) and not all(name in values for name in required):
            return merged(cls.read_pretrained(source), values)
        return values

    @classmethod
    def read_pretrained(cls, source: str) -> dict[str, Any]:
        """Returns the keys that a pretrained model's config decides. What is not implemented is refused."""
        config = read_config(source)
        try:
            return cls._read(config)
        except UnsupportedOption as error:
            raise ModelError(f"{source} has {error}") from None

    def stated_by(self, source: str) -> dict[str, Any]:
        """Returns what `read_pretrained` does, for a module that is to be of the same kind as this one."""
        return self.read_pretrained(source)

    def check_pretrained(self, key: str) -> None:
        """Raises unless these settings, which a config has under `key`, describe their `from_pretrained`."""
        source = str(self.from_pretrained)
        if quantization := getattr(read_config(source), "quantization_config", None):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise ModelError(
                f"{source} has a quantization_config, and weights that are quantised ({method or 'in some way'}) "
                "cannot be trained. Convert them to bf16, and remove that key from config.json."
            )
        ours, theirs = dict(self) | self.derived, self.stated_by(source)
        for name in sorted(theirs.keys() - self._free_keys(theirs)):
            if ours[name] != theirs[name]:
                raise ModelError(
                    f"{key}.{name} is {ours[name]!s:.200}, but {source} has {theirs[name]!s:.200}. Give that value."
                )

    def _free_keys(self, pretrained: dict[str, Any]) -> set[str]:
        """Returns the keys for which a pretrained model's values are only defaults."""
        return {name for name, field in type(self).model_fields.items() if "user's choice" in field.metadata}

    @classmethod
    @abstractmethod
    def _read(cls, config: PreTrainedConfig) -> dict[str, Any]:
        """Returns the settings that a transformers config stands for."""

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


def merged(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the `given` settings over the `defaults`. A section that both have is merged key by key."""
    values = defaults | given
    for key, section in given.items():
        if isinstance(section, dict) and isinstance(defaults.get(key), dict):
            values[key] = defaults[key] | section
    return values


def read_sizes(config: PreTrainedConfig, names: Mapping[str, str] = SIZES) -> dict[str, int]:
    """Returns the sizes in a transformers config, under our keys."""
    return {ours: getattr(config, theirs) for ours, theirs in names.items()}


def write_sizes(settings: TransformerSettings, names: Mapping[str, str] = SIZES) -> dict[str, int]:
    """Returns a module's sizes, under transformers' keys."""
    values = dict(settings) | settings.derived
    return {theirs: values[ours] for ours, theirs in names.items()}
