"""Finds a source's files, and reads their text however it was saved."""

import glob
import json
import re
from pathlib import Path

from .settings import DataError

_JSON = {".json", ".jsonl", ".ndjson"}
_TEXT = {".txt", ".text", ".md", ".rst"}
_TABLES = {".csv", ".tsv"}
_FORMS = "Data is LLaVA conversations (JSON or JSON Lines) or plain text."
_CONVERSATION_START = re.compile(r'\s*(\[\s*)?\{\s*".*"conversations"\s*:', re.DOTALL)


def find_files(source: str) -> list[Path]:
    """List the files of a file, folder or glob, sorted so that sample ids are the same on every machine."""
    if not source.strip():
        raise DataError("the data path is empty. Give a file, a folder or a glob.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _files_in(path)
    if path.is_file():
        return [path]
    files = sorted(match for match in map(Path, glob.glob(str(path), recursive=True)) if match.is_file())
    if not files:
        raise DataError(f"{source}: no such file or folder, and no file matches it (looked for {path.absolute()}).")
    return files


def _files_in(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob leaves out hidden files, such as the ._train.json that macOS writes.
    paths = (folder / name for name in glob.iglob("**", root_dir=folder, recursive=True))
    files = sorted(
        path
        for path in paths
        if path.suffix.lower() in _JSON | _TEXT and path.stem.lower() not in ("readme", "license") and path.is_file()
    )
    if not files:
        raise DataError(f"{folder} holds no file that ends in {', '.join(sorted(_JSON | _TEXT))}. {_FORMS}")
    kinds = {path.suffix.lower() in _JSON: path for path in files}
    if len(kinds) > 1:
        raise DataError(
            f"{folder} holds both JSON ({kinds[True].name}) and text ({kinds[False].name}). "
            f"Say which files are data with a glob, such as '{folder / '*'}{kinds[True].suffix}'."
        )
    return files


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a BOM. Every line ends in a line feed."""
    if path.suffix.lower() in _TABLES:
        raise DataError(f"{path}: tables cannot be read. {_FORMS}")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from error
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if b"\0" in content and encoding.startswith("utf-8"):
            raise DataError(f"{path} is a binary file. {_FORMS}") from error
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not {encoding.upper()}. "
            "Save the file as UTF-8."
        ) from error
    # Scraped text holds a stray NUL now and then; binary files are full of them.
    if text.count("\0") > 1 + len(text) // 100:
        raise DataError(f"{path} is a binary file. {_FORMS}")
    # Files joined with `cat` keep a BOM each.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def holds_records(path: Path, text: str) -> bool:
    """Tell JSON from prose. Conversations under another extension would otherwise train as text, braces and all."""
    return path.suffix.lower() in _JSON or bool(_CONVERSATION_START.match(text[:4096]))
