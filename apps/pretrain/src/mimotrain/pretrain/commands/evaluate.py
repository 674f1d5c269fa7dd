"""Evaluate a run's newest checkpoint, or a config's model before training, on held-out data. Prints a line of JSON."""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from mimotrain import pgroups
from mimotrain.data_collate import list_sources
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.checkpoints.run_config import load_config
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.commands.arguments import (
    add_nproc,
    add_overrides,
    add_run_argument,
    open_checkpoint,
    rank_count,
)
from mimotrain.pretrain.commands.decoding import add_decoding, decoding_of, given_flags, warn_of_unused_batch_size
from mimotrain.pretrain.commands.libraries import loading_libraries
from mimotrain.pretrain.commands.stored_code import Code, check_config_file
from mimotrain.pretrain.config import Config, ConfigError, module_shapes, recipe_names
from mimotrain.pretrain.config.overrides import parse_overrides
from mimotrain.pretrain.config.paths import anchored
from mimotrain.pretrain.terminal import is_first_rank, printable

_NEW_TOKENS = 256
_USED_CODE = (Code.ENCODERS, Code.PROJECTORS, Code.VALID_PREPROCESS)
_USED_KEYS = r"data\.|batch\.micro_batch_(size|tokens)|parallel|precision|numerics|bitwise|objective"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser, also="; or a config or recipe, for the model that it starts from")
    add_overrides(parser)
    add_nproc(parser)
    parser.add_argument("--generate", action="store_true", help="also generate every answer, and score those")
    new_file = "a new file for --generate (default: predictions.jsonl in the run's folder, numbered if need be)"
    parser.add_argument("--predictions", metavar="FILE", type=Path, help=new_file)
    add_decoding(parser, "decoding, for --generate", _NEW_TOKENS)


def run(args: argparse.Namespace) -> int:
    if not args.generate and (idle := ["--predictions"] if args.predictions else list(given_flags(args))):
        raise ConfigError(f"{idle[0]} does nothing without --generate.")
    decoding = decoding_of(args, _NEW_TOKENS) if args.generate else None
    if args.run.is_file() or (str(args.run) in recipe_names() and not args.run.is_dir()):
        checkpoint, config = (
            None,
            load_config(str(args.run), ["parallel=null", *args.overrides], resume=False, trust_code=args.trust_code),
        )
        check_config_file(args, str(args.run), config, _USED_CODE)
    else:
        checkpoint, config = open_checkpoint(args, _USED_KEYS, _USED_CODE)
        _refuse_unread_training_data(checkpoint, config, args.overrides)
    if not config.data.held_out_from:
        raise ConfigError(f"{args.run} has no held-out data. Add data.valid=PATH.")
    rank_map = pgroups.RankMap.of(config.parallel, rank_count(args), module_shapes(config.model))
    path = _predictions_file(args, checkpoint, config, rank_map) if decoding else None
    if args.nproc and args.nproc > 1:
        flags = ["--trust-code"] if args.trust_code else []
        if path:
            flags += ["--generate", f"--predictions={path}"]
            flags += [word for flag, value in given_flags(args).items() for word in (flag, str(value))]
        arguments = ["eval", str(checkpoint.path if checkpoint else args.run), *args.overrides, *flags]
        return pgroups.launch_ranks("mimotrain.pretrain", arguments, args.nproc)

    if is_first_rank():
        for warning in (*_numerics_warnings(config, args.overrides), *_fraction_warnings(checkpoint, config)):
            print(warning, file=sys.stderr)
    warn_of_unused_batch_size(args, config)
    with loading_libraries():
        from mimotrain.pretrain.checkpoints.same_data import held_out_check
        from mimotrain.pretrain.hooks.lines import evaluation_line
        from mimotrain.pretrain.inference.evaluate import evaluate_model, score_warnings, scores, write_predictions

    check = held_out_check(checkpoint, config, parse_overrides(args.overrides)) if checkpoint else None
    record, predictions = evaluate_model(checkpoint, config, decoding, check)
    if is_first_rank():
        if checkpoint and (trained := checkpoint.manifest.objective) and trained.code:
            own = "the cross-entropy" if config.objective.type == "next_token" else f"that of {config.objective.type}"
            note = f"warning: valid_loss is {own}, and not the loss of {trained}, which trained this run."
            print(printable(note), file=sys.stderr)
        line = evaluation_line(record) | ({"skipped_records": len(record.bad_records)} if record.bad_records else {})
        if path:
            write_predictions(predictions, path)
            line |= scores(predictions) | {"predictions": str(path)}
            for warning in score_warnings(predictions):
                print(warning, file=sys.stderr)
        data = [source.data_files or str(source) for source in list_sources(anchored(config).data.held_out_from or ())]
        print(json.dumps({**line, "data": data}))
    return 0


def _refuse_unread_training_data(checkpoint: Checkpoint, config: Config, overrides: Sequence[str]) -> None:
    """Raises for an override of `data.train`, unless the held-out samples are a part of that."""
    is_named = any(key == "data" or key.startswith("data.train") for key in parse_overrides(overrides))
    if config.data.valid_fraction or not is_named:
        return
    if config.data.train != Places.of(checkpoint).found(checkpoint.manifest.config).data.train:
        raise ConfigError("data.train does nothing in eval. To score other data, add data.valid=PATH.")


def _fraction_warnings(checkpoint: Checkpoint | None, config: Config) -> Iterator[str]:
    if checkpoint and (config.data.valid_fraction or 0) > (then := checkpoint.manifest.config.data.valid_fraction or 0):
        yield (
            f"warning: data.valid_fraction is {config.data.valid_fraction:g}, but the run held out {then:g} of its "
            "data.train. So it may have been trained on samples that are scored here."
        )


def _numerics_warnings(config: Config, overrides: Sequence[str]) -> Iterator[str]:
    """Names the `bitwise` keys that the layout raises, and the overrides that the numerics make no use of."""
    if config.is_bitwise:
        yield from config.asked_virtual_layout.warnings(config.parallel)
    unused, instead = ("batch.micro", "bitwise.unit_tokens") if config.is_bitwise else ("bitwise", "numerics=bitwise")
    for override in overrides:
        if (key := override.removeprefix("--").partition("=")[0]).startswith(unused):
            yield f"warning: numerics is {config.numerics}, which makes no use of {key}. Set {instead}."


def _predictions_file(
    args: argparse.Namespace, checkpoint: Checkpoint | None, config: Config, rank_map: pgroups.RankMap
) -> Path:
    """Returns where `--generate` writes. Raises now for whatever would stop it after the work."""
    grid = rank_map.grids["language"]
    if grid.dp < rank_map.world_size or grid.ep > 1 or config.parallel.encoders or config.parallel.uses_fsdp:
        raise ConfigError("--generate needs the whole model on every rank. Remove the overrides of `parallel`.")
    path: Path = args.predictions or _unused_name(_default_folder(checkpoint))
    if path.exists() or not path.parent.is_dir():
        raise ConfigError(f"--predictions {path} must be a new file, in a folder that exists.")
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{path.parent.absolute()} is read-only. Name a file elsewhere with --predictions FILE.")
    return path


def _default_folder(checkpoint: Checkpoint | None) -> Path:
    """Returns the run's folder, or the working directory if there is no run or it cannot be written to."""
    if not checkpoint or checkpoint.path.resolve().parent.name != "checkpoints":
        return Path()
    folder = checkpoint.path.resolve().parents[1]
    if os.access(folder, os.W_OK):
        return folder
    if is_first_rank():
        warning = f"warning: {folder} is read-only, so the predictions go to the working directory."
        print(printable(f"{warning} --predictions FILE names another place."), file=sys.stderr)
    return Path()


def _unused_name(folder: Path) -> Path:
    names = itertools.chain(["predictions.jsonl"], (f"predictions-{number}.jsonl" for number in itertools.count(2)))
    return next(folder / name for name in names if not os.path.lexists(folder / name))
