"""Records a rank's communication calls, below every Python wrapper."""

from collections import deque
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mimotrain.pgroups.cpu import view as cpu_view


class Call(NamedTuple):
    op: str
    group: str
    members: tuple
    elements: int
    dtype: torch.dtype
    peer: int | None
    """The global rank at the other end of a send or a receive."""
    batch: int
    """Sends and receives that are issued together share this."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.created, self._batch = [], [], None

    def watch(self, function, *args):
        """Calls `function`, also noting batches and the groups that it creates."""
        batched, new_group = dist.batch_isend_irecv, dist.distributed_c10d._new_group_with_tag

        def batch_isend_irecv(operations):
            self._batch = len(self.calls)
            requests = batched(operations)
            self._batch = None
            return requests

        def noting_new_group(ranks, *args, **kwargs):
            self.created.append(ranks and list(ranks))
            return new_group(ranks, *args, **kwargs)

        with self, pytest.MonkeyPatch.context() as patch:
            for module in (dist, cpu_view.dist_view):
                patch.setattr(module, "batch_isend_irecv", batch_isend_irecv)
            patch.setattr(dist.distributed_c10d, "_new_group_with_tag", noting_new_group)
            return function(*args)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            op = func.__name__.split(".")[0].strip("_").replace("allgather_base", "allgather_into")
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            members = tuple(dist.get_process_group_ranks(group))
            tensors = tree_leaves(args[1] if op == "gather" else args[0])  # Only a gather's root has outputs.
            elements = sum(tensor.numel() for tensor in tensors)
            peer = members[args[2]] if op in ("send", "recv") else None
            batch = len(self.calls) if self._batch is None else self._batch
            self.calls.append(Call(op, group.group_name, members, elements, tensors[0].dtype, peer, batch))
        return func(*args, **(kwargs or {}))


def assert_safe_on_nccl(calls_by_rank):
    """Replays every rank's calls under NCCL's rules, which gloo does not enforce.

    A collective completes only when all its members have reached it, and a batch of sends and receives only when each
    has met its partner, of the same size. Nothing is buffered, and a rank makes one call or batch at a time.
    """
    queues = [deque([list(batch) for _, batch in groupby(calls, attrgetter("batch"))]) for calls in calls_by_rank]
    used = set()

    def head(rank):
        return queues[rank][0] if queues[rank] else []

    def advance(rank):
        for call in head(rank):
            if call.peer is None:
                theirs = [next(iter(head(member)), None) for member in call.members]
                if not all(other and (other.group, other.peer) == (call.group, None) for other in theirs):
                    continue
                assert len({(other.op, other.dtype) for other in theirs}) == 1, theirs
                assert call.op.startswith("alltoall") or len({other.elements for other in theirs}) == 1, theirs
                used.add(call.group)
                done = zip(call.members, theirs, strict=True)
            else:
                wanted = ("recv" if call.op == "send" else "send", call.group, rank)
                other = next((c for c in head(call.peer) if (c.op, c.group, c.peer) == wanted), None)
                if other is None:
                    continue
                assert (other.elements, other.dtype) == (call.elements, call.dtype), (call, other)
                assert call.group in used, f"{call} is its group's first operation, which needs all its members"
                done = [(rank, call), (call.peer, other)]
            for member, finished in done:
                head(member).remove(finished)
                if not head(member):
                    queues[member].popleft()
            return True
        return False

    while any(advance(rank) for rank in range(len(queues))):
        pass
    assert not any(queues), f"deadlock: {[head(rank) for rank in range(len(queues))]}"
