"""A model on its ranks, ready to run micro-batches."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import Corpus, MicroBatch, StepData
from mimotrain.mimo_models import Balancing
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.objective import Objective, State, StepOutput
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.schedules import LossFunction, ParallelModule, Pending, Reduction, Stage, StepResult, StepRunner


@dataclass
class Session:
    """A model on its ranks, with all that a forward pass needs. Training and inference both use one."""

    context: RankContext
    tokenizer: PreTrainedTokenizerFast
    objective: Objective
    modules: dict[str, ParallelModule]
    progress: Progress

    def __post_init__(self) -> None:
        """Every rank must create its session, because the runner's bridges form process groups."""
        self.config, self.world = self.context.config, self.context.world
        placements = {name: self.context.placement(name) for name in self.config.model.encoders}
        self.runner = StepRunner(self.modules, self.world.device, placements)
        chunks = self.modules["language"].unwrapped if "language" in self.modules else []
        self.balancing = Balancing(self.config.model.language, chunks, self.world.device)

    def run_micro_batches(
        self, data: StepData, corpus: Corpus, reduction: Reduction, *, training: bool
    ) -> Pending[StepResult]:
        """Runs one step's passes, and returns their totals, which are ready once `reduction` has run."""
        state = State(self.config, self.progress, training, self.context.groups.get("language"), self.tokenizer)
        numerics, consumed = self.context.numerics, self.progress.consumed_samples
        has_names = any(source.name for source, _ in corpus.sources)
        self.balancing.begin_passes()

        def step(batches: Iterator[MicroBatch], model: Stage) -> StepOutput:
            batch = next(batches)
            real_tokens = int(batch["cu_seqlens"][len(batch["sample_ids"])])
            with self.balancing.noting(model.language_model, real_tokens) if training else contextlib.nullcontext():
                output, loss_function = self.objective(state, batch, model)
            return output, partial(_with_source_losses, loss_function, batch, corpus) if has_names else loss_function

        return self.runner.launch(
            step,
            data.micro_batches,
            data.rounds,
            reduction,
            training=training,
            seed=partial(numerics.seed_module, consumed),
            numerics=numerics.for_step(data, consumed),
            reports=self.balancing.notes.losses,
        )


def _with_source_losses(
    loss_function: LossFunction, batch: MicroBatch, corpus: Corpus, losses: object
) -> tuple[Tensor, Tensor | float, Mapping[str, Tensor | float]]:
    """Calls the loss function, and also reports `loss/NAME`: the per-token losses over that source's targets."""
    named = _by_source(losses, batch, corpus)  # First, because a loss function may change its input.
    returned = loss_function(losses)
    is_usual = isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], dict)
    return (*returned[:2], {**named, **returned[2]}) if is_usual else returned


def _by_source(losses: object, batch: MicroBatch, corpus: Corpus) -> dict[str, Tensor]:
    if not (isinstance(losses, Tensor) and losses.shape == batch["loss_mask"].shape):
        warnings.warn(
            "named sources get no loss of their own: the forward step returns no per-token losses", stacklevel=1
        )
        return {}
    mask = batch["loss_mask"].to(losses.device, non_blocking=True)
    pairs, parts = torch.cat([losses.detach() * mask, mask]), defaultdict(list)
    bounds = pairwise(batch["cu_seqlens"].tolist())
    for sample_id, (start, end) in zip(batch["sample_ids"].tolist(), bounds, strict=False):
        if name := corpus.source_of(sample_id).name:
            parts[name].append(pairs[:, start:end])
    return {f"loss/{name}": torch.cat(own, dim=1).sum(1) for name, own in parts.items()}
