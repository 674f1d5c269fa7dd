"""Imports megatron-core without the parts of its import that a run has no use for."""

import importlib
import sys

import torch

from .cpu.layer import install_cpu_layer


def import_megatron() -> None:
    """Imports megatron-core seconds faster than a plain import does. Its own timers then cannot log to W&B."""
    if not torch.cuda.device_count():
        install_cpu_layer()  # Beforehand, so that no compiler is loaded only for the layer to remove its work.
    hide_wandb = "wandb" not in sys.modules
    if hide_wandb:
        sys.modules["wandb"] = None  # type: ignore[assignment]  # Python's way to make an import fail.
    try:
        importlib.import_module("megatron.core")
    finally:
        if hide_wandb:
            del sys.modules["wandb"]
