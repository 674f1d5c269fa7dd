"""Turns a config into everything that the loop needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.batchsize import BatchSchedule
from mimotrain.data_collate import MediaEncoder, MicroBatch, Share, load_tokenizer, open_corpus
from mimotrain.mimo_models import ModelDescription, Preprocessor, build_module
from mimotrain.pretrain.builtin_data import resolve_source
from mimotrain.pretrain.config import Config, Horizon
from mimotrain.pretrain.feed import Feed
from mimotrain.pretrain.forward import State, StatefulForwardStep
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.pretrain.records import Progress
from mimotrain.schedules import ParallelModule, StepResult, StepRunner, wrap


@dataclass
class Run:
    config: Config
    world: pgroups.World
    groups: ProcessGroupCollection
    dtype: torch.dtype
    tokenizer: PreTrainedTokenizerFast
    schedule: BatchSchedule
    horizon: Horizon
    train: Feed
    valid: Feed | None
    forward_step: StatefulForwardStep
    modules: dict[str, ParallelModule]
    runner: StepRunner
    optimizer: Optimizer
    progress: Progress

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], *, training: bool) -> StepResult:
        state = State(self.config, self.progress, training, self.groups, self.tokenizer)
        return self.runner.run(partial(self.forward_step, state), micro_batches, training=training)


def set_up(config: Config, forward_step: StatefulForwardStep, groups: ProcessGroupCollection | None) -> Run:
    world = pgroups.start()
    groups = groups or pgroups.create_groups(world, pgroups.Grid(range(world.size)))
    schedule = BatchSchedule(config.batch, seq_length=config.data.seq_length, data_parallel_size=groups.dp.size())
    schedule.check(0)
    horizon = Horizon.of(config, schedule)

    tokenizer = load_tokenizer(config.tokenizer)
    encoders = {}
    for name, settings in config.model.encoders.items():
        preprocessor = Preprocessor(settings)
        encoders[name] = MediaEncoder(settings.modality, preprocessor.count, preprocessor.prepare)
    share = Share(groups.dp.size(), groups.dp.rank(), config.batch.micro_batch_size, decode=frozenset(encoders))

    def feed(source: str) -> Feed:
        return Feed(open_corpus(resolve_source(source), config.data, tokenizer, encoders), share, world)

    train, valid = feed(config.data.train), feed(config.data.valid) if config.data.valid else None

    bf16 = config.precision == "bf16" or (config.precision == "auto" and world.device.type == "cuda")
    dtype = torch.bfloat16 if bf16 else torch.float32
    description = ModelDescription.of(config.model, tokenizer_size=len(tokenizer), seq_length=config.data.seq_length)
    modules = {
        name: wrap(build_module(description, name, groups, device=world.device, dtype=dtype, seed=config.seed), groups)
        for name in ("language", *encoders)
    }
    runner = StepRunner(modules["language"], {name: modules[name] for name in encoders}, world.device)
    optimizer = Optimizer(config.optimizer, horizon, modules, world.device)
    return Run(
        config,
        world,
        groups,
        dtype,
        tokenizer,
        schedule,
        horizon,
        train,
        valid,
        forward_step,
        modules,
        runner,
        optimizer,
        Progress(),
    )
