"""Lets a tool use the tests' harness."""

import importlib
import os
import sys
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests/support"), str(ROOT)]
importlib.import_module("conftest").preload_for_ranks()


def quiet_ranks() -> TextIO:
    """Ranks inherit the standard output, so this discards it, and returns a stream for the tool's own lines."""
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return report
