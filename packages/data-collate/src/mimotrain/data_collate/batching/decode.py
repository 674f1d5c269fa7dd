"""Decodes a micro-batch's media into each encoder's input tensors."""

import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..modalities.files import ChangedFile, MediaItem
from ..modalities.media_encoder import MediaEncoder
from ..modalities.registry import MODALITIES
from ..sample import SampleSource, decode_failure
from .repeats import Repeat

type EncoderInputs = dict[str, dict[str, Tensor]]
"""Each encoder's input tensors by name, those of all items along the first axis."""


def media_of(corpus: SampleSource, sample_ids: Sequence[int], encoders: Collection[str]) -> list[tuple[int, MediaItem]]:
    """Returns all that these samples hold for the named encoders, as (sample id, item) pairs."""
    return [(i, item) for i in sample_ids for item in corpus.sample(i).media if item.encoder in encoders]


def decode_media(
    corpus: SampleSource, sample_ids: Sequence[int], encoders: Collection[str]
) -> tuple[EncoderInputs, dict[int, str]]:
    """Returns the named encoders' inputs for these samples, and a message for each sample that failed."""
    decoder = MediaDecoder(corpus)
    return decoder.inputs(media_of(corpus, sample_ids, encoders), encoders), decoder.failed


class MediaDecoder:
    """Decodes the items of one step, and gives floating-point tensors the type `dtype`.

    A sample's failure is never raised: the other ranks do not see it, and would wait for this one for ever.
    """

    def __init__(self, corpus: SampleSource, dtype: torch.dtype | None = None) -> None:
        self.failed: dict[int, str] = {}
        """A message for each sample with an item that blank inputs stand in for."""
        self._corpus, self._dtype = corpus, dtype
        self._last: tuple[object, Any] = None, None
        self._kept: dict[int, tuple[dict[str, Tensor], Exception | None]] = {}

    def inputs(
        self, items: Sequence[tuple[int, MediaItem]], encoders: Collection[str], repeats: Sequence[Repeat] = ()
    ) -> EncoderInputs:
        """Returns each encoder's inputs for these (sample id, item) pairs. With `repeats`, each is prepared once."""
        prepared: dict[str, list[dict[str, Tensor]]] = {name: [] for name in encoders}
        for (sample_id, item), repeat in zip(items, repeats or [Repeat(0, 0, 0)] * len(items), strict=True):
            tensors, error = self._kept.pop(repeat.item) if repeat.earlier else self._prepare(item)
            if repeat.later:
                self._kept[repeat.item] = tensors, error
            if error:
                self.failed.setdefault(sample_id, decode_failure(self._corpus, sample_id, item, error))
            prepared[item.encoder].append(tensors)
        return {name: _joined(tensors, self._corpus.encoders[name]) for name, tensors in prepared.items()}

    def _prepare(self, item: MediaItem) -> tuple[dict[str, Tensor], Exception | None]:
        encoder, modality, failure = self._corpus.encoders[item.encoder], MODALITIES[item.modality], None
        try:
            # Encoders that share a file come one after another. Each takes frames of its own from a video.
            if self._last[0] != (wanted := (item.file, encoder.sampling_rate, item.header.frames and item.encoder)):
                self._last = wanted, modality.decode(item, encoder, self._corpus.settings)
            tensors = encoder.prepare(self._last[1])
        except ChangedFile:
            raise
        except Exception as error:  # Decoders raise many types for a damaged file.
            # If the fault is in `prepare` and not in the file, it is raised here.
            tensors, failure = encoder.prepare(modality.blank(item, encoder)), error
        if self._dtype:
            tensors = {key: x.to(self._dtype) if x.is_floating_point() else x for key, x in tensors.items()}
        return tensors, failure


def _joined(items: Sequence[dict[str, Tensor]], encoder: MediaEncoder) -> dict[str, Tensor]:
    join = torch.cat if encoder.layout else torch.stack
    return {key: join([item[key] for item in items]) for key in items[0]} if items else {}


class LazyInputs(Mapping[str, Tensor]):
    """An encoder's inputs on a rank that does not run it, decoded only if someone reads them.

    Failures are blank here too. The rank that runs the encoder reports them.
    """

    def __init__(self, corpus: SampleSource, sample_ids: Sequence[int], encoder: str) -> None:
        self._corpus = corpus
        self._sample_ids = sample_ids
        self._encoder = encoder

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        inputs, _ = decode_media(self._corpus, self._sample_ids, [self._encoder])
        return inputs[self._encoder]

    @property
    def changed(self) -> bool:
        """Whether a reader has written to the tensors, which the encoder's own rank would never see."""
        return any(tensor._version for tensor in vars(self).get("_tensors", {}).values())

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def thumbnail(corpus: SampleSource, sample_id: int, side: int = 160) -> bytes | None:
    """Returns a PNG of at most `side` pixels of a sample's first image, or None if it has none that can be read."""
    item = next((item for item in corpus.sample(sample_id).media if item.modality == "image"), None)
    if not item:
        return None
    try:
        image = MODALITIES[item.modality].decode(item, corpus.encoders[item.encoder], corpus.settings)
    except Exception:  # Decoders raise many types for a damaged file.
        return None
    image.thumbnail((side, side))
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
