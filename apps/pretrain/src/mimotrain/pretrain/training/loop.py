"""The one training loop, and what stops it early. All ranks stop after the same step."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain import pgroups
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints.buffers import BufferWatch
from mimotrain.pretrain.checkpoints.state import weights_hash
from mimotrain.pretrain.config import Config, TrainSettings
from mimotrain.pretrain.data.loader import Steps
from mimotrain.pretrain.hooks import logging_hooks
from mimotrain.pretrain.hooks.lines import is_due
from mimotrain.pretrain.records import Hook, Progress, StepRecord
from mimotrain.pretrain.runtime.numerics import numerics_of
from mimotrain.pretrain.runtime.objective import ForwardStep, default_forward_step
from mimotrain.pretrain.runtime.objectives import objective_of
from mimotrain.pretrain.training.evaluation import evaluate_if_due, is_evaluation_owed
from mimotrain.pretrain.training.hook_calls import HookCalls, own_weights
from mimotrain.pretrain.training.output_dir import lock_output_dir, write_config
from mimotrain.pretrain.training.profiling import profiled_if_due, unreached_steps
from mimotrain.pretrain.training.run import Run, set_up
from mimotrain.pretrain.training.saving import Saver
from mimotrain.pretrain.training.step import train_step
from mimotrain.pretrain.training.summary import run_info
from mimotrain.schedules import Pending, Reduction


def pretrain(
    config: Config,
    forward_step: ForwardStep = default_forward_step,
    *,
    groups: ProcessGroupCollection | None = None,
    hooks: Sequence[Hook] = (),
    frozen_models: Mapping[str, str | None] | None = None,
) -> Progress:
    """Trains or resumes as `config` says, and returns how far the run came. Every rank of the job calls this.

    `groups` replaces the process groups that `config.parallel` describes. `hooks` are called after the built-in logs.
    `frozen_models` are for `forward_step`, by name: each a pretrained model or a run, or None for this run's start.
    """
    objective, stopper = objective_of(config, forward_step, frozen_models), Stopper(config.train)
    with activity("Waiting for all ranks to join"):
        world = pgroups.start(timedelta(minutes=config.parallel.distributed_timeout_minutes))
    with lock_output_dir(config.output_dir, world), contextlib.ExitStack() as ending:
        ending.enter_context(numerics_of(config).process_settings(world.device))
        run = set_up(config, world, objective, groups)
        evaluation_is_owed = is_evaluation_owed(run)
        if run.progress.step == run.plan.horizon.train_iters and not evaluation_is_owed:
            run.starting_point.check_finished(config, run.has_other_data, run.has_same_valid)
        ending.enter_context(stopper.signals)
        listeners = [*logging_hooks(run.config), *hooks] if world.rank == 0 else hooks
        hook_calls = HookCalls(run, listeners)
        saver = Saver(run, hook_calls)
        info = run_info(run, evaluation_is_owed, hook_calls.restore_states())
        if world.rank == 0 and run.progress.step < info.train_iters:
            notes = *unreached_steps(run), *write_config(run.config, run.starting_point.resumed)
            info = dataclasses.replace(info, summary=(*info.summary, *notes))
        for hook in listeners:
            hook.before_run(info)
            ending.callback(hook.after_run)
        # A user's forward step is given the model, so that code may read the weights at any time.
        defers_gather = objective.only_calls_model or config.parallel.overlap_param_gather
        try:
            if evaluation_is_owed:
                evaluate_if_due(run, hook_calls)
            for record in training_steps(run, hook_calls, stopper, saver):
                if record.last or not defers_gather:
                    for module in run.modules.values():
                        module.finish_param_gather()
                hook_calls.after_step(record)
                evaluate_if_due(run, hook_calls)
                saver.after_step(record)  # Last, so that a step with a checkpoint has all of its lines.
            hook_calls.raise_errors()
        except Exception as error:
            saver.after_error(error)
            raise
    return run.progress


class Stopper:
    """Watches for a reason to stop after the current step: an exit setting or, while `signals` is entered, a signal."""

    def __init__(self, settings: TrainSettings) -> None:
        self.signals = pgroups.StopSignals()
        self._settings, self._started = settings, time.monotonic()
        self._reason: str | None = None
        self._any_rank_stops: Pending[bool] = lambda: False

    def poll(self, reduction: Reduction, step: int) -> None:
        """Tells the other ranks, through `reduction`, whether this one wants to stop after `step`."""
        interval, minutes = self._settings.exit_interval, self._settings.exit_duration_in_mins
        if interval and step % interval == 0:
            self._reason = "train.exit_interval"
        elif minutes and time.monotonic() - self._started >= 60 * minutes:
            self._reason = "train.exit_duration_in_mins"
        else:
            self._reason = self.signals.received()
        self._any_rank_stops = reduction.any(self._reason is not None)

    def reason(self, world: pgroups.World) -> str | None:
        """Returns why the run stops after the step that was polled, if it does. Every rank must call this."""
        return next(iter(world.all_gather(self._reason).values())) if self._any_rank_stops() else None


def training_steps(run: Run, hooks: HookCalls, stopper: Stopper, saver: Saver) -> Iterator[StepRecord]:
    """Trains until the plan ends or `stopper` has a reason, and yields each step's record."""
    started, steps = time.perf_counter(), Steps(run.train_loader, _samples_by_step(run))

    def add_flags(reduction: Reduction) -> None:
        steps.read_ahead(reduction)
        stopper.poll(reduction, run.progress.step + 1)
        saver.poll(reduction)

    first, buffers = run.progress.step, BufferWatch(run.modules, run.world, run.config.is_bitwise)
    while True:
        # The first step waits for its media to be decoded, and for kernels to be compiled.
        with activity("Taking the first step") if run.progress.step == first else contextlib.nullcontext():
            if (data := next(steps, None)) is None:
                return
            record = profiled_if_due(run, functools.partial(train_step, run, data, hooks, started, add_flags))
        if not record.last and (reason := stopper.reason(run.world)):
            record = dataclasses.replace(record, last=True, stopped_by=reason)
        if record.last and run.context.numerics.repeatable:
            boxes = itertools.chain(*own_weights(run).values())
            record = dataclasses.replace(record, weights_hash=weights_hash(boxes, run.world))
        if run.description.settings.has_own_buffers and is_due(record, run.config.train.log_interval):
            record = dataclasses.replace(record, warnings=(*record.warnings, *buffers.warnings()))
        yield saver.with_wait(record)
        if record.last:
            return
        started = time.perf_counter()


def _samples_by_step(run: Run) -> Iterator[list[int]]:
    consumed = run.progress.consumed_samples
    while consumed < run.plan.horizon.train_samples:
        size = run.plan.schedule.batch_size(consumed)
        yield run.train_loader.corpus.sample_ids(run.config.seed, consumed, size)
        consumed += size
