"""A model's settings together with what the tokenizer and the data decide. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Self

from .settings import ModelError, ModelSettings


@dataclass(frozen=True)
class ModelDescription:
    """Everything that fixes a model's parameters, under any layout."""

    settings: ModelSettings
    vocab_size: int
    """Tokens that the model can predict, without padding."""
    seq_length: int
    """The longest sample."""
    own_output_layer: bool = False
    """Whether a pretrained model's files hold an output layer that differs from the embedding. transformers then
    leaves the two untied whatever the config says, and so do we."""
    new_tokens: tuple[int, ...] = ()
    """The ids, in rising order, of the tokens that a pretrained model has no trained rows for. LoRA trains those."""

    @classmethod
    def of(
        cls, settings: ModelSettings, *, tokenizer_size: int, seq_length: int, own_output_layer: bool | None = None
    ) -> Self:
        """Joins the settings with the data's sizes. Unless it is given, `own_output_layer` is read from the files."""
        language = settings.language
        vocab_size = language.vocab_size or tokenizer_size
        if language.from_pretrained:
            vocab_size = max(vocab_size, tokenizer_size)
        if vocab_size < tokenizer_size:
            raise ModelError(
                f"model.language.vocab_size is {vocab_size}, but the tokenizer has {tokenizer_size} tokens. "
                "Raise it, or leave it out to use the tokenizer's size."
            )
        language.family.check_length(seq_length)
        if own_output_layer is None and language.from_pretrained and language.share_embeddings_and_output_weights:
            own_output_layer = language.family.has_own_output_layer()
        return cls(settings, vocab_size, seq_length, bool(own_output_layer))

    @property
    def tied_embeddings(self) -> bool:
        return self.settings.language.share_embeddings_and_output_weights and not self.own_output_layer

    def padded_vocab_size(self, tp: int) -> int:
        if self.settings.language.family.whole_because:
            return self.vocab_size
        multiple = self.settings.language.make_vocab_size_divisible_by * tp
        return math.ceil(self.vocab_size / multiple) * multiple


def layers_by_stage(layers: int, stages: int) -> list[int]:
    """Returns each stage's number of layers.

    Spare layers go to the middle first, since the first stage also embeds and the last computes the loss.
    """
    spare = [*range(1, stages - 1), 0][: layers % stages]
    return [layers // stages + (1 if stage in spare else 0) for stage in range(stages)]
