"""Turns a config, and any checkpoint that it starts from, into a run."""

from pathlib import Path

from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain import pgroups
from mimotrain.data_collate import load_tokenizer, open_corpus
from mimotrain.mimo_models import ModelDescription
from mimotrain.pretrain.builtin_data import resolve_source
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.checkpoints.origin import Origin
from mimotrain.pretrain.checkpoints.state import state_boxes
from mimotrain.pretrain.checkpoints.tensors import TensorReader
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.feed import Feed
from mimotrain.pretrain.forward import StatefulForwardStep
from mimotrain.pretrain.inputs import media_encoders
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.pretrain.placement import Seat
from mimotrain.pretrain.run import Run


def set_up(
    config: Config, world: pgroups.World, forward_step: StatefulForwardStep, groups: ProcessGroupCollection | None
) -> Run:
    if groups is not None:
        groups, parallel = pgroups.adopt_groups(world, groups, config.parallel)
        config = config.model_copy(update={"parallel": parallel})

    def altered(manifest: Manifest, folder: Path) -> list[str]:
        found = world.share(manifest.altered_files(folder, world.rank, world.size) or None)
        return [name for names in found.values() for name in names]

    origin = Origin.of(config, altered)
    plan = origin.plan(config, world.size)
    seat = Seat.take(config, world, plan.rank_map, groups)
    tokenizer, encoders = load_tokenizer(config.tokenizer), media_encoders(config)

    def feed(source: str) -> Feed:
        return Feed(open_corpus(resolve_source(source), config.data, tokenizer, encoders), seat.share(), world)

    train, valid = feed(config.data.train), feed(config.data.valid) if config.data.valid else None
    if origin.resumed and origin.resumed.data_fingerprint != train.fingerprint:
        raise ConfigError(
            f"data.train {config.data.train} does not give the samples that {config.output_dir} was trained on, so the "
            "run has no place in it.\nTo go on with other data, set another output_dir and "
            f"checkpoint.pretrained_checkpoint={config.output_dir}."
        )

    description = ModelDescription.of(config.model, tokenizer_size=len(tokenizer), seq_length=config.data.seq_length)
    reader = TensorReader(origin.checkpoint.path) if origin.checkpoint else None
    modules = seat.build(description, dict.fromkeys(origin.modules, reader.weights) if reader else {})
    optimizer = Optimizer(config, plan.horizon, modules, world.device)
    run = Run(
        config,
        world,
        seat,
        origin,
        plan,
        tokenizer,
        train,
        valid,
        forward_step,
        modules,
        seat.runner(modules),
        optimizer,
    )
    if reader and origin.resumed:
        _resume(run, origin.resumed, reader)
    return run


def _resume(run: Run, manifest: Manifest, reader: TensorReader) -> None:
    run.optimizer.resume(manifest.updates, manifest.progress.consumed_samples)
    reader.fill(state_boxes(run.modules, run.optimizer, saving=False))
    run.progress = manifest.progress
    run.recent_losses.extend(manifest.recent_losses)
    run.train.skipped.update(manifest.skipped_records)
