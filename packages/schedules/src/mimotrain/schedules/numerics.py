"""The parts of a step that decide how its sums are rounded, and which random numbers it draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .bitwise.gradients import ExactDDP, FixedPoint
from .data_parallel.wrappers import ParallelModule
from .protocols import EncoderInputs, Media, MicroBatch, SplittableEncoderChunk, WrappedChunk


class StepNumerics:
    """Runs a step in the fastest way."""

    def begin(self, modules: Iterable[ParallelModule]) -> None:
        """Prepares this rank's modules for the step's passes."""
        if any(module.exact for module in modules):
            raise ValueError("modules that were wrapped with exact need a BitwiseStep")

    def begin_micro_batch(self, batch: MicroBatch, chunk: WrappedChunk) -> Callable[[], None]:
        """Prepares the forward step for a micro-batch. Returns what to call between its encoders and the chunk."""
        return lambda: None

    def encode(self, name: str, module: ParallelModule, inputs: EncoderInputs, media: Media) -> Tensor:
        """Runs an encoder's stage on a round's items, of which there is at least one."""
        encoder, lengths = module.chunks[0], media["lengths"].tolist()
        return encoder(inputs, lengths, media["repeats"]) if "repeats" in media else encoder(inputs, lengths)

    def share_features(self, features: Tensor, module: ParallelModule) -> None:
        """Prepares the backward pass of features that every context-parallel rank has computed."""

    def join_gradient(self, grad: Tensor, cp: dist.ProcessGroup) -> None:
        """Completes the gradient of features, of which each context-parallel rank has that of its own tokens."""
        dist.all_reduce(grad, group=cp)

    def finish(self, modules: Iterable[ParallelModule]) -> None:
        """Makes the reduced gradients ready for the optimizer."""


@dataclass(frozen=True)
class BitwiseStep(StepNumerics):
    """Runs each unit of work alike in every layout, on modules wrapped with `exact`. All ranks give equal numbers."""

    tokens: int
    """In the whole step. Gradients are rounded in proportion."""
    terms: int
    """Has no effect: any number of gradients may be added up."""
    seed: Callable[Concatenate[str, ...], None]
    """Seeds the random generators from a module's name and the values that name a unit, and nothing of the layout."""

    def begin(self, modules: Iterable[ParallelModule]) -> None:
        if not (chunks := [chunk for module in modules for chunk in module.exact]):
            raise ValueError("a BitwiseStep needs modules that were wrapped with exact")
        for chunk in chunks:
            chunk.gradients.fixed_point = FixedPoint.for_step(self.tokens)

    def begin_micro_batch(self, batch: MicroBatch, chunk: WrappedChunk) -> Callable[[], None]:
        sample_ids = batch["sample_ids"].tolist()
        cast(ExactDDP, chunk).has_samples = bool(sample_ids)
        self.seed("language", "step", *sample_ids)
        return partial(self.seed, "language", "model", *sample_ids)

    def encode(self, name: str, module: ParallelModule, inputs: EncoderInputs, media: Media) -> Tensor:
        """Runs an encoder on one item at a time, each with a backward pass of its own, and joins the results."""
        lengths, sample_ids = media["lengths"].tolist(), media["sample_ids"].tolist()
        places = media["places"].tolist() if "places" in media else range(len(lengths))
        items = cast(SplittableEncoderChunk, module.unwrapped[0]).split_items(inputs, lengths)
        outputs = []
        for number, (item, length, sample_id, place) in enumerate(zip(items, lengths, sample_ids, places, strict=True)):
            self.seed(name, sample_id, place)
            if isinstance(item, Tensor):
                inner = _aligned(item.detach()).requires_grad_(item.requires_grad)
                outer = item if item.requires_grad else torch.empty(0, requires_grad=True)
                output = module.chunks[0](inner, [length])
            else:
                outer = inner = torch.empty(0, requires_grad=True)
                tensors = {key: _aligned(x) for key, x in item.items()}
                if "repeats" in media:
                    output = module.chunks[0](tensors, [length], [media["repeats"][number]])
                else:
                    output = module.chunks[0](tensors, [length])
            outputs.append(_OwnBackward.apply(outer, (inner, output)) if output.requires_grad else output)
        return torch.cat(outputs)

    def share_features(self, features: Tensor, module: ParallelModule) -> None:
        if module.groups.cp.size() > 1:
            features.register_hook(partial(self._counted_once, cp=module.groups.cp))

    def join_gradient(self, grad: Tensor, cp: dist.ProcessGroup) -> None:
        dist.all_reduce(grad.view(torch.uint8), group=cp)  # One rank has an element's bytes, and the others zeros.

    def finish(self, modules: Iterable[ParallelModule]) -> None:
        for module in modules:
            for chunk in module.exact:
                chunk.round_sums()

    def _counted_once(self, grad: Tensor, cp: dist.ProcessGroup) -> Tensor:
        """Gives the first context-parallel rank the whole gradient of features that all have computed.

        That is the gradient which an encoder with ranks of its own would get. The other ranks get none.
        """
        whole = grad.clone(memory_format=torch.contiguous_format)
        self.join_gradient(whole, cp)
        return whole if cp.rank() == 0 else whole.zero_()


def _aligned(part: Tensor) -> Tensor:
    """Copies a part of a larger tensor. A kernel may round otherwise at another alignment."""
    return part.clone(memory_format=torch.contiguous_format)


class _OwnBackward(torch.autograd.Function):
    """Stands for a graph from `inner`, a detached copy of `outer`, to an output, and runs its backward pass."""

    @staticmethod
    def forward(ctx: Any, outer: Tensor, graph: tuple[Tensor, Tensor]) -> Tensor:
        ctx.graph = graph
        return graph[1].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        inner, output = ctx.graph
        output.backward(_aligned(grad))
        return inner.grad, None
