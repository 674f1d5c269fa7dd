"""Tells the user what a run derived from its config."""

import math
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence

from mimotrain.mimo_models import Preprocessor, adapter_config, pretrained_rows, untrained_weights
from mimotrain.pgroups import Grid
from mimotrain.pretrain.checkpoints.kept_files import changed_sources
from mimotrain.pretrain.checkpoints.state import held_shards
from mimotrain.pretrain.config.numerics import promise
from mimotrain.pretrain.config.plan import numerics_warnings
from mimotrain.pretrain.data.loader import data_warnings
from mimotrain.pretrain.planning.rows import coming_lengths, few_rows_warnings, rows_in_step
from mimotrain.pretrain.records import RunInfo
from mimotrain.pretrain.runtime.frozen import teachers_among
from mimotrain.pretrain.training.run import Run


def run_info(run: Run, evaluation_is_owed: bool, hook_notes: Sequence[str]) -> RunInfo:
    """Returns what hooks are told before the first step, with the summary lines. Every rank must call this."""
    valid = f", {len(run.valid_loader.corpus):,} held out" if run.valid_loader else ""
    muon = "Muon with " if run.config.optimizer.type == "muon" else ""
    steps, samples = run.plan.horizon.train_iters, run.plan.horizon.train_samples
    parallel, grids = run.config.parallel, run.plan.rank_map.grids
    layouts = [f"language {_sizes(grids['language'])}"]
    layouts += [f"{name} {layout.placement} {_sizes(grids[name])}" for name, layout in parallel.encoders.items()]
    language = run.description.settings.language
    tier, *tier_notes = language.family.tier
    lines = (
        f"device  {run.world.device.type} x {run.world.size}, {str(run.context.dtype).removeprefix('torch.')}",
        f"kernels {_kernels(run)}; {muon}{'fused' if run.optimizer.fused else 'plain'} AdamW",
        f"layout  {'; '.join(layouts)}; {parallel.data_parallel}",
        f"model   {'; '.join(_parameter_counts(run))} parameters",
        f"tier    {tier}",
        *(f"frozen  {name} from {each.origin}" for name, each in teachers_among(run.frozen_models).items()),
        f"data    {len(run.train_loader.corpus):,} samples{valid}",
        f"rows    {_rows(run)}",
        f"plan    {steps:,} steps, {samples:,} samples, into {run.config.output_dir}",
    )
    about_data = data_warnings(run.train_loader.corpus, training=True)
    about_data += data_warnings(run.valid_loader.corpus, training=False) if run.valid_loader else []
    notes = (
        *run.context.kernels.warnings(run.world.device, run.context.dtype, language),
        *(f"warning: {note}." for note in tier_notes),
        *_numerics(run),
        *_pretrained(run),
        *_saving_notes(run),
        *_starting_point_notes(run, evaluation_is_owed),
        *_lora(run),
        *hook_notes,
        *dict.fromkeys(about_data),
        *run.data_notes,
        *run.objective_notes,
        *run.plan.warnings,
        *_few_rows(run),
    )
    return RunInfo(run.progress, steps, run.world.rank, (*lines, *notes))


def _kernels(run: Run) -> str:
    """Every rank must call this, since the first may hold only an encoder."""
    language, module = run.description.settings.language, run.modules.get("language")
    if own := run.world.all_gather(language.family.describe_passes(module.unwrapped[0]) if module else None):
        return next(iter(own.values()))
    return run.context.kernels.describe(run.world.device, run.context.dtype, language.head_size, language)


def _rows(run: Run) -> str:
    batch = run.config.effective_batch
    size, tokens = batch.micro_batch_size, batch.micro_batch_tokens
    if tokens is None:
        return f"of {size:,} sample(s)"
    rows = f"of up to {tokens:,} tokens"
    if run.config.is_bitwise:
        unused = "micro_batch_size" if run.config.batch.micro_batch_size else "micro_batch_tokens"
        rows += f" (bitwise.unit_tokens, in place of batch.{unused})"
    longer = int((run.train_loader.corpus.index.lengths > tokens).sum())
    return f"{rows}; {longer:,} longer sample(s) have one each" if longer else rows


def _few_rows(run: Run) -> Iterator[str]:
    config, schedule = run.config, run.plan.schedule
    if config.is_bitwise:
        size = schedule.batch_size(schedule.resumed_at)
        lengths = coming_lengths(config, run.train_loader.corpus, schedule.resumed_at, size)
        yield from few_rows_warnings(config, schedule, rows_in_step(lengths, size, config.virtual_layout.unit_tokens))


def _parameter_counts(run: Run) -> Iterator[str]:
    """Yields each module's trained and frozen parameters. They are the logical ones, which no layout pads."""
    own = {
        piece.name: (module, trainable, math.prod(piece.shape))
        for trainable in (True, False)
        for module, shard, pieces in held_shards(run.modules, run.optimizer, trainable=trainable)
        for piece in pieces
        if shard.primary
    }
    counts: Counter[tuple[str, bool]] = Counter()
    for module, trainable, size in ChainMap(*run.world.all_gather(own).values()).values():
        counts[module, trainable] += size
    for module in run.optimizer.shards:
        kinds = ((counts[module, True], "trained"), (counts[module, False], "frozen"))
        yield f"{module} {', '.join(f'{count:,} {kind}' for count, kind in kinds if count)}"


def _numerics(run: Run) -> Iterator[str]:
    if now := run.context.numerics.conditions():
        yield promise(now)
    yield from numerics_warnings(run.config)
    before = run.starting_point.resumed.bitwise_conditions if run.starting_point.resumed else {}
    changed = [f"{name} {now[name]} (was {was})" for name, was in before.items() if now.get(name, was) != was]
    if now and (earlier := [f"{name} {was}" for name, was in before.items() if name not in now]):
        yield (
            f"warning: an earlier release saved this run, whose last bits followed {', '.join(earlier)}. From here on "
            "they follow the bitwise keys above, and so will differ from those of an unbroken run of either release."
        )
    if changed:
        yield f"warning: with {', '.join(changed)}, the last bits will differ from those of an unbroken run."


def _pretrained(run: Run) -> Iterator[str]:
    for name in ("language", *run.config.model.encoders):
        if (source := run.config.model.module(name).from_pretrained) and name not in run.starting_point.modules:
            yield f"weights {name} from {source}"
            for weights in untrained_weights(run.config.model.module(name)):
                yield f"warning: its weights {weights} are not trained, and an export copies them from there."
    language, rows = run.config.model.language, run.description.vocab_size
    if language.from_pretrained and "language" not in run.starting_point.modules:
        if rows > (stored := pretrained_rows(language)):
            yield f"warning: the embedding grows from {stored:,} to {rows:,} rows. New ones are the mean row."
        if run.description.own_output_layer:
            yield f"warning: {language.from_pretrained} has an output layer of its own, so it is not tied."
    for name, encoder in run.config.model.encoders.items():
        fresh = encoder.from_pretrained and name not in run.starting_point.modules
        if fresh and not run.config.model.has_pretrained_projector(name):
            yield f"weights {name}'s projector from the seed: {encoder.from_pretrained} has none of its shape"
        if encoder.from_pretrained and not Preprocessor(run.description.settings.encoders[name]).pretrained:
            yield f"warning: {encoder.from_pretrained} has no processor, so {name} gets the default for {encoder.type}."


def _merged_adapters(run: Run, name: str) -> str | None:
    """Names the adapters that were merged into a module's starting weights, if any were, as a sentence's start."""
    start, source = run.starting_point, run.config.model.module(name).from_pretrained
    if start.checkpoint and name in start.modules:
        theirs = start.checkpoint.manifest.config.model.module(name)
        if theirs.lora and not theirs.has_same_adapters(run.description.settings.module(name)):
            whose = "the" if name == "language" else f"{name}'s"
            return f"{whose} adapters of {start.checkpoint.path} are"
    elif name in run.optimizer.shards and source and adapter_config(source):
        return f"the peft adapter in {source} is"
    return None


def _lora(run: Run) -> Iterator[str]:
    model, language = run.config.model, run.description.settings.language
    merged: dict[str, bool] = {}  # With whether new adapters start in their place.
    for name in ("language", *model.encoders):
        if what := _merged_adapters(run, name):
            merged[what] = merged.get(what) or bool(model.module(name).lora)
    for what, has_new in merged.items():
        yield f"lora    {what} merged into the weights{', and new adapters start' if has_new else ''}"
    if merged and run.context.dtype.itemsize < 4:
        yield "warning: bf16 rounds the merged weights, which takes much of a small update. precision=fp32 keeps it."
    if language.lora and (tokens := run.description.new_tokens):
        first = ", ".join(map(repr, run.tokenizer.convert_ids_to_tokens(list(tokens[:3]))))
        yield f"lora    also trains the rows of {len(tokens):,} new token(s): {first}{', ...' if tokens[3:] else ''}"
    if language.lora and language.num_experts:
        yield "lora    leaves the routers and the routed experts as they are"


def _saving_notes(run: Run) -> Iterator[str]:
    if not run.config.checkpoint.save_optimizer:
        yield "saves   weights alone, so a run that stops early cannot be resumed"


def _starting_point_notes(run: Run, evaluation_is_owed: bool) -> Iterator[str]:
    starting_point = run.starting_point
    if not starting_point.checkpoint:
        return
    yield from starting_point.checkpoint.warnings
    if run.world.rank == 0:
        yield from changed_sources(starting_point.checkpoint, run.config, starting_point.copies)
    if not starting_point.resumed:
        yield f"weights {', '.join(starting_point.modules)} from {starting_point.checkpoint.path}"
        yield from (f"changed {change}" for change in starting_point.changes)
    elif run.progress.step == run.plan.horizon.train_iters and not evaluation_is_owed:
        yield from (f"differs {change}" for change in starting_point.changes)
        yield f"This run has already finished, at step {run.progress.step}. Make it longer, or set another output_dir."
    else:
        yield f"resumed after step {run.progress.step}, from {starting_point.checkpoint.path}"
        yield from (f"changed {change}" for change in starting_point.changes)


def _sizes(grid: Grid) -> str:
    axes = [axis for axis in ("tp", "cp", "ep", "pp") if getattr(grid, axis) > 1]
    return " ".join(f"{axis} {getattr(grid, axis)}" for axis in (*axes, "dp"))
