"""Finds a pretrained model's files, in a folder or on the hub."""

from pathlib import Path
from typing import Any

from ..errors import ModelError


def find_file(source: str, name: str) -> Path | None:
    """Returns the model's file called `name`, downloaded if need be, or None if it has none."""
    from transformers.utils import cached_file

    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    try:
        found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise _unreadable(source, error) from None
    return Path(found) if found else None


def read_config(source: str) -> Any:
    """Returns the model's config as transformers reads it: a config.json leaves out its class's defaults."""
    import transformers

    if not find_file(source, "config.json"):
        raise ModelError(f"from_pretrained {source} has no config.json. Give a model's folder, or its name on the hub.")
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns about parts that we do not use, such as a text tower.
    try:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # Its validators raise types of their own.
        raise _unreadable(source, error) from None
    finally:
        transformers.logging.set_verbosity(level)


def _unreadable(source: str, error: Exception) -> ModelError:
    cause = str(error).strip().partition("\n")[0]
    return ModelError(f"from_pretrained {source} cannot be read, as a folder or from the hub: {cause}")
