"""Show the rank map and the schedules of a config, without starting anything."""

import argparse
import json
import sys

from mimotrain.pretrain.checkpoints.origin import Origin
from mimotrain.pretrain.commands.arguments import add_config, positive
from mimotrain.pretrain.config import load_config
from mimotrain.pretrain.views.plan import as_json, print_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--nproc", metavar="N", type=positive, default=1, help="ranks in the whole job (default: 1)")
    parser.add_argument("--ranks-per-node", metavar="N", type=positive, help="show which groups cross a node")
    parser.add_argument("--resume", action="store_true", help="plan from the newest checkpoint in output_dir")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    plan = (Origin.of(config) if args.resume else Origin()).plan(config, args.nproc)
    for warning in plan.warnings:
        print(warning, file=sys.stderr)
    if args.json:
        print(json.dumps(as_json(plan, args.ranks_per_node)))
    else:
        print_plan(config, plan, args.ranks_per_node)
    return 0
