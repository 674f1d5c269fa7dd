"""Ends a rank whose job is over, even if it is stuck in a collective."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .failures import FOLDER_VARIABLE, torchrun_folder

_GRACE_S = 2
"""Time for a rank that fails by itself to report why."""


def run_as_rank(main: Callable[[], int]) -> NoReturn:
    """Calls a program's `main`, and exits with the status that it returns.

    Under `launch_ranks` or torchrun, the process is also ended if the launcher or another rank on its machine dies.
    """
    _start_watchdog()
    status = main()
    if status and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # An orderly exit would wait for ranks that are waiting for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    _mark_finished()
    sys.exit(status)


def _start_watchdog() -> None:
    """Starts the thread that ends this rank when its job is over.

    The launcher cannot: its SIGTERM only asks a rank to stop after the step, and if it is killed it sends nothing.
    """
    if (folder := _shared_folder()) and folder.is_dir():
        threading.Thread(target=_watch, args=(folder, os.getppid()), daemon=True).start()


def _shared_folder() -> Path | None:
    """Returns a folder that this machine's ranks share: that of `launch_ranks`, or torchrun's for this attempt."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder)
    return torchrun_folder()


def _watch(folder: Path, launcher: int) -> None:
    (folder / f"{os.getpid()}.pid").touch()
    while os.getppid() == launcher and folder.exists():
        if any(_has_failed(path) for path in folder.glob("*.pid")):
            time.sleep(_GRACE_S)
            break
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGUSR1)


def _has_failed(pid_file: Path) -> bool:
    try:
        os.kill(int(pid_file.stem), 0)
    except ProcessLookupError:
        return pid_file.exists()
    return False


def _mark_finished() -> None:
    """Tells the other ranks that this one has finished, not failed."""
    if folder := _shared_folder():
        (folder / f"{os.getpid()}.pid").unlink(missing_ok=True)
