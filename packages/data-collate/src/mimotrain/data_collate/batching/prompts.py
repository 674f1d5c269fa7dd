"""What generation needs from the data's side: a prompt as training would write it, and where an answer ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerFast

from ..chat.encoder import ChatEncoder
from ..chat.vocabulary import Vocabulary
from ..modalities.decode import decode_media
from ..modalities.encoder import MediaEncoder
from ..modalities.files import MediaFinder
from ..records.conversations import parse_conversation
from ..sample import Sample
from ..settings import DataError, DataSettings
from .collate import MicroBatch, collate


@dataclass
class _Prompt:
    only: Sample
    settings: DataSettings
    encoders: dict[str, MediaEncoder]
    pad_id: int

    def sample(self, sample_id: int) -> Sample:
        return self.only

    def name_of(self, sample_id: int) -> str:
        return "the prompt"


def prompt_batch(
    prompt: str,
    images: Sequence[str],
    audios: Sequence[str],
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
) -> MicroBatch:
    """Return one user turn and the opening of its answer, with media decoded. Paths are from the working directory."""
    vocabulary = Vocabulary(tokenizer)
    chat = ChatEncoder(tokenizer, vocabulary, encoders, settings.max_audio_seconds)
    turns = [{"from": "user", "value": prompt}]
    try:
        conversation = parse_conversation(turns, {"image": images, "audio": audios}, MediaFinder("."), chat.modalities)
        held = _Prompt(chat.encode(conversation, prompt=True), settings, dict(encoders), vocabulary.pad_id)
    except DataError as error:
        raise DataError(f"the prompt: {error}") from error
    inputs, failed = decode_media(held, [0], encoders)
    if failed:
        raise DataError(failed[0])
    return collate(held, [0], 1, inputs)


def end_of_turn_ids(tokenizer: PreTrainedTokenizerFast) -> set[int]:
    """Return the tokens at which generation stops."""
    vocabulary = Vocabulary(tokenizer)
    chat = ChatEncoder(tokenizer, vocabulary, {})
    if chat.captions_only:
        # Many vocabularies join the newline to the full stop before it.
        texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))])
        return {vocabulary.eos_id, *(token for token, text in enumerate(texts) if text.endswith("\n"))}
    return {vocabulary.eos_id, int(vocabulary.real_ids(vocabulary.encode(chat.end_of_turn()))[-1])}
