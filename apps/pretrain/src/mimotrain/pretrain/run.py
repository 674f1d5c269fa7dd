"""Turns a config into everything that the loop needs."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from megatron.core.process_groups_config import ProcessGroupCollection
from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.data_collate import MediaEncoder, StepData, load_tokenizer, open_corpus
from mimotrain.mimo_models import ModelDescription, Preprocessor
from mimotrain.pretrain.builtin_data import resolve_source
from mimotrain.pretrain.config import Config, Plan
from mimotrain.pretrain.feed import Feed
from mimotrain.pretrain.forward import State, StatefulForwardStep
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.pretrain.placement import Seat
from mimotrain.pretrain.records import Progress
from mimotrain.schedules import ParallelModule, StepResult, StepRunner


@dataclass
class Run:
    config: Config
    world: pgroups.World
    seat: Seat
    plan: Plan
    tokenizer: PreTrainedTokenizerFast
    train: Feed
    valid: Feed | None
    forward_step: StatefulForwardStep
    modules: dict[str, ParallelModule]
    runner: StepRunner
    optimizer: Optimizer
    progress: Progress

    def run_micro_batches(self, data: StepData, *, training: bool) -> StepResult:
        groups = self.seat.groups
        state = State(self.config, self.progress, training, groups.get("language"), self.tokenizer)

        def seed(module: str) -> None:
            pgroups.seed_rngs(groups[module], self.config.seed, module, self.progress.consumed_samples)

        step = partial(self.forward_step, state)
        return self.runner.run(step, data.micro_batches, data.rounds, training=training, seed=seed)


def set_up(config: Config, forward_step: StatefulForwardStep, groups: ProcessGroupCollection | None) -> Run:
    world = pgroups.start(timedelta(minutes=config.parallel.distributed_timeout_minutes))
    seat = Seat.take(config, world, groups, consumed=0)
    config, plan = seat.config, Plan.of(seat.config, world.size)

    tokenizer, encoders = load_tokenizer(config.tokenizer), media_encoders(config)

    def feed(source: str) -> Feed:
        return Feed(open_corpus(resolve_source(source), config.data, tokenizer, encoders), seat.share(), world)

    train, valid = feed(config.data.train), feed(config.data.valid) if config.data.valid else None
    description = ModelDescription.of(config.model, tokenizer_size=len(tokenizer), seq_length=config.data.seq_length)
    modules = seat.build(description)
    optimizer = Optimizer(config, plan.horizon, modules, world.device)
    runner = seat.runner(modules)
    return Run(config, world, seat, plan, tokenizer, train, valid, forward_step, modules, runner, optimizer, Progress())


def media_encoders(config: Config) -> dict[str, MediaEncoder]:
    preprocessors = {name: Preprocessor(settings) for name, settings in config.model.encoders.items()}
    return {
        name: MediaEncoder(p.settings.modality, p.count, p.prepare, sampling_rate=p.sampling_rate, max_size=p.max_size)
        for name, p in preprocessors.items()
    }
