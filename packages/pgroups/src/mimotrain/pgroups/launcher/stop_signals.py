"""Turns Ctrl-C, SIGTERM and their like into a request to stop, so that ranks can finish their step and save."""

import os
import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Self

STOP_FILE_VARIABLE = "MIMOTRAIN_STOP_FILE"
"""Set by `launch_ranks`, which creates the file that it names to ask the ranks to stop."""
STOPPING_NOTICE = b"\nSaving and stopping after this step. Press Ctrl-C again to stop at once.\n"


def stop_signal_numbers() -> list[signal.Signals]:
    """Returns the signals that ask for a stop. One that is ignored, as under nohup, or handled already, is left so."""
    others = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    return [signal.SIGTERM, signal.SIGINT, *(each for each in others if signal.getsignal(each) == signal.SIG_DFL)]


class StopSignals:
    """A context manager that notes a stop signal instead of ending the rank. A second Ctrl-C ends it at once."""

    def __init__(self) -> None:
        self._signal: str | None = None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._handle) for number in stop_signal_numbers()}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def received(self) -> str | None:
        """Returns the name of the signal that this rank or its `launch_ranks` has received, if there is one."""
        if (stop_file := os.environ.get(STOP_FILE_VARIABLE)) and os.path.exists(stop_file):
            return Path(stop_file).read_text() or "a signal"
        return self._signal

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, STOPPING_NOTICE)
        self._signal = signal.Signals(number).name
