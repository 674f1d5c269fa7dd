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

    @classmethod
    def of(cls, settings: ModelSettings, *, tokenizer_size: int, seq_length: int) -> Self:
        vocab_size = settings.language.vocab_size or tokenizer_size
        if vocab_size < tokenizer_size:
            raise ModelError(
                f"model.language.vocab_size is {vocab_size}, but the tokenizer has {tokenizer_size} tokens. "
                "Raise it, or leave it out to use the tokenizer's size."
            )
        if (window := settings.language.sliding_window) and seq_length > window:
            raise ModelError(
                f"the language model has a sliding_window of {window} tokens, which is not implemented here. "
                f"It makes no difference up to data.seq_length={window}, and that is {seq_length}."
            )
        return cls(settings, vocab_size, seq_length)

    @property
    def tied_embeddings(self) -> bool:
        return self.settings.language.share_embeddings_and_output_weights

    def padded_vocab_size(self, tp: int) -> int:
        multiple = self.settings.language.make_vocab_size_divisible_by * tp
        return math.ceil(self.vocab_size / multiple) * multiple


def layers_by_stage(layers: int, stages: int) -> list[int]:
    """Returns each stage's number of layers.

    Spare layers go to the middle first, since the first stage also embeds and the last computes the loss.
    """
    spare = [*range(1, stages - 1), 0][: layers % stages]
    return [layers // stages + (stage in spare) for stage in range(stages)]
