"""Imports the large libraries, which is most of a short command's time."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator

from mimotrain import pgroups
from mimotrain.pretrain.activity import activity


@contextlib.contextmanager
def loading_libraries() -> Iterator[None]:
    """Imports megatron-core. The block imports what else the command needs."""
    with activity("Loading PyTorch, megatron-core and transformers"), lasting_objects():
        pgroups.import_megatron()
        yield


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector from all that exists when the block ends.

    Imports create a million objects that live for good. Searching them takes seconds, and seconds again at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_avoid_leak_report)


def _avoid_leak_report() -> None:
    """At exit, triton's bindings list every object that is still alive, and frozen ones are, on C's stderr."""
    if "triton" not in sys.modules:
        return
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        gc.unfreeze()  # That costs seconds, but CUDA and NCCL report their own faults there as they shut down.
    elif sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.__stderr__.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)  # Python's own stays open.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
