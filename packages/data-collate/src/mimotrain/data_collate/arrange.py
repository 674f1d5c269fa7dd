"""Decides which replica and micro-batch holds each of a step's samples."""

import math
from collections.abc import Sequence


def arrange(sample_ids: Sequence[int], replicas: int, micro_batch_size: int) -> list[list[list[int]]]:
    """Return ids by replica, then by micro-batch. Pure, so every rank has the same answer without asking another.

    Every replica gets the same number of micro-batches, even if some are empty: each one takes part in collectives.
    """
    micro_batches = math.ceil(len(sample_ids) / (replicas * micro_batch_size))
    dealt = [list(sample_ids[replica::replicas]) for replica in range(replicas)]
    starts = range(0, micro_batches * micro_batch_size, micro_batch_size)
    return [[ids[start : start + micro_batch_size] for start in starts] for ids in dealt]
