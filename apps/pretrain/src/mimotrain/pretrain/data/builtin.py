"""The built-in recipes' data, written as ordinary files so that it takes the same path as a user's own."""

import gzip
import itertools
import json
import os
import platform
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from mimotrain.pretrain.config import ConfigError

PREFIX = "builtin:"
TRAINING_DIGITS = 1500


def _write_digits(folder: Path) -> None:
    table = gzip.decompress((Path(__file__).parents[1] / "recipes" / "digits.csv.gz").read_bytes()).decode()
    (folder / "images").mkdir()
    records = []
    for number, row in enumerate(table.split()):
        *pixels, label = row.split(",")
        image = f"images/{number:04}.png"
        Image.frombytes("L", (8, 8), bytes(int(pixel) * 255 // 16 for pixel in pixels)).save(folder / image)
        turns = [{"from": "human", "value": "<image>\nDigit?"}, {"from": "gpt", "value": label}]
        records.append({"id": f"{number:04}", "image": image, "conversations": turns})
    for split, part in (("train", records[:TRAINING_DIGITS]), ("valid", records[TRAINING_DIGITS:])):
        (folder / f"{split}.json").write_text(json.dumps(part, indent=1), encoding="utf-8")


def _write_text(folder: Path) -> None:
    from pydoc_data.topics import topics

    # Topics quote each other at length, so a repeated paragraph is kept once, or it could land in both parts.
    paragraphs = list(dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n")))
    cut = len(paragraphs) * 19 // 20
    for split, part in (("train", paragraphs[:cut]), ("valid", paragraphs[cut:])):
        (folder / f"{split}.txt").write_text("\n\n".join(part) + "\n", encoding="utf-8")


def _write_preferences(folder: Path) -> None:
    """Prefers the bare right answer to a wrong one, and to a wordy one. No two numbers meet in both parts."""
    records = []
    pairs = list(itertools.combinations(range(10, 100), 2))
    # `random()` alone gives the same numbers in every version of Python.
    draw = random.Random(0).random
    for number, pair in enumerate(sorted(pairs, key=lambda _: draw())[:900]):
        a, b = pair if draw() < 0.5 else reversed(pair)
        rejected = str(min(a, b)) if number % 3 else f"The larger of the two numbers is {max(a, b)}."
        records.append({"prompt": f"Which is larger, {a} or {b}?", "chosen": str(max(a, b)), "rejected": rejected})
    for split, part in (("train", records[:800]), ("valid", records[800:])):
        (folder / f"{split}.json").write_text(json.dumps(part, indent=1), encoding="utf-8")


def _write_sums(folder: Path) -> None:
    """Asks for sums, and answers in a sentence. No two numbers meet in both parts."""
    draw = random.Random(0).random
    pairs = sorted(itertools.combinations(range(2, 50), 2), key=lambda _: draw())[:520]
    records = [{"prompt": f"What is {b} plus {a}?", "completion": f"{b} plus {a} is {a + b}."} for a, b in pairs]
    for split, part in (("train", records[:500]), ("valid", records[500:])):
        (folder / f"{split}.json").write_text(json.dumps(part, indent=1), encoding="utf-8")


_DATA_SETS = {
    "digits": ("digits-v1", ".json", _write_digits),
    "preferences": ("preferences-v1", ".json", _write_preferences),
    "sums": ("sums-v1", ".json", _write_sums),
    "text": (f"text-v1-python{platform.python_version()}", ".txt", _write_text),
}
"""Each one's folder, suffix and writer. Raise the version when the writer changes: a copy is never rewritten."""


def resolve_source(source: str) -> str:
    """Returns the file behind a name like `builtin:digits/train`, written on first use, or else `source` itself."""
    if not source.startswith(PREFIX):
        return source
    names = [f"{PREFIX}{name}/{split}" for name in _DATA_SETS for split in ("train", "valid")]
    if source not in names:
        raise ConfigError(f"{source} is not a built-in data set. Use one of {', '.join(names)}.")
    name, split = source.removeprefix(PREFIX).split("/")
    folder_name, suffix, write = _DATA_SETS[name]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mimotrain" / folder_name
    file = folder / f"{split}{suffix}"
    try:
        if not file.exists():
            _publish(write, folder)
    except OSError as error:
        raise ConfigError(
            f"cannot write {source} to {folder}: {error.strerror}.\nSet XDG_CACHE_HOME to a folder that you can write."
        ) from None
    if not file.exists():
        raise ConfigError(f"the cached copy of {source} is incomplete. Delete {folder}, and it is written again.")
    return str(file)


def _publish(write: Callable[[Path], None], folder: Path) -> None:
    """Writes a data set and renames it into place, so that ranks that start together need no lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".writing-") as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        write(draft)
        try:
            draft.rename(folder)
        except OSError:
            # Losing the race is fine: the winner wrote the same files.
            if not folder.is_dir():
                raise
