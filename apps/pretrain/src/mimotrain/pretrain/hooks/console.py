"""Shows a run: a progress bar on a terminal, plain lines in a log."""

import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from mimotrain.pretrain.hooks.lines import is_due
from mimotrain.pretrain.records import EvalRecord, Example, Hook, RunInfo, StepRecord
from mimotrain.pretrain.terminal import duration, printable

RECENT_STEPS = 20
"""Throughput and time left are averaged over this many steps, so that they can be read."""
EXAMPLE_WIDTH = 60
REDRAW_S = 0.25


class ConsoleHook(Hook):
    """Prints a run's summary, progress, warnings and held-out scores."""

    def __init__(
        self,
        output_dir: Path,
        interval: int,
        console: Console | None = None,
        saves: bool = True,
        resumable: bool = True,
    ) -> None:
        self.saves, self._resumable = saves, resumable
        self.output_dir = output_dir
        self.interval = interval
        self.console = console or Console()
        self._bar: Progress | None = None
        self._train_iters = 0
        self._started = self._drawn = 0.0
        self._recent: deque[StepRecord] = deque(maxlen=RECENT_STEPS)
        self._evaluation: EvalRecord | None = None
        self._warned: set[str] = set()

    def before_run(self, info: RunInfo) -> None:
        self._train_iters = info.train_iters
        self._started = time.monotonic()
        for line in info.summary:
            self._print(line)
        if self.console.is_interactive:
            columns = MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            # Only a step redraws it, so that an evaluation or a save can show its own bar on the same line.
            self._bar = Progress(*columns, console=self.console, auto_refresh=False, expand=True)
            self._bar.add_task("", total=info.train_iters, completed=info.progress.step)
            self._bar.start()

    def after_step(self, record: StepRecord) -> None:
        self._recent.append(record)
        self._warn(record.bad_records)
        for warning in record.warnings:
            self._print(f"warning: {warning}", "yellow")
        if record.profile:
            self._print(f"step {record.step}: its trace and top kernels are in {record.profile}")
        loss = "no targets" if record.loss is None else f"loss {record.loss:.4f}"
        if "epoch" in record.metrics:
            loss = f"epoch {record.metrics['epoch']:.2f}  {loss}"
        if "reward_accuracy" in record.metrics:
            loss += f"  reward accuracy {record.metrics['reward_accuracy']:.0%}"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=record.step, description=f"{loss}  {self._pace()}")
            if time.monotonic() - self._drawn > REDRAW_S:
                self._bar.refresh()
                self._drawn = time.monotonic()
        elif is_due(record, self.interval):
            note = "  (no update)" if record.skipped else ""
            self._print(
                f"step {record.step}/{self._train_iters}  {loss}  grad norm {record.grad_norm:.3f}  "
                f"lr {record.lr:.2e}  {self._pace()}{note}"
            )

    def after_evaluation(self, record: EvalRecord) -> None:
        self._evaluation = record
        self._warn(record.bad_records)
        self._print(f"step {record.step}: held-out {_scores(record)}")

    def after_run(self) -> None:
        if self._bar:
            self._bar.stop()
        # After an error the cause should be the last thing shown, and no earlier score should pass for the result.
        if not (self._recent and self._recent[-1].last):
            return
        step = self._recent[-1].step
        if self._evaluation and self._evaluation.step == step:
            if any(example.answer.strip() for example in self._evaluation.examples):
                for example in self._evaluation.examples:
                    self._show(example)
            self._print("")
            self._print(f"Held-out {_scores(self._evaluation)}", "bold")
        if weights_hash := self._recent[-1].weights_hash:
            self._print(f"Weights hash {weights_hash}", "bold")
        elapsed = duration(time.monotonic() - self._started)
        self._print(f"Reached step {step} of {self._train_iters} in {elapsed}. The run is in {self.output_dir}")
        if reason := self._recent[-1].stopped_by:
            resume = "The same command resumes from the newest checkpoint."
            if not self._resumable:
                resume = "The weights are saved, but the run cannot be resumed: checkpoint.save_optimizer is false."
            self._print(
                f"Stopped by {reason}. {resume if self.saves else 'Nothing was saved: checkpoint.save is false.'}"
            )

    def _pace(self) -> str:
        seconds = fmean(record.step_time_s for record in self._recent)
        tokens = fmean(record.real_tokens for record in self._recent)
        left = (self._train_iters - self._recent[-1].step) * seconds
        return f"{tokens / seconds if seconds else 0:,.0f} tokens/s  {duration(left)} left"

    def _warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            # A bad record comes round again in every epoch and every evaluation.
            if message not in self._warned:
                self._warned.add(message)
                self._print(f"warning: skipped {message}", "yellow")

    def _show(self, example: Example) -> None:
        self._print("")
        self._print(example.record, "dim")
        if example.prompt:
            dots = "..." if len(example.prompt) > EXAMPLE_WIDTH else ""
            self._print(f"  prompt    {dots}{example.prompt[-EXAMPLE_WIDTH:]}")
        self._print(f"  expected  {_clipped(example.expected)}")
        self._print(f"  answer    {_clipped(example.answer)}", "green" if example.answer == example.expected else "red")
        if not example.whole:
            self._print(
                "            (only up to its first mistake; `mimotrain eval --generate` gives whole answers)", "dim"
            )

    def _print(self, line: str, style: str = "") -> None:
        # A character that the stream's encoding lacks must not end a run.
        text = printable(line).encode(self.console.encoding, "backslashreplace").decode(self.console.encoding)
        self.console.print(Text(text, style), soft_wrap=True)


def _scores(record: EvalRecord) -> str:
    named = [f"{key.partition('/')[2]} {x:.4f}" for key, x in record.metrics.items() if key.startswith("valid_loss/")]
    loss = f"loss {record.valid_loss:.4f}"
    if named:
        loss += f" ({', '.join(sorted(named))})"
    if (preferred := record.metrics.get("valid_reward_accuracy")) is not None:
        return f"{loss}, reward accuracy {preferred:.1%} (pairs whose chosen answer has the higher reward)"
    if record.valid_accuracy is None:
        return loss
    return f"{loss}, accuracy {record.valid_accuracy:.1%} (samples with every target right)"


def _clipped(text: str) -> str:
    return f"{text[:EXAMPLE_WIDTH]}..." if len(text) > EXAMPLE_WIDTH else text
