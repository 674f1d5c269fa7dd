"""Answers prompts in batches, greedily or by sampling."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mimotrain.data_collate import ModalityInput, end_of_turn_ids
from mimotrain.mimo_models import Prompt
from mimotrain.pretrain.inference.decoding import Decoding, Sampling
from mimotrain.pretrain.runtime.rank_context import encoder_of
from mimotrain.pretrain.runtime.session import Session

_MEDIA_BYTES = 2**24
"""The encoders take the inputs of several prompts together, up to this size."""


class Question(NamedTuple):
    inputs: Mapping[str, Any]
    """A micro-batch of one sample. Plain text needs only its `input_ids`."""
    media_keys: Collection[str]
    """What stands for its media in the seed of its draws. Finding them reads files, so greedy decoding has none."""

    @property
    def media(self) -> dict[str, ModalityInput]:
        """Its items, for each encoder that has any."""
        return {name: own for name, own in self.inputs.get("modality_inputs", {}).items() if len(own["lengths"])}


class Answer(NamedTuple):
    tokens: list[int]
    whole: bool
    """Whether the model ended it itself."""


class Encoded(NamedTuple):
    """A question whose media have become features, which are much smaller than their pixels."""

    prompt: Prompt
    media_keys: Collection[str]


class Answerer:
    """Generates on one rank, which holds the whole model."""

    def __init__(self, session: Session, decoding: Decoding) -> None:
        self._session, self._decoding = session, decoding
        self._stop_ids = end_of_turn_ids(session.tokenizer)
        # The last bits of a matrix product depend on how many rows it has.
        self._batch_size = 1 if session.config.is_bitwise else decoding.batch_size

    def batches(self, questions: Iterable[Question]) -> Iterator[list[Encoded]]:
        """Groups questions in their order. Long ones make smaller batches, so that the cache stays bounded."""
        groups = _groups(questions, self._batch_size, _media_bytes, _MEDIA_BYTES)
        encoded = chain.from_iterable(map(self._encoded, groups))
        return _groups(encoded, self._batch_size, self._cached_tokens, self._decoding.batch_tokens)

    def answers(self, batch: Sequence[Encoded], progress: Callable[[int, int], None] | None = None) -> list[Answer]:
        """Returns a batch's answers. Each leaves the batch when it ends."""
        sampling = self._decoding.sampling
        sampler = Sampler(sampling, batch) if sampling else None
        answers, going = [Answer([], whole=False) for _ in batch], list(range(len(batch)))
        family, model = self._session.config.model.language.family, self._session.modules["language"].unwrapped[0]
        with contextlib.closing(family.generation(model)) as generation:
            logits = generation.start([each.prompt for each in batch])
            while True:
                chosen = sampler.draw(logits, going) if sampler else logits.argmax(1)
                rows = []
                for row, (sample, token) in enumerate(zip(going, chosen.tolist(), strict=True)):
                    if token in self._stop_ids:
                        answers[sample] = answers[sample]._replace(whole=True)
                        continue
                    answers[sample].tokens.append(token)
                    if len(answers[sample].tokens) < self._limit(batch[sample]):
                        rows.append(row)
                if progress:
                    progress(max(len(answer.tokens) for answer in answers), self._decoding.max_new_tokens)
                if not rows:
                    return answers
                if len(rows) < len(going):
                    generation.keep(rows)
                    going = [going[row] for row in rows]
                logits = generation.step([answers[sample].tokens[-1] for sample in going])

    @torch.no_grad()
    def _encoded(self, questions: Sequence[Question]) -> list[Encoded]:
        device = self._session.world.device
        media: list[list[tuple[Tensor, Tensor]]] = [[] for _ in questions]
        for name in self._session.config.model.encoders:
            if items := {place: each.media[name] for place, each in enumerate(questions) if name in each.media}:
                for (place, own), rows in zip(items.items(), self._features(name, [*items.values()]), strict=True):
                    media[place].append((own["positions"].to(device), rows))
        encoded = []
        bidirectional = self._session.config.model.bidirectional_media
        for question, own_media in zip(questions, media, strict=True):
            inputs, keys = question
            positions = inputs["position_ids"].to(device) if "position_ids" in inputs else None
            ahead = [own["positions"].tolist() for name, own in question.media.items() if name in bidirectional]
            encoded.append(
                Encoded(Prompt(inputs["input_ids"].to(device), own_media, positions, [*chain(*ahead)]), keys)
            )
        return encoded

    def _features(self, encoder: str, samples: Sequence[ModalityInput]) -> Sequence[Tensor]:
        """Encodes the items of several samples in one pass, and returns each sample's rows."""
        inputs = {key: torch.cat([own["inputs"][key] for own in samples]) for key in samples[0]["inputs"]}
        lengths = torch.cat([own["lengths"] for own in samples]).tolist()
        features = encoder_of(self._session.modules[encoder]).eval()(inputs, lengths)
        return features.split([len(own["positions"]) for own in samples])

    def _limit(self, encoded: Encoded) -> int:
        room = self._session.config.data.seq_length + 1 - encoded.prompt.tokens.size(1)
        return min(self._decoding.max_new_tokens, room)

    def _cached_tokens(self, batch: Sequence[Encoded]) -> int:
        longest = max(each.prompt.tokens.size(1) for each in batch)
        return len(batch) * (longest + max(map(self._limit, batch)))


def _media_bytes(questions: Sequence[Question]) -> int:
    return sum(x.nbytes for each in questions for own in each.media.values() for x in own["inputs"].values())


def _groups[T](items: Iterable[T], size: int, cost: Callable[[Sequence[T]], int], budget: int) -> Iterator[list[T]]:
    """Yields runs of up to `size` items. Only an item that is alone may cost more than the budget."""
    group: list[T] = []
    for item in items:
        if group and cost([*group, item]) > budget:
            yield group
            group = []
        group.append(item)
        if len(group) == size:
            yield group
            group = []
    if group:
        yield group


class Sampler:
    """Draws each sample's tokens from a generator of its own, which the seed and that sample alone have seeded."""

    def __init__(self, sampling: Sampling, batch: Sequence[Encoded]) -> None:
        self._warpers = LogitsProcessorList([TemperatureLogitsWarper(sampling.temperature)])
        if sampling.top_k:
            self._warpers.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p:
            self._warpers.append(TopPLogitsWarper(sampling.top_p))
        self._generators = [_generator(sampling.seed, each) for each in batch]

    def draw(self, logits: Tensor, samples: Sequence[int]) -> Tensor:
        """Returns a token for each row of `logits`. `samples` are those rows' places in the batch."""
        probabilities = self._warpers(cast(Any, None), cast(Any, logits)).softmax(1)  # Warpers read no earlier tokens.
        rows = zip(probabilities, samples, strict=True)
        return torch.cat([torch.multinomial(row, 1, generator=self._generators[sample]) for row, sample in rows])


def _generator(seed: int, encoded: Encoded) -> torch.Generator:
    tokens = encoded.prompt.tokens
    digest = hashlib.sha256(ascii((seed, tokens.tolist(), sorted(encoded.media_keys))).encode()).digest()
    return torch.Generator(tokens.device).manual_seed(int.from_bytes(digest[:8]))
