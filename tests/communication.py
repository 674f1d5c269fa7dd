"""Records a rank's communication calls, below every Python wrapper."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    op: str
    group: str
    members: tuple
    elements: int
    dtype: torch.dtype
    peer: int | None
    """The global rank at the other end of a send or a receive."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            op = func.__name__.split(".")[0].strip("_").replace("allgather_base", "allgather_into")
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            members = tuple(dist.get_process_group_ranks(group))
            elements = sum(tensor.numel() for tensor in tree_leaves(args[0]))
            peer = members[args[2]] if op in ("send", "recv") else None
            self.calls.append(Call(op, group.group_name, members, elements, tree_leaves(args[0])[0].dtype, peer))
        return func(*args, **(kwargs or {}))
