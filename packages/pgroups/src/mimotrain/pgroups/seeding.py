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
    place = (groups.dp_cp.rank(), groups.pp.rank())
    seed = int.from_bytes(hashlib.sha256(repr((key, place)).encode()).digest()[:4])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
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
