"""Ends a rank of `--nproc` whose job is over, even if it is stuck in a collective."""

import os
import signal
import threading
import time
from pathlib import Path

from mimotrain.pretrain.failures import FOLDER_VARIABLE

_GRACE_S = 2
"""Time for a rank that fails by itself to report why."""


def follow_launcher() -> None:
    """The launcher's SIGTERM only asks a rank to stop after its step, and a launcher that is killed sends nothing."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        threading.Thread(target=_watch, args=(Path(folder), os.getppid()), daemon=True).start()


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


def leave() -> None:
    """Tells the other ranks that this one has finished, not failed."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        Path(folder, f"{os.getpid()}.pid").unlink(missing_ok=True)
