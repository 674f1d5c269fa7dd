"""Turns conversations and documents into tokens, targets and placeholders."""

import bisect
from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

from ..modalities.files import MediaFile, MediaItem
from ..modalities.media_encoder import MediaEncoder, ModalityName
from ..modalities.placeholders import place_file
from ..modalities.registry import MARKERS, MODALITIES
from ..records.base import Conversation, Document
from ..records.record import as_text
from ..sample import Sample
from ..settings import DataError, DataSettings
from .conversations import ConversationWriter, WrittenConversation
from .template import ChatTemplate
from .vocabulary import Vocabulary


class SampleTokenizer:
    """Tokenizes for one model: its tokenizer, chat template and encoders."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, encoders: Mapping[str, MediaEncoder], settings: DataSettings
    ) -> None:
        self._encoders, self._settings = encoders, settings
        self.modalities = {encoder.modality for encoder in encoders.values()}
        self.vocabulary = Vocabulary(tokenizer)
        self.template = ChatTemplate(tokenizer, self.vocabulary, self.modalities, settings.chat_template_kwargs)
        self._writer = ConversationWriter(self.template, self.modalities, settings.trust_special_tokens)

    def conversation(self, conversation: Conversation, *, prompt: bool = False) -> tuple[Sample, WrittenConversation]:
        """Returns a conversation's sample, of any length, and its text. With `prompt`, an answer is opened."""
        written = self._writer.write(conversation, prompt=prompt)
        encoding = self.vocabulary.encode(as_text(written.text, "its text"))
        if not (ids := encoding.ids):
            raise DataError("the chat template leaves nothing of it.")
        is_target, offsets = np.zeros(len(ids), dtype=np.bool_), encoding.offsets
        for start, end in written.answers:
            # A token that holds both the end of the prompt and the start of the answer is a target.
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            is_target[first : bisect.bisect_left(offsets, end, key=itemgetter(0))] = True
        tokens, is_target, media = self._expand_markers(ids, is_target, conversation.files)
        # Nothing follows the last token, so its label is padding.
        tokens = np.concatenate([tokens, [self.vocabulary.pad_id]], dtype=np.int32)
        return Sample(tokens, np.concatenate([is_target[1:], [False]]), media), written

    def text(self, text: str) -> NDArray[np.int32]:
        """Returns the ids of a piece of a document, without BOS and EOS."""
        return self.vocabulary.real_ids(self.vocabulary.encode(self._trusted(text)).ids)

    def document(self, document: Document) -> Sample:
        """Returns a document with media as one sample, of any length, in which all but placeholders are targets."""
        aliases = self.vocabulary.aliases
        text = "".join(
            aliases[MARKERS[each.modality]] if each.modality else self._trusted(each.text) for each in document.parts
        )
        ids = self.vocabulary.encode(text).ids
        opening = self.vocabulary.document_start
        tokens, is_target, media = self._expand_markers(
            ids, np.ones(len(ids), dtype=np.bool_), document.files, len(opening)
        )
        tokens = np.concatenate([np.array(opening, dtype=np.int32), tokens, [self.vocabulary.eos_id]], dtype=np.int32)
        return Sample(tokens, np.concatenate([np.ones(len(opening), dtype=np.bool_), is_target, [True]])[1:], media)

    def spelt_token(self, text: str) -> str | None:
        """Returns a special token whose name is in a document's text, and stays text there."""
        found = None if self._settings.trust_special_tokens else self.vocabulary.special_pattern.search(text)
        return found[0] if found else None

    def _trusted(self, text: str) -> str:
        return self.vocabulary.activate(text) if self._settings.trust_special_tokens else text

    def _expand_markers(
        self,
        ids: list[int],
        is_target: NDArray[np.bool_],
        files: Mapping[ModalityName, Sequence[MediaFile]],
        offset: int = 0,
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_], tuple[MediaItem, ...]]:
        """Returns the real ids with each marker replaced by its file's tokens, which of them are targets, and the
        media items. Their positions count `offset` tokens more, which the caller puts in front."""
        tokens = self.vocabulary.real_ids(ids)
        markers = {self.vocabulary.alias_ids[MARKERS[modality]]: modality for modality in files}
        for marker, modality in markers.items():
            if (count := ids.count(marker)) != len(files[modality]):
                raise DataError(
                    f"it has {len(files[modality])} {modality} file(s), but its text has {count} marker(s)."
                )
        waiting = {modality: iter(each) for modality, each in files.items()}
        token_pieces, target_pieces, media, copied = [], [], [], 0
        for place in [place for place, token in enumerate(ids) if token in markers]:
            modality = markers[ids[place]]
            offset += place - copied
            layout, items = self._layout(next(waiting[modality]), modality, int(tokens[place]), offset)
            token_pieces += [tokens[copied:place], layout]
            target_pieces += [is_target[copied:place], np.zeros(len(layout), dtype=np.bool_)]
            media += items
            offset, copied = offset + len(layout), place + 1
        if not media:
            return tokens, is_target, ()
        return (
            np.concatenate([*token_pieces, tokens[copied:]]),
            np.concatenate([*target_pieces, is_target[copied:]]),
            tuple(media),
        )

    def _layout(
        self, file: MediaFile, modality: ModalityName, placeholder_id: int, start: int
    ) -> tuple[NDArray[np.int32], list[MediaItem]]:
        """Returns the tokens that stand for one file from position `start`, and where each encoder's features go."""
        items = place_file(file, modality, start, self._encoders, self._settings)
        return np.full(sum(item.length for item in items), placeholder_id, dtype=np.int32), items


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
