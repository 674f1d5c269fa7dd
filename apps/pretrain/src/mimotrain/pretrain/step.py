"""One training step, from its data to its record."""

import math
import time

from mimotrain.data_collate import StepData
from mimotrain.pretrain.records import Progress, StepRecord
from mimotrain.pretrain.run import Run
from mimotrain.schedules import StepResult


def train_step(run: Run, data: StepData, started: float) -> StepRecord:
    run.optimizer.zero_grad()
    result = run.run_micro_batches(data, training=True)
    grad_norms = run.optimizer.gradient_norms(result.targets)
    grad_norm = math.hypot(*grad_norms.values())
    if result.targets:
        run.optimizer.update(result.targets, grad_norm)
    lr, metrics = run.optimizer.lr(), _metrics(run, result, grad_norms)

    size = len(data.sample_ids)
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
        metrics=metrics,
    )


def _metrics(run: Run, result: StepResult, grad_norms: dict[str, float]) -> dict[str, float]:
    metrics = {name: total / count for name, (total, count) in result.reports.items() if count}
    for name, (computing, waiting) in result.times.items():
        values = {"lr": run.optimizer.lr(name), "grad_norm": grad_norms[name]}
        if name != "language":
            values["projector_lr"] = run.optimizer.lr(name, projector=True)
        values |= {"compute_time_s": computing, "wait_time_s": waiting}
        metrics |= {f"{name}/{key}": value for key, value in values.items()}
    return metrics
