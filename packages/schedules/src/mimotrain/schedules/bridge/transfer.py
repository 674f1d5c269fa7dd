"""Carries an encoder's features to the language model and their gradients back, for any counts on either side.

Every rank knows each round's route in advance, so no shapes are exchanged, and a rank with nothing to send or
receive does nothing. megatron-core's own bridges split evenly, and need one dp to be a multiple of the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

type Route = Sequence[tuple[int, int, int]]
"""For each item of a round: the language replica that owns it, the encoder replica that encodes it, and its rows."""

_LANGUAGE, _ENCODER = 0, 1


@dataclass
class Transfer:
    """One rank's part in moving a round one way."""

    operations: list[dist.P2POp] = field(default_factory=list)
    result: Callable[[], Tensor | None] = lambda: None
    """Once they are done: this rank's rows, item by item, or None if it gets none."""


@dataclass(frozen=True)
class Bridge:
    """The ranks on either side of an encoder's features, and the form that those features have."""

    language_ranks: Sequence[Sequence[int]]
    """For each replica, the ranks that embed its rows."""
    encoder_ranks: Sequence[Sequence[int]]
    """For each replica, the ranks of its last stage."""
    group: dist.ProcessGroup
    width: int
    dtype: torch.dtype
    device: torch.device
    trainable: bool
    """Whether gradients go back."""

    def forward(self, route: Route, features: Tensor | None) -> Transfer:
        """Returns this rank's part in sending a round's `features`, [rows, width], to the language model."""
        return self._transfer(route, features, _ENCODER, _LANGUAGE)

    def backward(self, route: Route, grad: Tensor | None) -> Transfer:
        """Returns this rank's part in sending their gradient, [rows, width], back to the encoder."""
        return self._transfer(route, grad, _LANGUAGE, _ENCODER)

    def _transfer(self, route: Route, own_rows: Tensor | None, source: int, target: int) -> Transfer:
        me, sides = dist.get_rank(), (self.language_ranks, self.encoder_ranks)
        own_replicas = [next((index for index, ranks in enumerate(side) if me in ranks), None) for side in sides]
        outgoing = [item for item in route if item[source] == own_replicas[source]]
        incoming = [item for item in route if item[target] == own_replicas[target]]

        def sender(replica: int, receiver: int) -> int:
            """Returns the rank that sends to `receiver`. A replica's ranks hold the same rows, and share the work."""
            ranks = sides[source][replica]
            return receiver if receiver in ranks else ranks[receiver % len(ranks)]

        operations, received = [], {}
        parts = own_rows.detach().split([rows for *_, rows in outgoing]) if own_rows is not None and outgoing else ()
        for replica in sorted({item[target] for item in outgoing}):
            message = torch.cat([part for part, item in zip(parts, outgoing, strict=True) if item[target] == replica])
            for receiver in sides[target][replica]:
                if receiver == me:
                    received[outgoing[0][source]] = message
                elif sender(outgoing[0][source], receiver) == me:
                    operations.append(dist.P2POp(dist.isend, message, receiver, self.group))
        for replica in sorted({item[source] for item in incoming} - received.keys()):
            rows = sum(item[2] for item in incoming if item[source] == replica)
            received[replica] = torch.empty(rows, self.width, dtype=self.dtype, device=self.device)
            operations.append(dist.P2POp(dist.irecv, received[replica], sender(replica, me), self.group))

        def result() -> Tensor | None:
            queues = {
                replica: iter(message.split([item[2] for item in incoming if item[source] == replica]))
                for replica, message in received.items()
            }
            return torch.cat([next(queues[item[source]]) for item in incoming]) if incoming else None

        return Transfer(operations, result)


def complete(*transfers: Transfer) -> list[Tensor | None]:
    """Runs transfers as one batch, so that NCCL makes progress on sends and receives together."""
    if operations := [operation for transfer in transfers for operation in transfer.operations]:
        for request in dist.batch_isend_irecv(operations):
            request.wait()
    return [transfer.result() for transfer in transfers]
