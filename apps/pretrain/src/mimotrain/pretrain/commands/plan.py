"""Show the rank map and the schedules of a config, or suggest layouts for it, without starting anything."""

import argparse
import dataclasses
import json
import math
import sys

from mimotrain.mimo_models import ModelDescription
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.commands.arguments import add_config, at_most, positive
from mimotrain.pretrain.config import Config, ConfigError, Plan, load_config, overridden
from mimotrain.pretrain.config.limits import MOST_RANKS
from mimotrain.pretrain.planning.hardware import GPUS, Gpu
from mimotrain.pretrain.planning.job import Job
from mimotrain.pretrain.planning.search import suggest
from mimotrain.pretrain.views import suggestions
from mimotrain.pretrain.views.plan import as_json, print_plan

_FIGURES = {
    "memory_gb": "a GPU's memory",
    "tflops": "its peak rate",
    "node_gbps": "the GB/s that it can send within a node",
    "network_gbps": "the GB/s that it can send to other nodes",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--nproc", metavar="N", type=at_most(MOST_RANKS), default=1, help="ranks in the whole job (default: 1)"
    )
    parser.add_argument("--ranks-per-node", metavar="N", type=positive, help="show which groups cross a node")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="plan from the newest checkpoint in output_dir")
    mode.add_argument("--suggest", action="store_true", help="list the fastest layouts that fit in memory")
    group = parser.add_argument_group("for --suggest, where --ranks-per-node defaults to 8")
    group.add_argument("--gpu", type=str.lower, choices=GPUS, help="stands for the next four (default: h100)")
    for name, meaning in _FIGURES.items():
        group.add_argument(_flag(name), metavar="X", type=_amount, help=meaning)
    group.add_argument("--sample-tokens", metavar="N", type=positive, help="a mean length (default: data.seq_length)")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    config.model.check_pretrained(download=False)
    if args.suggest:
        job = _job(config, args)
        if args.json:
            print(json.dumps(suggestions.as_json(suggest(job))))
        else:
            suggestions.print_suggestions(job, suggest(job))
        return 0
    for name in ("gpu", *_FIGURES, "sample_tokens"):
        if getattr(args, name):
            raise ConfigError(f"{_flag(name)} does nothing without --suggest.")
    plan = (StartingPoint.of(config) if args.resume else StartingPoint()).plan(config, args.nproc)
    for warning in plan.warnings:
        print(warning, file=sys.stderr)
    if args.json:
        print(json.dumps(as_json(plan, args.ranks_per_node)))
    else:
        print_plan(config, plan, args.ranks_per_node)
    return 0


def _job(config: Config, args: argparse.Namespace) -> Job:
    """Returns the work and the machines that `--suggest` searches layouts for."""
    length, vocab_size = config.data.seq_length, config.model.language.vocab_size
    if (args.sample_tokens or 0) > length:
        raise ConfigError(f"--sample-tokens {args.sample_tokens} is more than data.seq_length, {length}.")
    if not vocab_size:
        from mimotrain.pretrain.data.inputs import tokenizer_of

        vocab_size = len(tokenizer_of(config))
    description = ModelDescription.of(
        config.model, tokenizer_size=vocab_size, seq_length=length, own_output_layer=False
    )
    given = {name: getattr(args, name) for name in _FIGURES if getattr(args, name)}
    gpu: Gpu = dataclasses.replace(GPUS[args.gpu or "h100"], **given)
    alone = Plan.of(overridden(config, ["parallel=null", "batch.micro_batch_size=1"]), 1)
    batch = max(phase.global_batch_size for phase in alone.schedule.phases if phase.step <= alone.horizon.train_iters)
    return Job(config, description, gpu, args.nproc, args.ranks_per_node or 8, batch, args.sample_tokens or length)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
