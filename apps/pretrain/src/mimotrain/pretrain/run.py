"""Turns a config into everything that the loop needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from megatron.core.process_groups_config import ProcessGroupCollection
from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.data_collate import MediaEncoder, MicroBatch, Share, load_tokenizer, open_corpus
from mimotrain.mimo_models import ModelDescription, Preprocessor
from mimotrain.pretrain.builtin_data import resolve_source
from mimotrain.pretrain.config import Config, Plan
from mimotrain.pretrain.feed import Feed
from mimotrain.pretrain.forward import State, StatefulForwardStep
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.pretrain.placement import build_modules, create_groups
from mimotrain.pretrain.records import Progress
from mimotrain.schedules import ParallelModule, StepResult, StepRunner


@dataclass
class Run:
    config: Config
    world: pgroups.World
    groups: ProcessGroupCollection
    tokenizer: PreTrainedTokenizerFast
    plan: Plan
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
    world = pgroups.start(timedelta(minutes=config.parallel.distributed_timeout_minutes))
    config, plan, groups = create_groups(config, world, groups)

    tokenizer = load_tokenizer(config.tokenizer)
    encoders = {}
    for name, settings in config.model.encoders.items():
        preprocessor = Preprocessor(settings)
        encoders[name] = MediaEncoder(settings.modality, preprocessor.count, preprocessor.prepare)
    layout = config.parallel.language
    share = Share(
        replicas=groups.dp.size(),
        replica=groups.dp.rank(),
        micro_batch_size=config.batch.micro_batch_size,
        pad_multiple=(layout.tp if layout.sequence_parallel else 1) * (2 * layout.cp if layout.cp > 1 else 1),
        count_multiple=layout.pp if layout.vpp > 1 else 1,  # The interleaved schedule takes pp at a time.
        decode=frozenset(encoders if groups.pp.rank() == 0 else ()),
    )

    def feed(source: str) -> Feed:
        return Feed(open_corpus(resolve_source(source), config.data, tokenizer, encoders), share, world)

    train, valid = feed(config.data.train), feed(config.data.valid) if config.data.valid else None

    description = ModelDescription.of(config.model, tokenizer_size=len(tokenizer), seq_length=config.data.seq_length)
    modules = build_modules(config, description, groups, world.device)
    runner = StepRunner(
        modules["language"], {name: modules[name] for name in encoders if name in modules}, world.device
    )
    optimizer = Optimizer(config, plan.horizon, modules, world.device)
    return Run(
        config, world, groups, tokenizer, plan, train, valid, forward_step, modules, runner, optimizer, Progress()
    )
