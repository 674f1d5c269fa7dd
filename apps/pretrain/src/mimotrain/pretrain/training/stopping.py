"""Decides when a run stops early. All ranks stop after the same step."""

import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Self

from mimotrain.pgroups import World
from mimotrain.pretrain.config import TrainSettings
from mimotrain.pretrain.records import STOP_FILE_VARIABLE, STOPPING
from mimotrain.schedules import Pending, Reduction


class Stopper:
    """While entered, SIGTERM and Ctrl-C ask for a stop after the current step. A second Ctrl-C stops at once."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings, self._started = settings, time.monotonic()
        self._signal: str | None = None
        self._handlers: dict[int, Any] = {}
        self._reason: str | None = None
        self._anyone: Pending[bool] = lambda: False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, STOPPING)
        self._signal = signal.Signals(number).name

    def poll(self, reduction: Reduction, step: int) -> None:
        """Tells the other ranks, through `reduction`, whether this one wants to stop after `step`."""
        interval, minutes, mine = self._settings.exit_interval, self._settings.exit_duration_in_mins, self._signal
        if interval and step % interval == 0:
            mine = "train.exit_interval"
        elif minutes and time.monotonic() - self._started >= 60 * minutes:
            mine = "train.exit_duration_in_mins"
        elif (request := os.environ.get(STOP_FILE_VARIABLE)) and os.path.exists(request):
            mine = Path(request).read_text() or "a signal"
        self._reason, self._anyone = mine, reduction.any(mine is not None)

    def reason(self, world: World) -> str | None:
        """Returns why the run stops after the step that was polled, if it does. Every rank must call this."""
        return next(iter(world.share(self._reason).values())) if self._anyone() else None
