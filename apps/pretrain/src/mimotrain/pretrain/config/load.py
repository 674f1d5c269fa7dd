"""From a recipe's name or a YAML file, plus overrides, to a `Config`, and back."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from mimotrain.mimo_models import ModelError, with_module_sources
from mimotrain.pretrain.config import yaml_text
from mimotrain.pretrain.config.errors import ConfigError, explain, suggest
from mimotrain.pretrain.config.free_form import Quoted, typed
from mimotrain.pretrain.config.limits import check_references
from mimotrain.pretrain.config.overrides import apply_overrides, parse_overrides
from mimotrain.pretrain.config.paths import locate_paths
from mimotrain.pretrain.config.schema import Config
from mimotrain.pretrain.config.tier import check_remote_code

RECIPES = Path(__file__).parents[1] / "recipes"
RESOLVED_CONFIG = "config.resolved.yaml"
"""Holds a run's settings where the config.yaml in its folder is the user's own."""
STORED_MARK = "# mimotrain replaces this file"
"""Begins the settings that a run writes into its folder."""


def recipe_names() -> list[str]:
    """Returns the names of the built-in recipes."""
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(
    name_or_path: str | os.PathLike[str], overrides: Iterable[str] = (), *, trust_code: bool = False
) -> Config:
    """Reads a recipe or a YAML file by itself, with overrides. `pretrain.load_config` also asks the file's run."""
    path = find_config(name_or_path)
    config = _merged(read_values(path), path, overrides, trust_code)
    check_remote_code(config.model, trust_code)
    return config


def overridden(config: Config, overrides: Iterable[str], *, trust_code: bool = False) -> Config:
    """Returns a copy of `config` with the overrides applied. Code that another model brings needs `trust_code`."""
    changed = _merged(escaped(config.model_dump(mode="json")), Path("config"), overrides, trust_code)
    if _code_of(changed) != _code_of(config):
        check_remote_code(changed.model, trust_code)
    return changed


def _code_of(config: Config) -> tuple[str | None, list[str]]:
    return config.model.language.from_pretrained, config.model.remote_code


def _merged(values: dict[str, object], path: Path, overrides: Iterable[str], trust_code: bool) -> Config:
    changes = parse_overrides(overrides)
    located = locate_paths(resolved(values, path, changes), path.parent, changes)
    return validated(with_export_spelt_out(located, trust_code))


def with_export_spelt_out(values: dict[str, object], trust_code: bool = False) -> dict[str, object]:
    """Returns the values with each module of an export that `model.from_pretrained` names. Paths must be located."""
    if not isinstance(model := values.get("model"), dict):
        return values
    try:
        return values | {"model": with_module_sources(model, trust_code)}
    except ModelError as error:
        raise ConfigError(f"model.from_pretrained: {error}") from None


def read_values(path: Path) -> dict[str, object]:
    return yaml_text.read(path, Config.model_fields)


def resolved(values: dict[str, object], path: Path, changes: Mapping[str, object]) -> dict[str, object]:
    """Returns the values of the file at `path` with these overrides, and with each reference filled in."""
    try:
        tree = OmegaConf.create(values, flags={"allow_objects": True})  # For `Quoted`.
        apply_overrides(tree, changes, path.parent)
        check_references(OmegaConf.to_container(tree))
        filled_in = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
        return cast(dict[str, object], typed(filled_in, Config))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or path}: {str(error).splitlines()[0]}") from None


def stamp(text: str) -> str:
    """Returns the first line of a run's config.yaml, given the rest."""
    return f"{STORED_MARK}, unless you edit it. Checksum: {zlib.crc32(text.encode()):08x}\n"


def is_stamped(path: Path) -> bool:
    """Tells whether a file is as a run wrote it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return text.startswith(stamp(text.partition("\n")[2]))


def dump_config(config: Config) -> str:
    """Returns YAML with every key spelt out, which `load_config` reads back as an equal config."""
    return yaml_text.dump(escaped(config.model_dump(mode="json")))


def find_config(name_or_path: str | os.PathLike[str]) -> Path:
    names = recipe_names()
    if name_or_path in names:
        return RECIPES / f"{name_or_path}.yaml"
    path = Path(os.path.expanduser(name_or_path))
    if not os.path.exists(path):
        raise ConfigError(
            f"{path} is neither a file nor a built-in recipe ({', '.join(names)}).{suggest(str(path), names)}"
        )
    return path


def validated(values: Any) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        empty = [e["loc"] for e in error.errors() if e["input"] is None and e["type"] in ("model_type", "dict_type")]
        if not empty:
            raise explain(error, Config, values) from None
    # A section with nothing in it, such as a bare `parallel:` or `model.encoders.image=null`, is one that is absent.
    for *parents, name in empty:
        del reduce(getitem, parents, values)[name]
    return validated(values)


def escaped(value: Any) -> Any:
    """Keeps text from being read as a number, a truth value or, where it has `${`, a reference."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return Quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", value)) if isinstance(value, str) else value
