"""Checks that a run has the data that it was trained and evaluated on."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Sequence

import numpy as np
from pydantic import JsonValue

from mimotrain.data_collate import Corpus, problem_of
from mimotrain.pretrain.checkpoints.places import Places, sketch
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.config.free_form import typed
from mimotrain.pretrain.config.paths import exists, names_code, paths_in
from mimotrain.pretrain.data.loader import StepLoader
from mimotrain.pretrain.terminal import is_first_rank

RECORD_DIGESTS = "record-digests.bin"
VALID_DIGESTS = "valid-digests.bin"
_NAMED = 5


def with_trained_variables(config: Config, trained: Config) -> tuple[Config, list[str]]:
    """Returns the config with which a run resumes, and warnings.

    Earlier versions gave a chat template `false` and `3` as text. The same file must still resume such a run.
    """
    given, stored = config.data.chat_template_kwargs, trained.data.chat_template_kwargs
    kept = {name: was for name, was in stored.items() if name in given and was != given[name] == typed(was, JsonValue)}
    if not kept or config.checkpoint.allow_other_data:
        return config, []
    warnings = [
        f"warning: this run was trained with data.chat_template_kwargs.{name} as text, {was!r}, and goes on so. "
        f"To go on with {json.dumps(given[name])}, set checkpoint.allow_other_data=true."
        for name, was in kept.items()
    ]
    data = config.data.model_copy(update={"chat_template_kwargs": given | kept})
    return config.model_copy(update={"data": data}), warnings


def check_found(checkpoint: Checkpoint, config: Config, *sections: str) -> None:
    """Raises if some of the run's own data under these keys is neither where it was nor beside the run."""
    places = Places.of(checkpoint)
    for key, path in paths_in(config).items():
        if not (key.startswith(sections) and places.knows(key, path)) or exists(path):
            continue
        if names_code(key):  # Loading it says that it is missing.
            continue
        # These may be names on the hub, which only format 3 tells from folders.
        if places.stored[key].sketch or not ("dataset" in key or "data_files" in key):
            raise ConfigError(
                f"the run's {key} is not at {path}, nor at the same place relative to {places.folder}.\n"
                f"Say where it is, with {key}=PATH."
            )


def held_out_name(config: Config) -> str:
    return "the held-out part of data.train" if config.data.valid_fraction else "data.valid"


def held_out_changes(checkpoint: Checkpoint, corpus: Corpus) -> str:
    """Returns how a corpus differs from the run's held-out data, or "" if it does not or the run cannot tell."""
    if not (then := checkpoint.manifest.valid_fingerprint):
        return ""
    digests = functools.cache(lambda: np.fromfile(checkpoint.path / VALID_DIGESTS, np.uint64))
    return _listed(corpus.fingerprint.changes_since(then, corpus.record_digests, digests).causes)


def held_out_check(
    checkpoint: Checkpoint, config: Config, overridden: Collection[str]
) -> Callable[[Corpus], None] | None:
    """Returns what raises unless a corpus is the run's held-out data, or None if overrides name other data."""
    source_key = "data.train" if config.data.valid_fraction else "data.valid"
    if any(key == "data" or key.startswith(("data.valid", source_key)) for key in overridden):
        return None
    check_found(checkpoint, config, source_key, "data.media_root")
    paths = {key: path for key, path in paths_in(config).items() if key.startswith(source_key)}
    places = checkpoint.manifest.places
    if not places and is_first_rank() and any(exists(path) and not os.path.isabs(path) for path in paths.values()):
        print("warning: data.valid is from the working directory, and this older run cannot check it.", file=sys.stderr)
    # An override such as data.seq_length makes other samples of the same files.
    has_same_files = all(key in places and sketch(path) == places[key].sketch for key, path in paths.items())
    if has_same_files and any(key.startswith(("data.", "model.", "tokenizer")) for key in overridden):
        return None

    def check(corpus: Corpus) -> None:
        if causes := held_out_changes(checkpoint, corpus):
            raise ConfigError(
                f"{held_out_name(config)} is not what the run was evaluated on: {causes}.\n"
                f"Add {source_key}=PATH, to say where the run's data is or to score this all the same."
            )

    return check


def resume_data(checkpoint: Checkpoint, config: Config, loader: StepLoader) -> tuple[bool, list[str]]:
    """Restores the loader's skipped records. Returns whether it has other data, which must be allowed, and warnings.

    Every rank must call this.
    """
    manifest, corpus = checkpoint.manifest, loader.corpus
    if isinstance(manifest.data_fingerprint, str):
        same = manifest.data_fingerprint == _format_1_fingerprint(corpus)
        causes, now_bad, now_good = [] if same else ["their number or lengths differ"], list[int](), list[int]()
    else:
        digests = functools.cache(lambda: np.fromfile(checkpoint.path / RECORD_DIGESTS, np.uint64))
        causes, now_bad, now_good = corpus.fingerprint.changes_since(
            manifest.data_fingerprint, corpus.record_digests, digests
        )
    fraction, fraction_then = (each.data.valid_fraction or "not set" for each in (config, manifest.config))
    if causes and fraction != fraction_then:
        causes.insert(0, f"data.valid_fraction is {fraction}, and was {fraction_then}")
    if causes and not config.checkpoint.allow_other_data:
        raise ConfigError(
            f"data.train does not give the samples that {config.output_dir} was trained on: {_listed(causes)}.\n"
            "If the run's data is elsewhere, add data.train=PATH. To go on with this, set "
            "checkpoint.allow_other_data=true. To start anew from these weights, set another output_dir and "
            f"checkpoint.pretrained_checkpoint={config.output_dir}."
        )
    if causes:  # The ids of skipped records now mean others.
        return True, [
            f"warning: data.train gives other samples than the run was trained on: {_listed(causes)}. It goes on after "
            f"the first {manifest.progress.consumed_samples:,} in their order, so some may be repeated or left out."
        ]
    skipped = [each for each in manifest.skipped_records if each not in corpus.index.bad]
    readable = [each for each in skipped if not problem_of(corpus, each)] if loader.world.rank == 0 else None
    mended = loader.world.all_gather(readable)[0]
    loader.skipped.update(set(skipped) - set(mended))
    changed = {"have gone bad, and are skipped": now_bad, "that were bad are sound, and train": [*now_good, *mended]}
    return False, [
        f"warning: {len(ids):,} record(s) {what}: {_listed([*map(corpus.name_of, ids[: _NAMED + 1])])}."
        for what, ids in changed.items()
        if ids
    ]


def _listed(texts: Sequence[str]) -> str:
    return "; ".join([*texts[:_NAMED], "and more"] if len(texts) > _NAMED else texts)


def _format_1_fingerprint(corpus: Corpus) -> str:
    """Returns a hash of the samples' number, order and sizes, and of a blend's shares."""
    digest = hashlib.sha256()
    for column in (corpus.index.lengths, corpus.index.targets):
        digest.update(column.data)
    for share, (_, ids) in zip(corpus.shares, corpus.sources, strict=False):
        digest.update(f"{share} of {len(ids)};".encode())
    return digest.hexdigest()
