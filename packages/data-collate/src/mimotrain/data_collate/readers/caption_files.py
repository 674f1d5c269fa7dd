"""Reads a folder in which each image or clip has its caption beside it, in a text file of the same name."""

import glob
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from ..modalities.registry import modality_of
from ..settings import DataError
from .base import ReadOptions, RecordReader, Records
from .text_stream import read_chunks, too_large


class CaptionFilesReader(RecordReader):
    """`cat.png` with `cat.txt`, at any depth. Either without the other is a bad record."""

    title = "caption files"
    suffixes = (".txt", ".caption")
    reads_folder = True

    def files_read(self, path: Path) -> list[Path]:
        # The media too, because which of them there are decides the records.
        files = (file for file in files_below(path) if file.suffix.lower() in self.suffixes or modality_of(file.name))
        return sorted(files, key=lambda file: (file.with_suffix(""), file.suffix))

    def records(self, path: Path, options: ReadOptions) -> Records:
        for stem, files in groupby(self.files_read(path), key=lambda file: file.with_suffix("")):
            try:
                record: object = _pair(list(files), options.max_characters)
            except DataError as error:
                record = error
            yield f"pair {stem.relative_to(path)}", record


def files_below(folder: Path) -> Iterator[Path]:
    """Yields a folder's files at any depth, without hidden files, READMEs and licences."""
    # Unlike Path.rglob, glob leaves out hidden files, such as the ._train.json that macOS writes.
    paths = (folder / name for name in glob.iglob("**", root_dir=folder, recursive=True))
    return (path for path in paths if path.stem.lower() not in ("readme", "license") and path.is_file())


def _pair(files: list[Path], limit: int) -> dict[str, object]:
    media = [(modality, file) for file in files if (modality := modality_of(file.name))]
    captions = [file for file in files if not modality_of(file.name)]
    if not media or not captions:
        raise DataError(f"{files[0].name} has no {'caption file' if media else 'image or clip'} of the same name.")
    if len(captions) > 1 or len(dict(media)) < len(media):
        raise DataError(f"it is unclear which of {', '.join(file.name for file in files)} go together.")
    if captions[0].stat().st_size > 4 * limit:
        raise DataError(too_large(limit))
    record: dict[str, object] = {modality: str(file.absolute()) for modality, file in media}
    return record | {"caption": "".join(read_chunks(captions[0])).strip()}
