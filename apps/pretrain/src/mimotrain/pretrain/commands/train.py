"""Train a model."""

import argparse
import os

from mimotrain.pretrain.commands.arguments import add_config, positive
from mimotrain.pretrain.config import ConfigError, Plan, load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--nproc", metavar="N", type=positive, help="start N ranks on this machine (default: 1)")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if args.nproc and launched > 1:
        raise ConfigError(f"--nproc starts its own ranks, but a launcher has already started {launched}. Drop --nproc.")

    Plan.of(config, args.nproc or launched)

    if all(module.hidden_size <= 128 for module in (config.model.language, *config.model.encoders.values())):
        # More threads gain nothing on matrices this small, and on a busy machine they wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")

    if args.nproc and args.nproc > 1:
        from mimotrain.pretrain.launch import launch

        return launch(["train", args.config, *args.overrides], args.nproc)

    from mimotrain.pretrain.loop import pretrain

    pretrain(config)
    return 0
