"""One training step, from its data to its record. A bad loss or gradient never reaches the weights."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from mimotrain.data_collate import StepData
from mimotrain.pretrain.records import Progress, RunError, StepRecord
from mimotrain.pretrain.training.hook_calls import HookCalls
from mimotrain.pretrain.training.run import Run
from mimotrain.pretrain.training.throughput import throughput
from mimotrain.schedules import Reduction, StepResult

_LOSSES_BEFORE_SPIKES = 5
_RECORDS_SHOWN = 8


@dataclass(frozen=True)
class _Attempt:
    """The result of one forward and backward run over a step's data, before the weights are updated."""

    result: StepResult
    grad_norms: dict[str, float]
    problem: str | None
    """Why the step is bad, or None if it is sound."""
    expert_load: Tensor | None
    """[blocks, experts], the step's real tokens that each expert got, if their biases follow that."""

    @classmethod
    def make(cls, run: Run, data: StepData, hooks: HookCalls) -> Self:
        run.optimizer.zero_grad()
        reduction = Reduction(run.world.device)
        pending = run.run_micro_batches(data, run.train_loader.corpus, reduction, training=True)
        norms = run.optimizer.gradient_norms(reduction)
        load = None if (own := run.balancing.notes.load) is None else reduction.sum(own)
        check_hooks = hooks.poll(reduction)
        reduction.run()
        result = pending()
        check_hooks()
        grad_norms = {name: norm / (result.targets or 1) for name, norm in norms().items()}
        return cls(result, grad_norms, _find_problem(run, data, result, grad_norms), load() if load else None)


def train_step(
    run: Run, data: StepData, hooks: HookCalls, started: float, add_flags: Callable[[Reduction], None]
) -> StepRecord:
    """Runs a step with two reductions: one decides on the update, and the other checks and reports it.

    Unless the step is the last, `add_flags` adds to the second what the ranks must agree on before another.
    """
    step, size = run.progress.step + 1, len(data.sample_ids)
    attempt, warnings = _checked_attempt(run, data, hooks, step)
    result, grad_norm = attempt.result, math.hypot(*attempt.grad_norms.values())
    loss = result.loss_sum / result.targets if result.targets else None
    run.can_be_saved = False
    if loss is not None and not attempt.problem:
        run.optimizer.update(result.targets, grad_norm)
        if attempt.expert_load is not None:
            run.balancing.update_biases(attempt.expert_load)
        run.recent_losses.append(loss)

    reduction, last = Reduction(run.world.device), step == run.plan.horizon.train_iters
    norm, times = run.optimizer.parameter_norm(reduction), run.runner.times(reduction)
    speed = throughput(run, data.sample_ids, reduction)
    if not last:
        add_flags(reduction)
    reduction.run()
    if not math.isfinite(params_norm := norm()):
        raise RunError(f"step {step}: the update left weights that are not finite, and was not saved. Lower the LR.")
    lr, metrics = run.optimizer.lr(), _metrics(run, attempt, times())

    run.optimizer.advance(size)
    consumed = run.progress.consumed_samples + size
    run.progress = Progress(step, consumed, consumed * run.config.data.seq_length)
    run.can_be_saved = True
    seconds = time.perf_counter() - started
    return StepRecord(
        **vars(run.progress),
        loss=loss,
        grad_norm=grad_norm,
        params_norm=params_norm,
        lr=lr,
        global_batch_size=size,
        real_tokens=data.real_tokens,
        target_tokens=round(result.targets) if math.isfinite(result.targets) else 0,
        skipped=loss is None or bool(attempt.problem),
        step_time_s=seconds,
        last=last,
        sample_ids=tuple(data.sample_ids),
        bad_records=tuple(data.skipped.values()),
        warnings=tuple(warnings),
        metrics=metrics | speed(seconds) | {"epoch": consumed / len(run.train_loader.corpus), "ranks": run.world.size},
    )


def _checked_attempt(run: Run, data: StepData, hooks: HookCalls, step: int) -> tuple[_Attempt, list[str]]:
    """Computes a step's gradients, again if they are bad and reruns are on, and returns them with any warnings.

    Raises `RunError` after more bad steps in a row than `train.skip_bad_steps` allows.
    """
    settings, attempt, rerun_note = run.config.train, _Attempt.make(run, data, hooks), ""
    warnings = []
    if attempt.problem and settings.rerun_bad_steps:
        # The same data and the same random numbers give the same values, unless the hardware erred.
        first, attempt = attempt, _Attempt.make(run, data, hooks)
        if not attempt.problem:
            warnings.append(f"step {step}: {first.problem}. A rerun was sound, so the fault was transient.")
        rerun_note = " A rerun failed too, so the fault is not transient."
    if attempt.problem and run.bad_steps_in_a_row >= settings.skip_bad_steps:
        raise RunError(
            f"step {step}: {attempt.problem}.{rerun_note}\nNo update was made. To pass over such steps, "
            f"set train.skip_bad_steps to more than {settings.skip_bad_steps}."
        )
    run.bad_steps_in_a_row = run.bad_steps_in_a_row + 1 if attempt.problem else 0
    if attempt.problem:
        warnings.append(f"step {step}: {attempt.problem}.{rerun_note} It was skipped.")
    return attempt, warnings


def _metrics(run: Run, attempt: _Attempt, times: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    metrics = {name: total / count for name, (total, count) in attempt.result.reports.items() if count}
    if (load := attempt.expert_load) is not None and load.any():
        routed = load[load.any(1)]
        metrics["max_expert_load"] = float((routed.amax(1) / routed.mean(1)).max())
    for name, (computing, waiting) in times.items():
        values = {"lr": run.optimizer.lr(name), "grad_norm": attempt.grad_norms[name]}
        if name != "language":
            values["projector_lr"] = run.optimizer.lr(name, projector=True)
        values |= {"compute_time_s": computing, "wait_time_s": waiting}
        metrics |= {f"{name}/{key}": value for key, value in values.items()}
    return metrics


def _find_problem(run: Run, data: StepData, result: StepResult, grad_norms: Mapping[str, float]) -> str | None:
    """Returns what is wrong with a step's loss or gradients, and on which ranks and records, or else None.

    Every rank must call this, and all get the same answer.
    """
    factor, limit = run.config.train.loss_spike_factor, math.inf
    if factor and len(run.recent_losses) >= _LOSSES_BEFORE_SPIKES:
        limit = factor * statistics.median(run.recent_losses)

    def is_bad(loss_sum: float, targets: float) -> bool:
        return not math.isfinite(loss_sum) or (targets > 0 and loss_sum / targets > limit)

    if is_bad(result.loss_sum, result.targets):
        what = f"the loss is {result.loss_sum / (result.targets or 1):.4g}"
        if math.isfinite(result.loss_sum):
            what += f", more than train.loss_spike_factor {factor:g} x the recent median"
        scored = zip(data.micro_batches, result.micro_batch_losses, strict=False)
        bad_ids = [i for batch, loss in scored if is_bad(*loss.tolist()) for i in batch["sample_ids"].tolist()]
        found = run.world.all_gather(bad_ids or None)
        return what + _where(run, found, (i for ids in found.values() for i in ids))

    if modules := [name for name, norm in grad_norms.items() if not math.isfinite(norm)]:
        grads = (shard.grad for name in modules for shard in run.optimizer.shards[name])
        found = run.world.all_gather([] if any(g is not None and not g.isfinite().all() for g in grads) else None)
        fault = run.context.numerics.gradient_fault
        return f"the gradient of {' and '.join(modules)} {fault}{_where(run, found, data.sample_ids)}"
    return None


def _where(run: Run, ranks: Collection[int], sample_ids: Iterable[int]) -> str:
    on_ranks = f" on rank {', '.join(map(str, ranks))}" if ranks else ""
    names = [run.train_loader.corpus.name_of(sample_id) for sample_id in sample_ids]
    more = f"; and {len(names) - _RECORDS_SHOWN} more" if len(names) > _RECORDS_SHOWN else ""
    return f"{on_ranks}, for {'; '.join(names[:_RECORDS_SHOWN]) or 'a micro-batch without samples'}{more}"
