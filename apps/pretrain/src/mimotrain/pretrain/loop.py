"""The one training loop."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain.data_collate import sample_ids
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.evaluation import Evaluation
from mimotrain.pretrain.forward import ForwardStep, default_forward_step, with_state
from mimotrain.pretrain.hooks import logging_hooks
from mimotrain.pretrain.output_dir import prepare_output_dir
from mimotrain.pretrain.records import Hook, Progress, StepRecord
from mimotrain.pretrain.run import Run, set_up
from mimotrain.pretrain.step import train_step
from mimotrain.pretrain.summary import describe


def pretrain(
    config: Config,
    forward_step: ForwardStep = default_forward_step,
    *,
    groups: ProcessGroupCollection | None = None,
    hooks: Sequence[Hook] = (),
) -> Progress:
    """Trains as `config` says, and returns how far the run came. Every rank of the job calls this.

    `groups` replaces the process groups that `config.parallel` describes. `hooks` are called after the built-in logs.
    """
    run = set_up(config, with_state(forward_step), groups)
    prepare_output_dir(config, run.world)
    listeners = [*(logging_hooks(config) if run.world.rank == 0 else ()), *hooks]
    hooks = [*listeners, Evaluation(run, listeners)]
    info = describe(run)
    with contextlib.ExitStack() as ending:
        for hook in hooks:
            hook.before_run(info)
            ending.callback(hook.after_run)
        for record in training_steps(run):
            for hook in hooks:
                hook.after_step(record)
    return run.progress


def training_steps(run: Run) -> Iterator[StepRecord]:
    started = time.perf_counter()
    for data in run.train.steps(_samples_by_step(run)):
        yield train_step(run, data, started)
        started = time.perf_counter()


def _samples_by_step(run: Run) -> Iterator[list[int]]:
    consumed = run.progress.consumed_samples
    while consumed < run.plan.horizon.train_samples:
        size = run.plan.schedule.batch_size(consumed)
        yield sample_ids(run.config.seed, len(run.train.corpus), consumed, size)
        consumed += size
