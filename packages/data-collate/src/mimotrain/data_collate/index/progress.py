"""Tells how far the building of an index has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

type ReportProgress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and the total, which is 0 if it is unknown."""


@contextmanager
def terminal_bar() -> Iterator[ReportProgress]:
    """Yields a function that draws a bar on a terminal. Nothing is drawn until it is called."""
    what, count = TextColumn("{task.description}", markup=False), TextColumn("{task.completed:,}")
    bar = Progress(what, BarColumn(), count, TimeElapsedColumn(), console=Console(stderr=True), transient=True)

    def report(what: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        if not bar.tasks or bar.tasks[-1].description != what:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(what, total=total or None)
            bar.start()
        bar.update(bar.task_ids[-1], completed=done)

    try:
        yield report
    finally:
        if bar.tasks:
            bar.stop()
