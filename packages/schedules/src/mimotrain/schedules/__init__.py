"""Runs a step's micro-batches forward and backward, across stages and modules."""

from .bridge import Bridge
from .gradients import norms, scale_gradients, squared_norms
from .reduction import Pending, Reduction
from .runner import Placement, StepResult, StepRunner
from .shards import Shard, flat, shards_of
from .stage import Stage
from .tally import LossFunction
from .wrappers import ParallelModule, wrap

__all__ = [
    "Bridge",
    "LossFunction",
    "ParallelModule",
    "Pending",
    "Placement",
    "Reduction",
    "Shard",
    "Stage",
    "StepResult",
    "StepRunner",
    "flat",
    "norms",
    "scale_gradients",
    "shards_of",
    "squared_norms",
    "wrap",
]
