"""Applies a function to whole logical matrices, which the ranks of a group hold in parts. Each has one owner."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

_ELEMENTS_AT_ONCE = 1 << 27
"""A round ends once a rank has buffers of this size."""

type Box = tuple[tuple[int, int], ...]


class Matrix(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rows: tuple[int, ...]
    """A logical parameter may hold several matrices, one below the other. These are the rows of each."""

    @property
    def cost(self) -> int:
        return sum(rows * self.shape[-1] * min(rows, self.shape[-1]) for rows in self.rows)


class Part(NamedTuple):
    """The elements `begin` to `end` of a flattened box of a matrix."""

    matrix: Matrix
    box: Box
    begin: int
    end: int


@dataclass(frozen=True)
class _Task:
    matrix: Matrix
    owner: int
    holders: Mapping[Part, Sequence[int]]
    """The ranks that have each part. Their copies are equal."""

    def sender(self, part: Part) -> int:
        ranks = self.holders[part]
        return self.owner if self.owner in ranks else ranks[self.owner % len(ranks)]


class WholeMatrices:
    """Every rank of the group builds one, and calls `transform` at the same time."""

    def __init__(self, own: Iterable[Part], group: dist.ProcessGroup) -> None:
        everyone: list[list[Part]] = [[]] * group.size()
        # NCCL needs all members for a group's first operation. After this, a round may leave some out.
        dist.all_gather_object(everyone, list(own), group=group)
        self._group, self._rank = group, group.rank()
        self._rounds = _in_rounds(_with_owners(everyone), self._rank)

    def transform(
        self,
        read: Callable[[Part], Tensor],
        function: Callable[[Matrix, Tensor], Tensor],
        write: Callable[[Part, Tensor], None],
        like: Tensor,
    ) -> None:
        """Reads each of this rank's parts, and writes what `function` made of it. Values travel in `like`'s type."""
        for tasks in self._rounds:
            held = {
                part: read(part).to(like.dtype)
                for task in tasks
                for part, ranks in task.holders.items()
                if self._rank in ranks
            }
            owned = [task for task in tasks if task.owner == self._rank]
            boxes = {
                task.matrix: {part.box: like.new_empty(_size(part.box)) for part in task.holders} for task in owned
            }
            self._exchange(tasks, held, boxes, gathering=True)
            for matrix, own in boxes.items():
                whole = like.new_empty(matrix.shape)
                for box, values in own.items():
                    whole[_slices(box)] = values
                whole = function(matrix, whole)
                for box, values in own.items():
                    values.copy_(whole[_slices(box)])
            self._exchange(tasks, held, boxes, gathering=False)
            for part, values in held.items():
                write(part, values)

    def _exchange(
        self,
        tasks: Sequence[_Task],
        held: Mapping[Part, Tensor],
        boxes: Mapping[Matrix, Mapping[Box, Tensor]],
        gathering: bool,
    ) -> None:
        """Moves parts from a holder to the owner's boxes, or back to every holder. Both list them in one order."""
        at_holder, at_owner = (dist.isend, dist.irecv) if gathering else (dist.irecv, dist.isend)
        messages = []
        for task in tasks:
            for part, ranks in task.holders.items():
                for holder in [task.sender(part)] if gathering else ranks:
                    if self._rank == task.owner:
                        place = boxes[task.matrix][part.box].view(-1)[part.begin : part.end]
                        if holder != self._rank:
                            messages.append(dist.P2POp(at_owner, place, group=self._group, group_peer=holder))
                        elif gathering:
                            place.copy_(held[part])
                        else:
                            held[part].copy_(place)
                    elif self._rank == holder:
                        messages.append(dist.P2POp(at_holder, held[part], group=self._group, group_peer=task.owner))
        for work in dist.batch_isend_irecv(messages) if messages else ():
            work.wait()


def _with_owners(everyone: Sequence[Sequence[Part]]) -> list[_Task]:
    """Deals the matrices out, the costliest first. Each goes to a holder of it, unless those have their share."""
    holders: dict[Matrix, dict[Part, list[int]]] = {}
    for rank, parts in enumerate(everyone):
        for part in parts:
            holders.setdefault(part.matrix, {}).setdefault(part, []).append(rank)
    share = sum(matrix.cost for matrix in holders) / len(everyone)
    loads, tasks = [0] * len(everyone), []
    for matrix in sorted(holders, key=lambda matrix: (-matrix.cost, matrix.name)):
        owner = min((rank for ranks in holders[matrix].values() for rank in ranks), key=loads.__getitem__)
        if loads[owner] + matrix.cost > share and loads[owner] > min(loads):
            owner = loads.index(min(loads))
        loads[owner] += matrix.cost
        tasks.append(_Task(matrix, owner, holders[matrix]))
    return tasks


def _in_rounds(tasks: Iterable[_Task], rank: int) -> list[list[_Task]]:
    """Cuts the tasks into rounds that are the same on every rank, and keeps those in which `rank` has a hand."""
    rounds: list[list[_Task]] = [[]]
    buffers = Counter[int]()
    for task in tasks:
        sizes = Counter({task.owner: math.prod(task.matrix.shape)})
        for part, ranks in task.holders.items():
            sizes.update(dict.fromkeys(ranks, part.end - part.begin))
        if rank in sizes:
            rounds[-1].append(task)
        buffers.update(sizes)
        if any(buffers[each] >= _ELEMENTS_AT_ONCE for each in sizes):
            rounds.append([])
            buffers.clear()
    return rounds


def _size(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*side) for side in box)
