"""Notices when the media files behind an index's verdicts are no longer as they were."""

import os
from collections.abc import Iterable

from ..modalities.encoder import Modality
from ..readers.files import stamp
from .store import Store, StoreWriter

_PATHS_PER_ROW = 4096


class MediaWatch:
    """A usable image's verdict is only that it exists, so images are looked at again only if their folder changes.

    One that is overwritten is decoded as it is then. Clips and the files of bad records are looked at on every start.
    """

    def __init__(self, writer: StoreWriter) -> None:
        self._writer = writer
        self._pending: dict[str, dict[str, list[int] | None]] = {"stamps": {}, "images": {}, "folders": {}}

    def add(self, files: Iterable[tuple[str, Modality]], *, usable: bool) -> None:
        for path, modality in files:
            if usable and modality == "image":
                self._pending["images"][path] = None
                if (folder := path.rpartition(os.sep)[0]) not in self._pending["folders"]:
                    self._pending["folders"][folder] = stamp(folder)
            else:
                self._pending["stamps"][path] = stamp(path)
        if sum(map(len, self._pending.values())) >= _PATHS_PER_ROW:
            self.flush()

    def flush(self) -> None:
        for column, paths in self._pending.items():
            self._writer.add_json(column, paths)
            paths.clear()


def media_changed(store: Store) -> bool:
    def entries(column: str) -> Iterable[tuple[str, object]]:
        return (entry for number in range(store.rows(column)) for entry in store.json(column, number).items())

    if any(stamp(path) != then for path, then in entries("stamps")):
        return True
    changed = {folder for folder, then in entries("folders") if stamp(folder) != then}
    return bool(changed) and any(
        path.rpartition(os.sep)[0] in changed and stamp(path)[0] <= 0 for path, _ in entries("images")
    )
