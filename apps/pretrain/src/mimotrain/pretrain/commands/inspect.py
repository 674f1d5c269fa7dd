"""Check every record of a config's data, and show samples as the model sees them."""

import argparse

from mimotrain.pretrain.checkpoints.run_config import load_config, with_stored_files
from mimotrain.pretrain.commands.arguments import add_config
from mimotrain.pretrain.commands.libraries import loading_libraries
from mimotrain.pretrain.commands.stored_code import Code, check_config_file
from mimotrain.pretrain.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--samples", metavar="N", type=int, default=3, help="samples to show per source (default: 3)")


def run(args: argparse.Namespace) -> int:
    trust_code = getattr(args, "trust_code", False)  # A caller's own namespace need not have it.
    config = with_stored_files(load_config(args.config, args.overrides, trust_code=trust_code))
    check_config_file(args, args.config, config, [Code.ENCODERS, Code.TRAIN_PREPROCESS, Code.VALID_PREPROCESS])
    if not config.checkpoint.pretrained_checkpoint:  # A new stage may depart from its from_pretrained.
        config.model.check_pretrained(download=False)

    with loading_libraries():
        from mimotrain.data_collate import DataError
        from mimotrain.pretrain.data.inputs import media_encoders, tokenizer_of
        from mimotrain.pretrain.data.loader import data_warnings, open_held_out, open_source
        from mimotrain.pretrain.views import inspect as view

    tokenizer = tokenizer_of(config)
    encoders = media_encoders(config, tokenizer)
    stops, train = [], None
    for key in ("data.train", "data.valid_fraction" if config.data.valid_fraction else "data.valid"):
        try:
            if key == "data.train":
                corpus = train = open_source(config.data.train, config, tokenizer, encoders, check=False)
            elif config.data.valid or (config.data.valid_fraction and train is not None):
                corpus = open_held_out(config, tokenizer, encoders, train, check=False)
            else:
                continue
            view.print_sources(key, corpus)
            for warning in data_warnings(corpus, training=key == "data.train"):
                print(f"  {printable(warning)}")
            bad = view.list_bad_records(corpus)
            view.print_statistics(corpus, bad)
            view.print_samples(corpus, tokenizer, bad, args.samples)
            # The causes are on the screen already, so they are not repeated.
            if bad and config.data.on_bad_record == "error":
                raise DataError(f"{len(bad):,} bad record(s). Mend them, or set data.on_bad_record=skip.")
            if len(bad) > config.data.max_bad_records:
                raise DataError(f"{len(bad):,} bad record(s), more than data.max_bad_records. Mend them, or raise it.")
            corpus.check()
        except DataError as error:
            stops.append(f"{key} would stop training: {error}")
    if stops:
        raise DataError("\n".join(stops))
    return 0
