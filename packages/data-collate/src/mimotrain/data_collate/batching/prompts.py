"""Gives generation a prompt as training would write it, and the tokens at which an answer ends."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

import numpy as np
from transformers import PreTrainedTokenizerFast

from ..chat.samples import SampleTokenizer
from ..chat.template import ChatTemplate
from ..chat.vocabulary import Vocabulary
from ..corpus import Corpus
from ..modalities.media_encoder import MediaEncoder, ModalityName
from ..records.base import Conversation, Turn
from ..records.conversations import with_media
from ..records.media_finder import MediaFinder
from ..records.record import as_text
from ..records.turns import TurnParser
from ..sample import Sample
from ..settings import DataError, DataSettings
from .collate import MicroBatch, collate
from .decode import MediaDecoder


def prompt_batch(
    prompt: str,
    images: Sequence[str],
    audios: Sequence[str],
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
    videos: Sequence[str] = (),
) -> MicroBatch:
    """Returns one user turn and the opening of its answer, with media decoded. Paths are from the working directory."""
    samples = SampleTokenizer(tokenizer, encoders, settings)
    try:
        question = Turn("user", as_text(prompt, "its text"), None, {}, trained=False)
        named: dict[ModalityName, Sequence[str]] = {"image": images, "audio": audios, "video": videos}
        turns, files = with_media([question], named, MediaFinder("."), samples.modalities)
        sample = samples.prompt(Conversation(tuple(turns), files))
    except DataError as error:
        raise DataError(f"the prompt: {error}") from error
    return _collated(sample, "the prompt", settings, encoders)


def conversation_batch(
    messages: Sequence[Mapping[str, object]],
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
) -> MicroBatch:
    """Is like `prompt_batch`, for several turns in the form of a record's `messages`. Their parts name any files."""
    samples = SampleTokenizer(tokenizer, encoders, settings)
    parser = TurnParser({}, samples.modalities)
    turns = [parser.parse(message, f"turn {number}") for number, message in enumerate(messages, start=1)]
    turns, files = with_media(turns, parser.part_files, MediaFinder("."), samples.modalities)
    return _collated(samples.prompt(Conversation(tuple(turns), files)), "the conversation", settings, encoders)


def answer_prompts(corpus: Corpus, sample_id: int) -> Iterator[tuple[MicroBatch, list[int]]]:
    """Yields, for each answer that a conversation trains on, all that goes before it, and its tokens.

    Of a pair, it takes the chosen conversation.
    """
    sample, name = corpus.sample(sample_id).branches()[0], corpus.name_of(sample_id)
    edges = np.flatnonzero(np.diff(sample.targets, prepend=False, append=False)).tolist()
    for first, end in batched(edges, 2):  # Of the targets, each of which follows the token at its index.
        media = tuple(item for item in sample.media if item.start <= first)
        prompt = Sample(sample.tokens[: first + 2], np.zeros(first + 1, dtype=np.bool_), media)
        yield _collated(prompt, name, corpus.settings, corpus.encoders), sample.tokens[first + 1 : end + 1].tolist()


def _collated(prompt: Sample, name: str, settings: DataSettings, encoders: Mapping[str, MediaEncoder]) -> MicroBatch:
    decoder = MediaDecoder(settings, encoders, lambda _: name)
    media = decoder.decode([(0, item) for item in prompt.media], encoders)
    if decoder.failed:
        raise DataError(decoder.failed[0])
    return collate([prompt], [0], encoders, media)


def end_of_turn_ids(tokenizer: PreTrainedTokenizerFast) -> set[int]:
    """Returns the tokens at which generation stops."""
    vocabulary = Vocabulary(tokenizer)
    template = ChatTemplate(tokenizer, vocabulary)
    if template.captions_only:
        # Many vocabularies join the newline to the full stop before it.
        texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))])
        return {vocabulary.eos_id, *(token for token, text in enumerate(texts) if text.endswith("\n"))}
    return {vocabulary.eos_id, *vocabulary.real_ids(vocabulary.encode(template.frame.end_of_turn).ids).tolist()}
