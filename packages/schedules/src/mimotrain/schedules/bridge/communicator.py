"""One step's traffic over a bridge, round by round."""

from collections import deque
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .transfer import Bridge, Route, Transfer, complete


class BridgeCommunicator:
    """Sends and receives a step's features and gradients over a bridge, round by round.

    It has the methods that megatron-core's multi-module pipeline calls on its own class of this name.

    The pipeline expects a tensor in every round, and a round may have none. So received features wait here for the
    language model to ask for them, and their gradients are read from them.
    """

    def __init__(self, name: str, bridge: Bridge, cp: dist.ProcessGroup | None) -> None:
        self.src_module_name, self.bridge, self._cp = name, bridge, cp
        self.begin((), (), training=False)

    def begin(self, routes: Iterable[Route], inputs: Iterable[Mapping[str, Tensor]], training: bool) -> None:
        """Starts a step with each round's route, and the encoder's `inputs` in each of this rank's micro-batches."""
        self.has_backward = training and self.bridge.trainable
        self._ahead, self._inputs = deque(routes), deque(inputs)
        self._arrived: deque[Tensor | None] = deque()
        self._awaiting: deque[tuple[Route, Tensor | None]] = deque()

    def next_micro_batch(self) -> None:
        """Makes the oldest features that have arrived the current ones."""
        self._current = self._arrived.popleft(), self._inputs.popleft()

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """Returns the encoder's features for the current micro-batch, [placeholders, hidden], or None.

        `inputs` are those that the model was called with. Raises if they are not the ones that were encoded.
        """
        features, original = self._current
        same = inputs is original or (
            inputs.keys() == original.keys() and all(torch.equal(inputs[k].cpu(), original[k]) for k in inputs)
        )
        if not same or getattr(original, "changed", False):
            name = self.src_module_name
            raise ValueError(f"the forward step changed the inputs of {name}, but they have already been encoded")
        return features

    def send_forward(self, features: Tensor | None, expect_backward: bool = True) -> None:
        self._exchange(features, forward=True, backward=False)

    def recv_forward(self, recv_shape: None = None) -> None:
        self._exchange(None, forward=True, backward=False)

    def send_backward(self, grad: None) -> None:
        self._exchange(None, forward=False, backward=True)

    def recv_backward(self) -> Tensor | None:
        """Returns the gradient of the oldest round's features. A rank that is on both sides also sends its own."""
        return self._exchange(None, forward=False, backward=True)

    def send_forward_recv_backward(self, features: Tensor) -> Tensor | None:
        return self._exchange(features, forward=True, backward=True)

    def send_backward_recv_forward(self, grad: None, forward_shape: None = None) -> None:
        self._exchange(None, forward=True, backward=True)

    def _exchange(self, features: Tensor | None, *, forward: bool, backward: bool) -> Tensor | None:
        route = self._ahead.popleft() if forward else ()
        back = self._gradient() if backward and self.has_backward else Transfer()
        arrived, grad = complete(self.bridge.forward(route, features), back)
        if forward:
            self._arrived.append(arrived if arrived is None else arrived.requires_grad_(self.has_backward))
            if self.has_backward:
                self._awaiting.append((route, arrived))
        if grad is None and backward:  # The gradient of no rows.
            return torch.zeros(0, self.bridge.width, dtype=self.bridge.dtype, device=self.bridge.device)
        return grad

    def _gradient(self) -> Transfer:
        route, features = self._awaiting.popleft()
        if features is None:
            return self.bridge.backward(route, None)
        grad = torch.zeros_like(features) if features.grad is None else features.grad
        if self._cp and self._cp.size() > 1:
            dist.all_reduce(grad, group=self._cp)  # Each rank has the gradient of its own part of the row.
        return self.bridge.backward(route, grad)
