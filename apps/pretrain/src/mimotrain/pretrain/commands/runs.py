"""The RUN argument of the commands that read a checkpoint."""

import argparse
import re
import sys
from pathlib import Path

from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.config import Config, ConfigError, differences, overridden


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's output_dir, or one of its checkpoints")


def open_checkpoint(args: argparse.Namespace, uses: str) -> tuple[store.Checkpoint, Config]:
    """Returns RUN's newest whole checkpoint, and its config with the overrides and without its layout.

    `uses` is a pattern for the start of the keys that the command reads, besides the places of pretrained files.
    """
    checkpoint = store.find_at(args.run, "RUN", Manifest.altered_files)
    for warning in checkpoint.warnings:
        print(warning, file=sys.stderr)
    stored = overridden(checkpoint.manifest.config, ["parallel=null", "train.eval_interval=null"])
    config = overridden(stored, args.overrides)
    for key in differences(stored, config):
        if not re.match(f"{uses}|tokenizer|.*from_pretrained", key):
            raise ConfigError(f"{key} does nothing in {args.command}. Remove it; --help lists the command's options.")
    return checkpoint, config
