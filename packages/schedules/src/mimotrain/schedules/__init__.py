"""Runs a step's micro-batches forward and backward, across stages and modules."""

from .gradients import norms, scale_gradients
from .runner import LossFunction, StepResult, StepRunner
from .shards import Shard, shards_of
from .stage import Stage
from .wrappers import ParallelModule, wrap

__all__ = [
    "LossFunction",
    "ParallelModule",
    "Shard",
    "Stage",
    "StepResult",
    "StepRunner",
    "norms",
    "scale_gradients",
    "shards_of",
    "wrap",
]
