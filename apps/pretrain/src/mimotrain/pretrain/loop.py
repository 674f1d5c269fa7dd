"""The one training loop."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain.data_collate import StepData, sample_ids
from mimotrain.pgroups import seed_rngs
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.evaluation import Evaluation
from mimotrain.pretrain.forward import ForwardStep, default_forward_step, with_state
from mimotrain.pretrain.hooks import logging_hooks
from mimotrain.pretrain.output_dir import prepare_output_dir
from mimotrain.pretrain.records import Hook, Progress, StepRecord
from mimotrain.pretrain.run import Run, set_up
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
        yield _train_step(run, data, started)
        started = time.perf_counter()


def _samples_by_step(run: Run) -> Iterator[list[int]]:
    consumed = run.progress.consumed_samples
    while consumed < run.plan.horizon.train_samples:
        size = run.plan.schedule.batch_size(consumed)
        yield sample_ids(run.config.seed, len(run.train.corpus), consumed, size)
        consumed += size


def _train_step(run: Run, data: StepData, started: float) -> StepRecord:
    seed_rngs(run.groups, run.config.seed, run.progress.consumed_samples)
    run.optimizer.zero_grad()
    result = run.run_micro_batches(data.micro_batches, training=True)
    lr, size = run.optimizer.lr, len(data.sample_ids)
    grad_norm = run.optimizer.update(result.targets) if result.targets else 0.0
    run.optimizer.advance(size)
    consumed = run.progress.consumed_samples + size
    run.progress = Progress(run.progress.step + 1, consumed, consumed * run.config.data.seq_length)
    return StepRecord(
        **vars(run.progress),
        loss=result.loss_sum / result.targets if result.targets else None,
        grad_norm=grad_norm,
        params_norm=run.optimizer.parameter_norm(),
        lr=lr,
        global_batch_size=size,
        real_tokens=data.real_tokens,
        target_tokens=round(result.targets),
        skipped=not result.targets,
        step_time_s=time.perf_counter() - started,
        last=run.progress.step == run.plan.horizon.train_iters,
        sample_ids=tuple(data.sample_ids),
        bad_records=tuple(data.skipped.values()),
        metrics={name: total / count for name, (total, count) in result.reports.items() if count},
    )
