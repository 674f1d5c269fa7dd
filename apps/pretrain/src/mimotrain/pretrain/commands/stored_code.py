"""The one gate for code that a run folder names: a run may come from anyone, so its code is not run unasked.

A data set's script needs no gate, because it is never run. `load_config` gates an export's code, and an `auto_map`'s.
"""

import argparse
import os
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from pathlib import Path

from mimotrain.data_collate import list_sources
from mimotrain.pretrain.checkpoints.run_config import is_stored
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.config.load import find_config
from mimotrain.pretrain.config.tier import check_remote_code


class Code(Enum):
    """The kinds of code that a config can name."""

    ENCODERS = auto()
    PROJECTORS = auto()
    TRAIN_PREPROCESS = auto()
    VALID_PREPROCESS = auto()


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="run the classes and preprocess functions that a run or an export names",
    )


def check_stored_code(args: argparse.Namespace, origin: str | Path, config: Config, needed: Collection[Code]) -> None:
    """Raises if `config`, which a run stored at `origin`, names `needed` code that the user has not asked for."""
    if args.trust_code:
        return
    check_remote_code(config.model, trust_code=False)
    named = {key: name for kind, key, name in _named_code(config) if kind in needed}
    if unasked := {key: name for key, name in named.items() if not _is_given(key, name, args.overrides)}:
        listing = "".join(f"\n  {key}={name}" for key, name in unasked.items())
        raise ConfigError(
            f"{origin} was stored by a run, and names code that is not run unasked:{listing}\n"
            "If you trust that code, add --trust-code. If it has moved, give its new place in an override of that key."
        )


def check_config_file(args: argparse.Namespace, name: str, config: Config, needed: Collection[Code]) -> None:
    """Does the same for a config from a file or a recipe, if it is one that a run stored."""
    if is_stored(find_config(name)):
        check_stored_code(args, name, config, needed)


def _named_code(config: Config) -> Iterator[tuple[Code, str, str]]:
    """Yields the kind, the key and the value of each setting that names code."""
    for key, name in config.model.user_classes.items():
        is_encoder = key.count(".") == 3
        yield Code.ENCODERS if is_encoder else Code.PROJECTORS, key, name
    held_out_key = "data.train" if config.data.valid_fraction else "data.valid"
    for kind, key, sources in [
        (Code.TRAIN_PREPROCESS, "data.train", config.data.train),
        (Code.VALID_PREPROCESS, held_out_key, config.data.held_out_from),
    ]:
        for number, source in enumerate(list_sources(sources or ())):
            if source.preprocess:
                place = f"{key}.{number}" if isinstance(sources, tuple) else key
                yield kind, f"{place}.preprocess", source.preprocess


def _is_given(key: str, name: str, overrides: Collection[str]) -> bool:
    """Tells whether an override of the key, or of a section around it, spells the code out.

    One such as `data.valid=${data.train}` does not: it takes whatever the run stored.
    """
    for override in overrides:
        section, _, value = override.removeprefix("--").partition("=")
        section = re.sub(r"\[(\d+)\]", r".\1", section)
        if f"{key}.".startswith(f"{section}.") and name in value.replace("~/", os.path.expanduser("~/")):
            return True
    return False
