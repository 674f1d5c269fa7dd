"""Runs the slow part of loading in worker processes, a few steps ahead."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..settings import DataError


def map_in_workers[T](dataset: Dataset[T], keys: Iterable[Any], workers: int, pin: bool) -> Iterator[T]:
    """Yields `dataset[key]` for each key. The death of a worker is an error here, and never anywhere else."""
    loader = DataLoader(
        _Caught(dataset),
        sampler=keys,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin,
        # Without a generator of its own the loader draws from torch's, and dropout differs after a resume.
        generator=torch.Generator(),
        worker_init_fn=_leave_process_group,
    )
    handler, results = signal.getsignal(signal.SIGCHLD), iter(loader)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, handler)  # torch's would raise at any moment, even within an update.
    try:
        for result in results:
            if isinstance(result, DataError):
                raise result
            yield result
    except (RuntimeError, OSError, EOFError) as error:
        if "in DataLoader worker process" in str(error):  # The worker's own error, with its traceback.
            raise
        raise DataError(
            f"a loader worker has died, perhaps for want of memory: {error}\nIf so, lower data.num_workers."
        ) from error


class _Caught(Dataset[Any]):
    """Returns a `DataError` instead of raising it. torch would put a traceback into its message."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self._dataset = dataset

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._dataset[key]
        except DataError as error:
            return error


def _leave_process_group(worker: int) -> None:
    """Shields a worker from signals to its rank's process group: the rank needs it to finish the step first."""
    os.setpgrp()


def _unchanged[T](value: T) -> T:
    return value
