"""Runs a function on real ranks, for tests and examples."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .quiet import silence_import_warnings

_preloaded = ["mimotrain.pgroups._preload"]


def preload(*modules: str) -> None:
    """Names more modules to import once, not in every rank. Call it before the first `run_ranks`."""
    _preloaded.extend(modules)


def run_ranks[T](
    function: Callable[..., T], size: int, *args: Any, timeout: float = 120, backend: str = "gloo"
) -> list[T]:
    """Calls `function(*args)` in `size` new processes that form one job, and returns their results by rank.

    The first exception of any rank is raised here, and the others are ended. Without a GPU, ranks are forked from a
    server that has already imported torch and megatron-core, so only the first call is slow. With one, every rank
    imports them itself. Ranks use the GPUs only if `backend` is "nccl".
    """
    # Importing megatron-core starts CUDA, which does not survive a fork. Counting devices does not start it.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
    context.set_forkserver_preload(_preloaded)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_run_rank, args=(function, args, rank, size, backend, folder, dict(os.environ)))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + timeout
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                if not multiprocessing.connection.wait(running, max(0, deadline - time.monotonic())):
                    waiting = [rank for rank, process in enumerate(ranks) if process.exitcode is None]
                    raise TimeoutError(f"ranks {waiting} of {size} had not finished after {timeout} s")
            # The earliest failure is the cause; later ones are peers that lost their connection.
            for error in sorted(folder.glob("*.error"))[:1]:
                raise pickle.loads(error.read_bytes())
            for rank, process in enumerate(ranks):
                if process.exitcode:
                    raise RuntimeError(f"rank {rank} ended with exit code {process.exitcode}")
            # Not with pickle: once megatron-core is imported, it cannot load tensors.
            return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(size)]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()


def _run_rank(
    function: Callable[..., Any], args: Any, rank: int, size: int, backend: str, folder: Path, environ: dict[str, str]
) -> None:
    silence_import_warnings()
    from .world import use_batch_scheduling, use_loopback

    gc.freeze()  # Or the first collection would copy every page shared with the server.
    try:
        os.environ.clear()
        os.environ.update(environ)
        use_loopback()
        use_batch_scheduling()
        multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do under a launcher.
        torch.set_num_threads(1)
        torch.manual_seed(rank)
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
        torch.save(function(*args), folder / f"{rank}.result")
        dist.barrier()
    except BaseException as error:
        failed_at = time.time_ns()
        where = f"on rank {rank} of {size}:\n{traceback.format_exc()}"
        try:
            error.add_note(where)
            payload = pickle.dumps(error)
            pickle.loads(payload)
        except Exception:
            payload = pickle.dumps(RuntimeError(where))
        (folder / f"{rank}.partial").write_bytes(payload)
        (folder / f"{rank}.partial").rename(folder / f"{failed_at}-{rank}.error")
        sys.exit(1)
