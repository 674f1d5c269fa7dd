"""Decodes all of a corpus's media, to find the bad records that the index cannot."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from .corpus import Corpus
from .modalities.registry import MODALITIES
from .sample import decode_failure

_SAMPLES_AT_ONCE = 256
_MOST_THREADS = 8


def survey(corpus: Corpus) -> Iterator[str | None]:
    """Yields, for each sample in turn, its name and the cause if it is bad, and None if it is not."""

    def problem_of(sample_id: int) -> str | None:
        if not any(counts[sample_id] for counts in corpus.index.placeholders.values()):
            return corpus.index.bad.get(sample_id)
        for item in corpus.sample(sample_id).media:
            encoder = corpus.encoders[item.encoder]
            try:
                encoder.prepare(MODALITIES[encoder.modality].decode(item, encoder, corpus.settings))
            except Exception as error:  # Decoders raise many types for a damaged file.
                return decode_failure(corpus, sample_id, item, error)
        return None

    # Threads are enough, because the decoders release the interpreter's lock.
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for ids in batched(range(len(corpus)), _SAMPLES_AT_ONCE):
            yield from pool.map(problem_of, ids)
