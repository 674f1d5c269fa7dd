"""Arguments that several commands take, and the checkpoint that RUN names."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.kept_files import with_kept_files
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.commands.stored_code import Code, add_trust_code, check_stored_code
from mimotrain.pretrain.config import Config, ConfigError, differences, overridden, recipe_names
from mimotrain.pretrain.config.limits import MOST_LOCAL_RANKS
from mimotrain.pretrain.terminal import printable


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a recipe: {', '.join(recipe_names())}")
    add_overrides(parser)
    add_trust_code(parser)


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


def add_run_argument(parser: argparse.ArgumentParser, also: str = "") -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help=f"a run's output_dir, or one of its checkpoints{also}")
    add_trust_code(parser)


def open_checkpoint(args: argparse.Namespace, uses: str, runs: Collection[Code]) -> tuple[store.Checkpoint, Config]:
    """Returns RUN's newest whole checkpoint, and its config with the overrides and without its layout.

    `uses` is a pattern for the start of the keys that the command reads, besides the places of pretrained files.
    `runs` has the kinds of code that it runs. The `bitwise` keys stay as far as the run's layout raised them.
    """
    with activity("Checking the checkpoint's files"):
        checkpoint = store.find_at(args.run, "RUN", Manifest.altered_files)
    for warning in checkpoint.warnings:
        print(printable(warning), file=sys.stderr)
    found = Places.of(checkpoint).found(checkpoint.manifest.config)
    terms = checkpoint.manifest.bitwise_conditions
    keys = [f"bitwise.{key}={terms[key]}" for key in ("max_tp", "max_cp") if key in terms]
    stored = overridden(found, ["parallel=null", "train.eval_interval=null", *keys])
    config = overridden(stored, args.overrides, trust_code=args.trust_code)
    named = {override.removeprefix("--").partition("=")[0] for override in args.overrides}
    check_stored_code(args, args.run, config, runs)
    classes = stored.model.user_classes.keys() & config.model.user_classes.keys()
    for key in differences(stored, config):
        if key not in classes and not re.match(f"{uses}|tokenizer|.*from_pretrained", key):
            raise ConfigError(f"{key} does nothing in {args.command}. Remove it; --help lists the command's options.")
    return checkpoint, with_kept_files(config, checkpoint, named)
