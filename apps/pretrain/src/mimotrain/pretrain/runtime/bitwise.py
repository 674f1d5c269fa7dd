"""What `numerics: bitwise` needs of the process, and what its result depends on there."""

import contextlib
import os
from collections.abc import Iterator
from importlib.metadata import version

import torch

from mimotrain.pretrain.config import Config
from mimotrain.pretrain.config.numerics import deciding_settings


@contextlib.contextmanager
def repeatable_kernels(config: Config, device: torch.device) -> Iterator[None]:
    """Under bitwise numerics, makes a kernel's result depend on its inputs alone."""
    with contextlib.ExitStack() as restoring:
        if config.numerics == "bitwise":
            # On the host, how sums and even elementwise functions are rounded depends on the number of threads.
            restoring.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                restoring.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True)
                torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        yield


def conditions(config: Config, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Returns all that a bitwise run's result depends on beside its model, data and optimizer. Empty for a fast run."""
    if config.numerics != "bitwise":
        return {}
    kind = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        **deciding_settings(config.model, config.parallel, config.batch),
        "precision": str(dtype).removeprefix("torch."),
        "device": kind,
        **{library: version(library) for library in ("torch", "megatron-core", "transformers")},
    }
