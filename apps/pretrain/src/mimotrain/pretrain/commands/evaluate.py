"""Evaluate a run's newest checkpoint on data.valid, and print one line of JSON."""

import argparse
import json
import os

from mimotrain import pgroups
from mimotrain.pretrain.commands.arguments import add_nproc, add_overrides, rank_count
from mimotrain.pretrain.commands.runs import add_run_argument, open_checkpoint
from mimotrain.pretrain.config import ConfigError, module_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    add_overrides(parser)
    add_nproc(parser)


def run(args: argparse.Namespace) -> int:
    checkpoint, config = open_checkpoint(args, r"data\.(?!train)|batch\.micro_batch_size|parallel|precision|numerics")
    if not config.data.valid:
        raise ConfigError(f"{args.run} has no held-out data. Add data.valid=PATH.")
    pgroups.RankMap.of(config.parallel, rank_count(args), module_shapes(config.model))
    if args.nproc and args.nproc > 1:
        return pgroups.launch_ranks(
            "mimotrain.pretrain",
            ["eval", str(checkpoint.path), *args.overrides, *["--trust-code"] * args.trust_code],
            args.nproc,
        )

    from mimotrain.pretrain.hooks.lines import evaluation_line
    from mimotrain.pretrain.inference.evaluate import evaluate_checkpoint

    record = evaluate_checkpoint(checkpoint, config)
    if os.environ.get("RANK", "0") == "0":
        skipped = {"skipped_records": len(record.bad_records)} if record.bad_records else {}
        print(json.dumps(evaluation_line(record) | skipped))
    return 0
