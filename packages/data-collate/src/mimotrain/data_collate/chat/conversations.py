"""Turns a conversation into tokens, targets and placeholders, through the tokenizer's chat template."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from ..modalities.files import MediaItem
from ..modalities.media_encoder import MediaEncoder
from ..modalities.placeholders import place_file
from ..modalities.registry import MARKERS, MODALITIES
from ..records.base import Conversation, Turn
from ..sample import Sample
from ..settings import DataError, DataSettings
from .tokenizer import CAPTION_TEMPLATE, template_of
from .vocabulary import Vocabulary

# Some templates print today's date, which would change the tokens of a run resumed tomorrow.
_TODAY = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")
_FIXED_DATE = datetime(2024, 7, 26)


class _Slot(NamedTuple):
    """What the template writes around one turn's text."""

    trims: bool
    end_of_turn: str
    after: str


class ConversationTokenizer:
    """Turns conversations into samples.

    It finds answers by their place in the template, never by searching for text that a record could also hold.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        vocabulary: Vocabulary,
        encoders: Mapping[str, MediaEncoder],
        settings: DataSettings,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[1])), template_of(tokenizer))
        self.captions_only = self._template.endswith(CAPTION_TEMPLATE)
        self._vocabulary = vocabulary
        self._settings = settings
        self.encoders = encoders
        self.modalities = {encoder.modality for encoder in encoders.values()}
        self._frames: dict[tuple[tuple[str, ...], bool], tuple[str, list[_Slot]]] = {}

    def encode(self, conversation: Conversation, *, prompt: bool = False) -> Sample:
        """Returns the conversation's sample, of any length. With `prompt`, it ends with the opening of an answer."""
        text, answers = self._render(conversation.turns, prompt)
        encoding = self._vocabulary.encode(text)
        if not len(encoding):
            raise DataError("the chat template leaves nothing of it.")
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        is_answer = np.zeros(len(encoding), dtype=np.bool_)
        for start, end in answers:
            is_answer |= (ends > start) & (starts < end)

        markers = {self._vocabulary.alias_ids[MARKERS[modality]]: modality for modality in conversation.files}
        paths = {modality: iter(files) for modality, files in conversation.files.items()}
        ids = encoding.ids
        repeats = np.ones(len(ids), dtype=np.int64)
        media: list[MediaItem] = []
        for place in [place for place, token in enumerate(ids) if token in markers]:
            modality = markers[ids[place]]
            start = int(repeats[:place].sum())
            items = place_file(next(paths[modality]), modality, start, self.encoders, self._settings)
            repeats[place] = sum(item.length for item in items)
            media += items

        # Nothing follows the last token, so its label is padding.
        tokens = np.append(self._vocabulary.real_ids(encoding).repeat(repeats), np.int32(self._vocabulary.pad_id))
        return Sample(tokens, np.append(is_answer.repeat(repeats)[1:], False), tuple(media))

    def end_of_turn(self) -> str:
        """Returns what follows an answer as its last target, with special tokens as their aliases."""
        return self._frame(("user", "assistant"), prompt=False)[1][-1].end_of_turn

    def _render(self, turns: tuple[Turn, ...], prompt: bool) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text to encode, and the span of each answer with its end-of-turn."""
        roles = tuple(turn.role for turn in turns)
        if (roles, prompt) not in self._frames:
            self._frames[roles, prompt] = self._frame(roles, prompt)
        text, slots = self._frames[roles, prompt]
        answers = []
        for turn, slot in zip(turns, slots, strict=True):
            content = turn.text.strip() if slot.trims else turn.text
            if self.captions_only and turn.role != "assistant":
                kept = [MARKERS[modality] for modality in MARKERS if modality in self.modalities]
                content = "".join(marker * content.count(marker) for marker in kept if turn.role == "user")
            if turn.role == "user":
                for modality in self.modalities:
                    content = content.replace(MARKERS[modality], self._vocabulary.aliases[MARKERS[modality]])
            if turn.role == "assistant":
                answers.append((len(text), len(text) + len(content) + len(slot.end_of_turn)))
            text += content + slot.end_of_turn + slot.after
        return text, answers

    def _frame(self, roles: tuple[str, ...], prompt: bool) -> tuple[str, list[_Slot]]:
        """Runs the template on stand-ins. Returns what it writes before the first turn, and around each."""
        activate = self._vocabulary.activate
        if self.captions_only:
            # It leaves questions out, so stand-ins would not show where their media go.
            opening = self._tokenizer.bos_token if self._template != CAPTION_TEMPLATE else ""
            return activate(opening), [_Slot(False, "\n" if role == "assistant" else "", "") for role in roles]
        # Whether the tabs survive shows whether the template trims.
        messages = [{"role": role, "content": f"\t\ue001{number}\ue001\t"} for number, role in enumerate(roles)]
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=prompt
            )
        except (TemplateError, TypeError) as error:
            raise DataError(f"the chat template refuses the turns {', '.join(roles)}: {error}") from error
        opening, *parts = re.split("\t?\ue001(\\d+)\ue001(\t?)", rendered)
        if parts[::3] != [str(number) for number in range(len(roles))]:
            raise DataError(f"the chat template drops, repeats or reorders some of the turns {', '.join(roles)}.")

        slots = []
        for role, tab, after in zip(roles, parts[1::3], parts[2::3], strict=True):
            end_of_turn = ""
            if role == "assistant":
                closing = re.match(rf"\s*(?:{self._vocabulary.special_pattern})", after)
                # Without a token that ends its answer, a model would never learn to stop.
                end_of_turn, after = (closing[0], after[closing.end() :]) if closing else (self._vocabulary.eos, after)
            slots.append(_Slot(not tab, activate(end_of_turn), activate(after)))
        return activate(opening), slots


def fit_to_length(sample: Sample, seq_length: int, encoders: Mapping[str, MediaEncoder], *, truncate: bool) -> Sample:
    """Returns the sample within `seq_length`, or raises DataError with the length that it needs."""
    if len(sample) <= seq_length:
        return sample
    problem = f"it needs {len(sample)} tokens, but data.seq_length is {seq_length}"
    for item in sample.media:
        if item.start + item.length > seq_length:
            kind = MODALITIES[encoders[item.encoder].modality].noun
            raise DataError(f"{problem}, and {kind} is never cut. Raise data.seq_length.")
    if sample.targets.any() and not sample.targets[:seq_length].any():
        raise DataError(f"{problem}, which ends before the first answer. Raise data.seq_length.")
    if not truncate:
        raise DataError(f"{problem}. Raise data.seq_length, or set data.truncate=true to cut the end off.")
    return Sample(sample.tokens[: seq_length + 1].copy(), sample.targets[:seq_length].copy(), sample.media)
