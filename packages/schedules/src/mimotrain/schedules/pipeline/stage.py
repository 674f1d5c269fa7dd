"""A stage of the language model, which is the model that a forward step is given, and a stage of an encoder."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from megatron.core.enums import ModelType
from torch import Tensor

from ..data_parallel.wrappers import ParallelModule
from ..protocols import EncoderChunk, EncoderInputs, LanguageChunk, Media, WrappedChunk

type FeatureSource = Callable[[Media], Tensor | None]
"""Gives an encoder's features for its entry in `modality_inputs`, or None if there are none."""
type Received = Tensor | list[Tensor] | None
"""megatron-core's communicators give a tensor either bare or in a list of one."""


class Stage(torch.nn.Module):
    """One pipeline stage of the language model, which fetches each encoder's features when it is called.

    Call it with a micro-batch: `model(**batch)`.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        wrapped: WrappedChunk,
        unwrapped: LanguageChunk,
        sources: Mapping[str, FeatureSource],
        before_language_model: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self.module = wrapped
        self.config = unwrapped.config
        self.vp_stage = unwrapped.vp_stage
        self.language_model = unwrapped
        self.takes_media = bool(sources) and unwrapped.pre_process
        self._sources = sources if self.takes_media else {}
        self._bidirectional: Sequence[str] = getattr(unwrapped, "bidirectional_media", ())
        self.before_language_model = before_language_model

    def set_input_tensor(self, received: list[Tensor | dict[str, Received] | None]) -> None:
        # The multi-module pipeline gives a tensor per module.
        hidden = _only_tensor(received[0].get("language")) if isinstance(received[0], dict) else received[0]
        self.language_model.set_input_tensor(hidden)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens: Tensor,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        modality_inputs: Mapping[str, Media] | None = None,
        sample_ids: Tensor | None = None,
        forks: Tensor | None = None,
        columns: Mapping[str, object] | None = None,
    ) -> Tensor:
        """Returns per-token losses, [1, T], where `loss_mask` is not zero; without labels, logits [1, T, vocab].

        Both are whole under every layout. A stage before the last returns hidden states for the next one.
        """
        media, modality_inputs = [], modality_inputs or {}
        if lacking := [name for name in (*self._sources, *self._bidirectional) if name not in modality_inputs]:
            raise TypeError(f"the model has an encoder, {lacking[0]}, so it needs the micro-batch's modality_inputs")
        for name, source in self._sources.items():
            if (features := source(modality_inputs[name])) is not None:
                media.append((modality_inputs[name]["positions"].to(features.device, non_blocking=True), features))
        self.before_language_model()
        masks = {} if forks is None else {"forks": forks}
        if self._bidirectional:
            masks["bidirectional"] = torch.cat([modality_inputs[name]["positions"] for name in self._bidirectional])
        return self.module(input_ids, position_ids, cu_seqlens, labels, loss_mask, media, **masks)


class EncoderStage(torch.nn.Module):
    """One pipeline stage of an encoder. Its output has no rows when there are no items."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self, module: ParallelModule, device: torch.device, encode: Callable[[EncoderInputs, Media], Tensor]
    ) -> None:
        """`encode` runs the module on a round's items."""
        super().__init__()
        self.config = module.unwrapped[0].config
        self._module, self._device, self._encode = module, device, encode
        self._hidden: Tensor | None = None

    def set_input_tensor(self, received: list[Mapping[str, Received]]) -> None:
        self._hidden = _only_tensor(next(iter(received[0].values()), None))

    def forward(self, media: Media) -> Tensor:
        """Returns the items' features, [sum(lengths), width], or, before the last stage, hidden states.

        `media` has the items' `lengths` and, for the first stage, their `inputs`, which stay on the host. If it has
        `repeats`, one for each item, the encoder gets them as a third argument.
        """
        wrapped, encoder = self._module.chunks[0], cast(EncoderChunk, self._module.unwrapped[0])
        hidden, self._hidden = self._hidden, None
        if len(media["lengths"]):
            return self._encode(media["inputs"] if hidden is None else hidden, media)
        if self._module.sharded:
            # The other replicas gather the weights, so this one runs too. None of its rows is used.
            return wrapped(encoder.blank_inputs(), [getattr(encoder, "blank_length", 1)])[:0]
        # Stages pass on a token of no meaning, which keeps their sends and receives paired.
        if hidden is None:
            hidden = torch.zeros(1, 1, 2, dtype=self.config.params_dtype, device=self._device)
        return hidden.flatten()[:0].view(0, encoder.width) if encoder.post_process else hidden.clone()


def _only_tensor(received: Received) -> Tensor | None:
    return received[0] if isinstance(received, list) else received
