"""The RUN argument."""

import argparse
import sys
from pathlib import Path

from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.config import Config, ConfigError, differences, overridden

_USED = ("data.", "batch.micro_batch_size", "parallel.", "precision", "tokenizer")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's output_dir, or one of its checkpoints")


def open_run(args: argparse.Namespace) -> tuple[store.Checkpoint, Config]:
    """The newest whole checkpoint, and its config with the overrides and without its layout."""
    checkpoint = store.named(args.run, "RUN", Manifest.altered_files)
    for folder, fault in checkpoint.passed_over.items():
        print(f"warning: {folder} is damaged: {fault}. Taking the checkpoint before it.", file=sys.stderr)
    stored = overridden(checkpoint.manifest.config, ["parallel=null"])
    config = overridden(stored, args.overrides)
    for key in differences(stored, config):
        if not key.startswith(_USED) and not key.endswith(("from_pretrained", "eval_interval")):
            raise ConfigError(f"{key} does nothing in {args.command}, which uses the model as it was saved.")
    return checkpoint, config
