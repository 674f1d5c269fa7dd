"""Keeps indexes on disk. One process builds each, and the others wait for it."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..settings import DataError
from .media_watch import media_changed
from .store import Store, StoreWriter


def cached_store(cache_dir: str | None, identity: object, build: Callable[[StoreWriter], None]) -> Store:
    """Return the store for `identity`, which is JSON that holds all that its contents depend on."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mimotrain", "index")
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    folder = Path(cache_dir or default).expanduser().absolute() / key
    try:
        # With no lock, so that all ranks check at once, and a finished cache may be read-only.
        seen = _newest(folder)
        if seen and not media_changed(seen):
            return seen
        with _locked(folder):
            newest = _newest(folder)
            if newest and (not seen or newest.folder != seen.folder):
                return newest
            return _build(folder, build)
    except OSError as error:
        raise DataError(
            f"the index cannot be written to {folder}: {error.strerror or error}.\n"
            "Set data.cache_dir to a folder that you can write, with room for the data's tokens."
        ) from error


def _newest(folder: Path) -> Store | None:
    try:
        return Store(max(folder.glob("built-*")))
    except (OSError, ValueError):  # There is none, or something has deleted a part of it.
        return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # The system releases it if its holder is killed.
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a child was forked meanwhile.


def _build(folder: Path, build: Callable[[StoreWriter], None]) -> Store:
    draft = folder / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        with closing(StoreWriter(draft)) as writer:
            build(writer)
        for old in folder.glob("built-*"):
            shutil.rmtree(old, ignore_errors=True)
        return Store(draft.rename(folder / f"built-{time.time_ns()}"))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
