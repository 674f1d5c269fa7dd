"""Lays consecutive samples out as columns of the index. `reading` reads them back."""

import hashlib
import json
import os
import zlib
from array import array
from collections.abc import Collection, Mapping

import numpy as np

from ..modalities.files import MediaFile, Span
from ..sample import Sample, padding_sample
from .store import Columns

_LAST_LOT = b"\xff" * 8


class IndexBlock:
    """The columns of some consecutive samples. Sample ids and token positions count from its start."""

    def __init__(self, encoders: Collection[str]) -> None:
        self.columns = Columns()
        self._encoders = list(encoders)
        self._media_rows: dict[bytes, int] = {}
        """The media that have been copied into the block, so that none is copied twice."""

    def add_sample(
        self,
        name: str,
        sample: Sample,
        media_root: str = "",
        exchange: object = None,
        kept: Mapping[str, object] | None = None,
        text: str = "",
    ) -> None:
        """Adds a sample. Its digest has the paths of its media from `media_root` on, which ends in a separator.

        Its lot, by which `data.max_valid_samples` chooses, has its `text` in place of its tokens, if that is given.
        Models with different tokenizers then get the same choice.
        """
        columns, names = self.columns, [_lasting_name(item.file, media_root) for item in sample.media]
        columns.add_row("tokens", sample.tokens.tobytes())
        columns.add_row("flags", sample.targets.tobytes())
        media = [
            [encoder, self._stored(file), modality, [*size, size.times, size.list_fps], *rest]
            for encoder, file, modality, size, *rest in sample.media
        ]
        columns.add_json("details", [name, exchange, media, sample.fork, kept])
        digest = _digest(sample, names, kept) if len(sample) else bytes(8)
        columns.append("digests", digest)
        lot = _lot(text, names) if text else digest
        columns.append("lots", lot if len(sample) else _LAST_LOT)
        columns.append("first-media", array("q", [0]))
        columns.append("lengths", array("i", [len(sample)]))
        columns.append("targets", array("i", [int(np.count_nonzero(sample.targets))]))
        for number, encoder in enumerate(self._encoders):
            items = sample.media_for(encoder)
            counts, costs = [item.length for item in items], [item.cost for item in items]
            columns.add_row(f"costs-{number}", array("d", costs))
            columns.append(f"cost-{number}", array("d", [sum(costs)]))
            columns.add_row(f"items-{number}", array("i", counts))
            columns.append(f"placeholders-{number}", array("i", [sum(counts)]))

    def add_bad_record(self, name: str, cause: str, pad_id: int) -> None:
        self.columns.append("bad", array("q", [len(self.columns.data["lengths"]) // 4]))
        self.columns.add_json("causes", f"{name}: {cause}")
        self.add_sample(name, padding_sample(pad_id, 0))

    def start_document(self, name: str) -> None:
        self.columns.append("document-starts", array("q", [len(self.columns.data["text"]) // 4]))
        self.columns.add_json("documents", name)

    def add_windows(self, lengths: np.ndarray) -> None:
        """Adds the sizes of windows of text, int32 [windows], whose tokens are stored elsewhere."""
        self.columns.append("lengths", lengths.tobytes())
        self.columns.append("targets", lengths.tobytes())
        for number in range(len(self._encoders)):
            self.columns.append(f"placeholders-{number}", bytes(lengths.nbytes))
            self.columns.append(f"cost-{number}", bytes(8 * len(lengths)))
            self.columns.add_empty_rows(f"items-{number}", len(lengths))
            self.columns.add_empty_rows(f"costs-{number}", len(lengths))

    def _stored(self, file: MediaFile) -> list[object]:
        """Returns a file as JSON. Bytes that cannot be reached in place are copied, and named by their row."""
        frames = [self._stored(frame) for frame in file.frames]
        if file.content is None or isinstance(file.content, Span):
            return [file.path, file.content, file.time_range, frames]
        if (content := bytes(file.content)) not in self._media_rows:
            self.columns.add_row("media", content)
            self._media_rows[content] = len(self._media_rows)
        return [file.path, self._media_rows[content], file.time_range, frames]


def _lot(text: str, names: list[object]) -> bytes:
    files = dict.fromkeys(map(repr, names))  # Several encoders may take one file.
    return hashlib.blake2b("".join([text, *files]).encode(errors="surrogatepass"), digest_size=8).digest()


def _digest(sample: Sample, names: list[object], kept: Mapping[str, object] | None) -> bytes:
    digest = hashlib.blake2b(sample.tokens.tobytes() + sample.targets.tobytes() + repr(names).encode(), digest_size=8)
    if sample.fork or kept:  # Checkpoints hold the digests of samples that have neither.
        digest.update(json.dumps([sample.fork, kept or {}], sort_keys=True).encode())
    return digest.digest()


def _lasting_name(file: MediaFile, media_root: str) -> object:
    """Returns what tells a file from the others, and stays the same if the data is moved."""
    if file.frames:
        return [_lasting_name(frame, media_root) for frame in file.frames]
    if isinstance(file.content, bytes | memoryview):
        name = str(zlib.crc32(file.content))
    elif file.content is None and file.path.startswith(media_root):
        name = file.path.removeprefix(media_root)
    else:
        name = os.path.basename(file.path)
    return name, *(file.time_range or ())
