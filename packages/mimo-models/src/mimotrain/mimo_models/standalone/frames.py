"""Gives videos to one of transformers' own classes that takes images alone, as the frames that training took."""

from collections.abc import Sequence
from typing import Any

from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PreTrainedTokenizerBase

from .decoding import MARKERS
from .processing import JoinedProcessor


class FramesProcessor(JoinedProcessor):
    """`tile_tokens` are those of one tile, if the model takes pixels as [batch, tiles, ...]. With
    `token_types`, the model is also told where the placeholders are.

    `chat_template` is that of transformers' own processor, which would write a video's marker and nothing for it.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        encoders: list[dict[str, Any]],
        template_with_videos: str,
        tile_tokens: int | None = None,
        chat_template: str | None = None,
        token_types: bool = False,
    ) -> None:
        self.template_with_videos, self.tile_tokens, self.token_types = template_with_videos, tile_tokens, token_types
        super().__init__(tokenizer, encoders, chat_template)

    def apply_chat_template(self, conversation: Sequence[Any], chat_template: str | None = None, **kwargs: Any) -> Any:
        return super().apply_chat_template(conversation, chat_template or self.template_with_videos, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> BatchFeature:
        joined = super().__call__(*args, **kwargs)
        inputs = {key: joined[key] for key in ("input_ids", "attention_mask")}
        if (pixels := joined.get(f"{self.encoders[0]['name']}.pixel_values")) is None:
            return BatchFeature(inputs)
        if self.token_types:
            inputs["token_type_ids"] = joined["media_ids"]
        if self.tile_tokens:
            pixels = pad_sequence(pixels.split((joined["media_ids"].sum(1) // self.tile_tokens).tolist()), True)
        return BatchFeature(inputs | {"pixel_values": pixels})

    def _id_of(self, placeholder: str) -> int:
        is_marker = placeholder in MARKERS.values()
        return self.tokenizer.convert_tokens_to_ids(MARKERS["image"] if is_marker else placeholder)
