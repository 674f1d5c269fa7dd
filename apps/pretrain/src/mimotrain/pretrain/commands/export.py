"""Write a run's newest checkpoint as a Hugging Face folder."""

import argparse
import os
from pathlib import Path

from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.commands.arguments import add_overrides, add_run_argument, open_checkpoint
from mimotrain.pretrain.commands.libraries import loading_libraries
from mimotrain.pretrain.commands.stored_code import Code
from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a folder that is new or empty")
    add_overrides(parser)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapters for peft, and do not merge them")


def run(args: argparse.Namespace) -> int:
    checkpoint, config = open_checkpoint(args, r"data\.seq_length", [Code.ENCODERS])
    if args.adapter and not any(module.lora for module in (config.model.language, *config.model.encoders.values())):
        raise ConfigError(f"--adapter needs a run with model.language.lora or an encoder's, and {args.run} has none.")
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        raise ConfigError(f"{args.folder} is not an empty folder. Remove it, or name another.")
    if args.folder.resolve() == Path.cwd():
        raise ConfigError("the export would replace the working directory. Name a folder in it.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with loading_libraries():
        import torch

        from mimotrain.pretrain.inference.export import export

    with activity("Preparing the export") as work:
        notes = export(checkpoint, config, args.folder, getattr(torch, args.dtype), args.adapter, work)
    print(*map(printable, [f"Wrote step {checkpoint.manifest.progress.step} to {args.folder}", *notes]), sep="\n")
    return 0
