"""Train a model, or resume its run."""

import argparse
import os

from mimotrain import pgroups
from mimotrain.pretrain.checkpoints.run_config import load_config
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.teacher_config import objective_teacher
from mimotrain.pretrain.commands.arguments import add_config, add_nproc, rank_count
from mimotrain.pretrain.commands.libraries import lasting_objects, loading_libraries
from mimotrain.pretrain.commands.stored_code import Code, check_config_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)


def run(args: argparse.Namespace) -> int:
    with lasting_objects():  # A pretrained model's config is read by transformers.
        config = load_config(args.config, args.overrides, trust_code=args.trust_code)
    check_config_file(args, args.config, config, list(Code))
    StartingPoint.of(config).rank_map(config, rank_count(args))
    if config.objective.teacher:
        with lasting_objects():
            objective_teacher(config, config.objective.teacher)

    if all(module.hidden_size <= 128 for module in (config.model.language, *config.model.encoders.values())):
        # More threads gain nothing on matrices this small, and on a busy machine they wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")

    parallel = config.parallel
    tp = max([parallel.language.tp, *(encoder.tp for encoder in parallel.encoders.values())])
    if tp > 1 and not parallel.uses_fsdp:
        # megatron-core overlaps tensor-parallel exchanges only if kernels start in order. FSDP needs them not to.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    if args.nproc and args.nproc > 1:
        flags = ["--trust-code"] if args.trust_code else []
        return pgroups.launch_ranks("mimotrain.pretrain", ["train", args.config, *args.overrides, *flags], args.nproc)

    with loading_libraries():
        from mimotrain.pretrain.training.loop import pretrain

    pretrain(config)
    return 0
