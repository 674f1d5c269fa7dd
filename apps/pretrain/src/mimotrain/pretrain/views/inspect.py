"""Prints what `mimotrain inspect` finds."""

import sys
from collections.abc import Collection, Iterator
from itertools import groupby, islice

import numpy as np
from rich.console import Console
from rich.progress import track
from rich.text import Text
from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import Corpus, Sample, survey
from mimotrain.pretrain.terminal import printable

_SPAN_CHARACTERS = 600


def print_sources(key: str, corpus: Corpus) -> None:
    cut = f", and {corpus.left_out:,} that data.max_valid_samples leaves out" if corpus.left_out else ""
    print(f"{key}: {len(corpus):,} samples{cut}")
    for number, (source, ids) in enumerate(corpus.sources):
        share = f", {float(corpus.shares[number]):.1%} of the blend" if corpus.shares else ""
        print(f"  {printable(str(source))}: {len(ids):,}{share}")


def list_bad_records(corpus: Corpus) -> set[int]:
    """Decodes all media, prints each bad record as it is found, and returns their ids."""
    quiet = not (sys.stderr.isatty() and sys.stdout.isatty())
    problems = track(survey(corpus), "Decoding", len(corpus), console=Console(), transient=True, disable=quiet)
    bad = set()
    for sample_id, problem in enumerate(problems):
        if problem:
            bad.add(sample_id)
            print(f"  bad: {printable(problem)}")
    print(f"  {len(bad):,} bad record(s)\n")
    return bad


def print_statistics(corpus: Corpus, bad: Collection[int]) -> None:
    if len(bad) == len(corpus):
        return
    index = corpus.index
    columns = {"tokens": index.lengths, "targets": index.targets}
    columns |= {f"{printable(name)} placeholders": counts for name, counts in index.placeholders.items()}
    width = max(map(len, columns))
    print(f"  {'':{width}}{'min':>9}{'median':>9}{'mean':>9}{'95%':>9}{'max':>9}{'total':>17}")
    for label, column in columns.items():
        values = np.delete(column, list(bad))
        low, median, high, top = np.percentile(values, [0, 50, 95, 100], method="nearest")
        print(f"  {label:{width}}{low:9,}{median:9,}{values.mean():9,.1f}{high:9,}{top:9,}{values.sum():17,}")
    print()


def print_samples(corpus: Corpus, tokenizer: PreTrainedTokenizerFast, bad: Collection[int], count: int) -> None:
    """Prints the first usable samples of each source, with targets between ⟦ and ⟧. A pair shows both answers."""
    console = Console(soft_wrap=True)
    for _, ids in corpus.sources:
        for sample_id in islice((i for i in ids if i not in bad), max(count, 0)):
            console.print(Text(f"  {printable(corpus.name_of(sample_id))}", "dim"))
            labels = ["chosen: ", "rejected: "] if corpus.has_pairs else [""]
            for label, branch in zip(labels, corpus.sample(sample_id).branches(), strict=True):
                console.print(Text.assemble("  ", (label, "bold"), *_styled_spans(branch, tokenizer), "\n"))
            if kept := corpus.columns([sample_id]):
                values = ", ".join(f"{name}: {each[0]!s:.{_SPAN_CHARACTERS}}" for name, each in kept.items())
                console.print(Text(f"  {printable(values)}\n", "dim"))


def _styled_spans(sample: Sample, tokenizer: PreTrainedTokenizerFast) -> Iterator[tuple[str, str]]:
    """Yields a sample's runs of targets, other text and media, each as its text and a style."""
    # -1 is a target, -2 any other text, and the rest are the numbers of media items.
    kinds = np.where([False, *sample.targets], -1, -2)
    for number, item in enumerate(sample.media):
        kinds[item.positions] = number
    # The last label is padding, unless it is a target.
    tokens = sample.tokens if sample.targets[-1] else sample.tokens[:-1]
    for kind, span in groupby(zip(kinds.tolist(), tokens.tolist(), strict=False), key=lambda pair: pair[0]):
        if kind >= 0:
            item = sample.media[kind]
            yield printable(f"[{item.encoder} x {len(list(span))}: {item.path.rpartition('/')[2]}]"), "cyan"
            continue
        text = tokenizer.decode([token for _, token in span])
        if len(text) > _SPAN_CHARACTERS:
            text = f"{text[: _SPAN_CHARACTERS // 2]} … {text[-_SPAN_CHARACTERS // 2 :]}"
        yield (f"⟦{printable(text)}⟧", "green") if kind == -1 else (printable(text), "")
