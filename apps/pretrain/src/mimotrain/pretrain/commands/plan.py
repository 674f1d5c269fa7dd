"""Show a config's rank map, schedules, memory and time, or suggest layouts for it, without starting anything."""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from mimotrain.batchsize import BatchSchedule
from mimotrain.data_collate import BYTE_TOKENIZER_SIZE, DataError
from mimotrain.mimo_models import ModelDescription, ModelError, is_at_hand
from mimotrain.pretrain.checkpoints.run_config import load_config, with_stored_files
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.teacher_config import objective_teacher
from mimotrain.pretrain.commands.arguments import add_config, at_most, positive
from mimotrain.pretrain.commands.stored_code import Code, check_config_file
from mimotrain.pretrain.config import Config, ConfigError, Horizon
from mimotrain.pretrain.config.limits import MOST_RANKS
from mimotrain.pretrain.config.plan import numerics_warnings
from mimotrain.pretrain.planning.hardware import GPUS, Gpu
from mimotrain.pretrain.planning.job import Job, Layout, Samples, longest_sample
from mimotrain.pretrain.planning.rows import few_rows_warnings
from mimotrain.pretrain.planning.search import Estimate, suggest
from mimotrain.pretrain.terminal import printable
from mimotrain.pretrain.views import plan as view

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

type LoadTokenizer = Callable[[], PreTrainedTokenizerFast]

_USUAL_VOCABULARY = 128_000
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
    parser.add_argument("--read-data", action="store_true", help="index data.train, and measure its samples")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="plan from the newest checkpoint in output_dir")
    mode.add_argument("--suggest", action="store_true", help="list the fastest layouts that fit in memory")
    group = parser.add_argument_group("for the estimates, where --ranks-per-node defaults to 8")
    group.add_argument("--gpu", type=str.lower, choices=GPUS, help="stands for the next four (default: h100)")
    for name, meaning in _FIGURES.items():
        group.add_argument(_flag(name), metavar="X", type=_amount, help=meaning)
    group.add_argument("--sample-tokens", metavar="N", type=positive, help="a sample's mean length")
    group.add_argument(
        "--media-per-sample", metavar="X", type=_count, help="its mean images, tiles or windows for each encoder"
    )
    # These released abbreviations would be ambiguous.
    mode.add_argument("--re", dest="resume", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--t", dest="tflops", type=_amount, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    named = load_config(args.config, args.overrides, trust_code=args.trust_code)
    config = with_stored_files(named)
    needed = [Code.ENCODERS, Code.TRAIN_PREPROCESS] if _needs_data(config, args) else [Code.ENCODERS]
    check_config_file(args, args.config, config, needed)
    if not config.checkpoint.pretrained_checkpoint:  # A new stage may depart from its from_pretrained.
        config.model.check_pretrained(download=False)
    config.model.language.family.check_length(config.data.seq_length)

    @functools.cache
    def tokenizer() -> "PreTrainedTokenizerFast":
        from mimotrain.pretrain.data.inputs import tokenizer_of

        return tokenizer_of(config)

    epoch_samples, samples = _read_data(config, args, tokenizer)
    job = _job(config, args, samples, epoch_samples, tokenizer)
    if args.suggest:
        if args.json:
            print(json.dumps(view.advice_as_json(job, suggest(job))))
        else:
            view.print_advice(job, suggest(job))
        return 0
    start = StartingPoint.of(named) if args.resume else StartingPoint()
    plan = start.plan(config, args.nproc, epoch_samples)
    estimate = Estimate.of(job, Layout.of(config, plan.rank_map))
    if args.json:
        more: dict[str, object] = {"estimate": view.estimate_as_json(estimate)}
        more |= {"assumed": view.samples_as_json(samples)} | view.token_counts(job, plan)
        print(json.dumps(view.as_json(plan, args.ranks_per_node) | more))
    else:
        view.print_plan(job, plan, args.ranks_per_node)
        print()
        view.print_assumptions(job)
        view.print_estimate(job, "This layout:", estimate)
    warnings = [*plan.warnings, *numerics_warnings(config)]
    if job.virtual:
        rows = samples.rows(plan.schedule.batch_size(plan.schedule.resumed_at), job.virtual.unit_tokens)
        warnings += few_rows_warnings(config, plan.schedule, rows)
    for warning in warnings:
        print(warning, file=sys.stderr)
    if not estimate.fits:
        need = view.bytes_shown(sum(estimate.bytes_per_rank))
        print(
            f"warning: a rank needs about {need}, which will not fit in {job.gpu.memory_gb:g} GB. Try --suggest.",
            file=sys.stderr,
        )
    return 0


def _flags_say_all(config: Config, args: argparse.Namespace) -> bool:
    return bool(args.sample_tokens) and (args.media_per_sample is not None or not config.model.encoders)


def _needs_data(config: Config, args: argparse.Namespace) -> bool:
    return bool(config.train.train_epochs or args.read_data or (args.suggest and not _flags_say_all(config, args)))


def _read_data(config: Config, args: argparse.Namespace, tokenizer: LoadTokenizer) -> tuple[int | None, Samples]:
    """Opens the data if that is asked for or needed. Returns its size, and the mean sample after the flags."""
    if (args.sample_tokens or 0) > (most := longest_sample(config)):
        limit = "data.seq_length" if most == config.data.seq_length else "a pair can have"
        raise ConfigError(f"--sample-tokens {args.sample_tokens} is more than {limit}, {most}.")
    if args.media_per_sample and not config.model.encoders:
        raise ConfigError("--media-per-sample does nothing, because the model has no encoder.")
    size, samples = None, Samples.assumed(config)
    if _needs_data(config, args):
        from mimotrain.pretrain.data.inputs import media_encoders
        from mimotrain.pretrain.data.loader import open_source

        try:
            corpus = open_source(config.data.train, config, tokenizer(), media_encoders(config, tokenizer()))
            size, samples = len(corpus), Samples.measured(config, corpus)
        except (DataError, ModelError) as error:
            if config.train.train_epochs:
                raise DataError(f"train.train_epochs needs the size of the data: {error}") from error
            if args.read_data:
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            samples = Samples.assumed(config, f"{samples.origin}, because the data cannot be read: {cause}")
    given = [flag for flag in ("sample_tokens", "media_per_sample") if getattr(args, flag) is not None]
    if not given:
        return size, samples
    tokens, media = args.sample_tokens or samples.tokens, args.media_per_sample
    units = samples.units if media is None else dict.fromkeys(samples.units, media)
    origin = " and ".join(map(_flag, given))
    if not _flags_say_all(config, args):
        origin += f", and otherwise {samples.origin}"
    real_tokens = args.sample_tokens or samples.real_tokens
    longest, lengths = max(tokens, samples.longest), () if args.sample_tokens else samples.lengths
    return size, Samples(tokens, longest, samples.target_share, units, origin, real_tokens, lengths)


def _job(config: Config, args: argparse.Namespace, samples: Samples, size: int | None, tokenizer: LoadTokenizer) -> Job:
    """Returns the work and the machines that layouts are estimated for. `size` is the data's, if it is known."""
    vocab_size = config.model.language.vocab_size or (BYTE_TOKENIZER_SIZE if config.tokenizer == "bytes" else None)
    if not vocab_size:
        try:
            vocab_size = len(tokenizer())
        except DataError as error:  # A plan is also made far from the files.
            vocab_size = _USUAL_VOCABULARY
            print(printable(f"warning: taking {vocab_size:,} tokens for the vocabulary, as {error}"), file=sys.stderr)
    description = ModelDescription(config.model, vocab_size, config.data.seq_length)
    given = {name: getattr(args, name) for name in _FIGURES if getattr(args, name)}
    gpu: Gpu = dataclasses.replace(GPUS[args.gpu or "h100"], **given)
    unrounded = config.effective_batch.model_copy(update={"decrease_batch_size_if_needed": False})
    schedule = BatchSchedule(unrounded, seq_length=config.data.seq_length, data_parallel_size=1)
    steps = Horizon.of(config, schedule, size).train_iters
    batch = max(phase.global_batch_size for phase in schedule.phases if phase.step <= steps)
    return Job(
        config,
        description,
        gpu,
        args.nproc,
        args.ranks_per_node or 8,
        batch,
        samples,
        _teacher(description, config, args),
    )


def _teacher(student: ModelDescription, config: Config, args: argparse.Namespace) -> ModelDescription | None:
    """Describes the config's teacher. One on the hub is not fetched, unless the data is to be read too."""
    if not (source := config.objective.teacher):
        return None
    if not (args.suggest or args.read_data or is_at_hand(os.path.expanduser(source))):
        warning = f"warning: the figures leave out the teacher, {source}, whose config --read-data would fetch."
        print(printable(warning), file=sys.stderr)
        return None
    model = objective_teacher(config, source, any_layout=args.suggest).config.model
    return ModelDescription(model, model.language.vocab_size or student.vocab_size, student.seq_length)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _count(text: str) -> float:
    return 0.0 if text.strip("0.") == "" and "0" in text else _amount(text)
