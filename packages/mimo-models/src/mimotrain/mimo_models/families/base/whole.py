"""What the family of a whole multimodal model declares."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ...lazy import PreTrainedConfig, PreTrainedModel, ProcessorMixin, Tensor, Tokenizer
from .family import Registered

if TYPE_CHECKING:
    from ...settings import EncoderSettings, LanguageSettings


class ExportParts(NamedTuple):
    config: PreTrainedConfig
    processor: ProcessorMixin
    notes: list[str]
    """Tell the user what had to change."""
    tile_tokens: int | None = None
    """Those of one tile, if the class takes no videos, and takes pixels as [batch, tiles, ...]."""
    token_types: bool = False
    """Whether such a class needs `token_type_ids`, with 1 at the placeholders."""


class WholeFamily(Registered):
    """A transformers class that joins a language model, a projector and a tower, whose own families describe them."""

    registry: ClassVar[dict[str, type["WholeFamily"]]] = {}
    """A family's name is its config's `model_type`, by which transformers finds the class."""
    projector_keys: ClassVar[Mapping[str, str]]
    """The projector's logical names, each with the end of its key in transformers."""
    own_text_config: ClassVar[bool] = False
    """Whether the language model's config is its family's `text_config`, and not the one that it has alone."""
    takes_videos: ClassVar[bool] = True
    """If not, the export of a run with videos carries a processor that gives their frames as images."""

    @classmethod
    def needed_tokens(cls, language: "LanguageSettings", encoder: "EncoderSettings") -> tuple[str, ...]:
        """Returns the special tokens without which this class could not hold a model that it otherwise would."""
        return ()

    @classmethod
    def read_encoder(cls, config: PreTrainedConfig, tower_type: str) -> dict[str, object]:
        """Returns the encoder's settings that the whole model's config adds to those that its tower's family reads.

        One of the two must give `projector`, with a `type`, a `pool` and a `bias`.
        """
        return {}

    @classmethod
    @abstractmethod
    def can_export(cls, language: "LanguageSettings", encoder: "EncoderSettings", tokens: Collection[str]) -> bool:
        """Tells whether this class computes a model with these settings, whose tokenizer has these added `tokens`."""

    @classmethod
    def keeps_module_folders(cls, encoder: "EncoderSettings") -> bool:
        """Tells whether its export has a folder for each module too, since programs that read those rely on them."""
        return False

    @classmethod
    @abstractmethod
    def export_parts(
        cls, text_config: PreTrainedConfig, encoder: "EncoderSettings", tokenizer: Tokenizer
    ) -> ExportParts:
        """Returns what an export saves beside the weights."""

    @classmethod
    def save(cls, model: PreTrainedModel, state: dict[str, Tensor], folder: Path) -> None:
        """Saves the model, whose weights are `state`, in the form of the published files. This may change it."""
        model.save_pretrained(folder, state_dict=state)
