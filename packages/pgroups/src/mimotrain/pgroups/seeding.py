"""Seeds every random generator from plain values."""

import hashlib
import random

import numpy as np
import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed


def seed_rngs(groups: ProcessGroupCollection, *key: int | str) -> None:
    """Seeds Python, NumPy, torch and megatron-core's tracker from `key` and this rank's place in `groups`.

    Tensor-parallel ranks share the default generators, as they must for the activations that they replicate.
    With the run's progress in `key`, a step's random numbers need no saved state to be drawn again.
    """
    seed = _hashed(key, (groups.dp_cp.rank(), groups.pp.rank()))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    _seed_device(groups, seed)


def seed_unit(groups: ProcessGroupCollection, *key: int | str) -> None:
    """Does what `seed_rngs` does, for a unit of work that must draw the same on any replica and pipeline stage."""
    seed = _hashed(key)
    random.seed(seed)
    np.random.seed(seed)
    _seed_in_unit(groups, seed, seed)


def seed_layer(groups: ProcessGroupCollection, *layer: int) -> None:
    """Seeds torch for one layer of the unit that `seed_unit` has begun, whatever the layers before it have drawn."""
    unit = torch.initial_seed() >> 32
    _seed_in_unit(groups, unit, _hashed(unit, layer))


def _seed_in_unit(groups: ProcessGroupCollection, unit: int, seed: int) -> None:
    _seed_device(groups, seed)
    # The host's generator uses a seed's low half. The high half keeps the unit in its state, which recomputation
    # restores, so that a layer finds its own unit even after later ones have begun.
    torch.default_generator.manual_seed(unit << 32 | seed)


def _hashed(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:4])


def _seed_device(groups: ProcessGroupCollection, seed: int) -> None:
    model_parallel_cuda_manual_seed(
        seed,
        tp_rank=groups.tp.rank(),
        ep_rank=groups.ep.rank(),
        etp_rank=groups.expt_tp.rank(),
        gtp_remat_rank=0,
        egtp_remat_rank=0,
        gtp_remat_world_size=1,
        egtp_remat_world_size=1,
    )
