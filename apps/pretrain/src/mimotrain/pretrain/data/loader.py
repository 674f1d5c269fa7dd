"""Loads this rank's share of each step, with all ranks agreeing on which records are bad."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import (
    Corpus,
    MediaEncoder,
    Share,
    Sources,
    StepData,
    held_out_of,
    list_sources,
    load_steps,
    open_corpus,
)
from mimotrain.mimo_models import Flops
from mimotrain.pgroups import World
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.data.builtin import resolve_source
from mimotrain.pretrain.together import raise_together
from mimotrain.schedules import Pending, Reduction


def open_source(
    source: Sources,
    config: Config,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
    *,
    check: bool = True,
) -> Corpus:
    """Opens the corpus that `data.train` or `data.valid` names, which may be a built-in one.

    It logs nothing, since every rank calls it. `data_warnings` gives what to print.
    """
    sources = tuple(
        each.model_copy(update={"path": each.path and resolve_source(each.path)}) for each in list_sources(source)
    )
    with activity("Opening the data") as work:
        pairs = config.objective.type == "dpo"
        return open_corpus(
            sources,
            config.data,
            tokenizer,
            encoders,
            check=check,
            log_warnings=False,
            progress=work.report,
            pairs=pairs,
        )


def open_held_out(
    config: Config,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
    train: Corpus | None = None,
    *,
    check: bool = True,
) -> Corpus:
    """Opens the samples that the config evaluates. Under `data.valid_fraction`, `train` spares opening that again."""
    assert config.data.held_out_from
    if train is None or not config.data.valid_fraction:
        corpus = held_out_of(open_source(config.data.held_out_from, config, tokenizer, encoders, check=False))
    else:
        corpus = held_out_of(train)
    if check:
        corpus.check()
    return corpus


def data_warnings(corpus: Corpus, *, training: bool) -> list[str]:
    """Returns the lines that both `inspect` and the start of a run print about the training or held-out data."""
    idle = [name for name, counts in corpus.index.placeholders.items() if training and not counts.any()]
    no_media = [
        f"data.train has no media for the encoder {name}. If it should, check data.columns and the source's format."
        for name in idle
    ]
    options = [warning for encoder in corpus.encoders.values() for warning in encoder.warnings if training]
    return [f"warning: {warning}" for warning in (*corpus.warnings, *no_media, *options)]


def sample_flops(corpus: Corpus, flops: Flops, encoders: Sequence[str], sample_ids: Sequence[int]) -> list[float]:
    """Returns each sample's training FLOPs, in the language model and in the named encoders."""
    index, ids = corpus.index, list(sample_ids)
    total = flops.language(index.lengths[ids].astype(float), index.targets[ids].astype(float))  # type: ignore[arg-type]
    for name in encoders:
        total += index.costs[name][ids] * flops.tower_passes[name]
        total += index.placeholders[name][ids] * float(flops.projector[name])
    return np.asarray(total).tolist()


@dataclass
class StepLoader:
    """A corpus, and what this rank needs to load its share of any step from it."""

    corpus: Corpus
    share: Share
    world: World
    flops: Flops
    skipped: set[int] = field(default_factory=set)
    """The records whose media could not be decoded so far."""


class Steps(Iterator[StepData]):
    """One step for each list of ids. A record that any rank fails to decode loses its targets on all, or stops all.

    Only the ranks that decode a file can see that it is damaged. After `read_ahead` they have said so in the previous
    step's reduction, so that a step of sound records needs no exchange of its own, and no step has to run twice.
    """

    def __init__(self, loader: StepLoader, sample_ids: Iterable[Sequence[int]]) -> None:
        # An encoder with a layout of its own has its items balanced apart from the language model's samples.
        apart = () if loader.share.fixed_micro_batches else loader.share.routed
        costs = partial(sample_flops, loader.corpus, loader.flops, sorted(loader.corpus.encoders.keys() - apart))
        self._loader, self._loaded = loader, load_steps(loader.corpus, sample_ids, loader.share, costs)
        self._ahead: tuple[StepData | Exception | None, Pending[bool]] | None = None

    def read_ahead(self, reduction: Reduction) -> None:
        """Loads the next step. Every rank must call this, and run `reduction` before it asks for that step."""
        step = self._load()
        self._ahead = step, reduction.any(bool(step.failed) if isinstance(step, StepData) else step is not None)

    def __next__(self) -> StepData:
        (step, may_have_failed), self._ahead = self._ahead or (self._load(), lambda: True), None
        loader, flagged = self._loader, may_have_failed()
        if flagged:
            raise_together(loader.world.all_gather, step if isinstance(step, Exception) else None)
        if not isinstance(step, StepData):
            raise StopIteration
        if flagged and (found := loader.world.all_gather(step.failed or None)):
            failures = {sample_id: why for theirs in found.values() for sample_id, why in theirs.items()}
            step.skip(failures)
            loader.skipped.update(failures)
            loader.corpus.check_skipped(loader.skipped)
        return step

    def _load(self) -> StepData | Exception | None:
        try:
            return next(self._loaded, None)
        except Exception as error:  # Raised in its turn, so that the current step is still logged and saved.
            return error
