"""Train a model."""

import argparse
import os

from mimotrain.batchsize import BatchSchedule
from mimotrain.pretrain.config import ConfigError, Horizon, load_config, recipe_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a recipe: {', '.join(recipe_names())}")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="as in optimizer.lr=1e-3 or --optimizer.lr=1e-3"
    )
    parser.add_argument("--nproc", metavar="N", type=_rank_count, help="start N ranks on this machine (default: 1)")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if args.nproc and launched > 1:
        raise ConfigError(f"--nproc starts its own ranks, but a launcher has already started {launched}. Drop --nproc.")

    schedule = BatchSchedule(config.batch, seq_length=config.data.seq_length, data_parallel_size=args.nproc or launched)
    schedule.check(consumed=0)
    Horizon.of(config, schedule)

    if args.nproc and args.nproc > 1:
        from mimotrain.pretrain.launch import launch

        return launch(["train", args.config, *args.overrides], args.nproc)

    from mimotrain.pretrain.loop import pretrain

    pretrain(config)
    return 0


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
