"""Arguments that several commands take."""

import argparse
import os
from collections.abc import Callable

from mimotrain.pretrain.config import ConfigError, recipe_names
from mimotrain.pretrain.config.limits import MOST_LOCAL_RANKS


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a recipe: {', '.join(recipe_names())}")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in optimizer.lr=1e-3 or --optimizer.lr=1e-3"
    )


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", metavar="N", type=at_most(MOST_LOCAL_RANKS), help="start N ranks on this machine (default: 1)"
    )


def rank_count(args: argparse.Namespace) -> int:
    """Returns the number of ranks in the job: `--nproc`, or else as many as a launcher has started."""
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if args.nproc and launched > 1:
        raise ConfigError(f"--nproc starts its own ranks, but a launcher has already started {launched}. Drop --nproc.")
    return args.nproc or launched


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def at_most(largest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if positive(text) > largest:
            raise argparse.ArgumentTypeError(f"{text} is more than {largest:,}")
        return int(text)

    return count
