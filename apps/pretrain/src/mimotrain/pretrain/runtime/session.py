"""A model on its ranks, ready to run micro-batches."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import Corpus, MicroBatch, StepData
from mimotrain.mimo_models import Balancing
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.frozen import FrozenModel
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
        self.frozen_models: Mapping[str, FrozenModel] = {}
        """Those that the objective names. Set them before the first step."""
        self.balancing = Balancing(self.config.model.language, chunks, self.world.device)

    def run_micro_batches(
        self, data: StepData, corpus: Corpus, reduction: Reduction, *, training: bool
    ) -> Pending[StepResult]:
        """Runs one step's passes, and returns their totals, which are ready once `reduction` has run."""
        state = State(self.config, self.progress, training, self.context.groups.get("language"), self.tokenizer)
        numerics, consumed = self.context.numerics, self.progress.consumed_samples
        has_names = any(source.name for source, _ in corpus.sources)
        self.balancing.begin_passes()
        self.objective.begin_step(data, corpus, training)
        seed, step_numerics = partial(numerics.seed_module, consumed), numerics.for_step(data, consumed)
        frozen = {
            name: model.outputs(self.objective.frozen_pass, data, step_numerics, seed, self.world.device)
            for name, model in self.frozen_models.items()
        }

        def step(batches: Iterator[MicroBatch], model: Stage) -> StepOutput:
            batch = next(batches)
            own = replace(state, frozen={name: found[id(batch)] for name, found in frozen.items() if found})
            real_tokens = int(batch["cu_seqlens"][len(batch["sample_ids"])])
            with self.balancing.noting(model.language_model, real_tokens) if training else contextlib.nullcontext():
                output, loss_function = self.objective(own, batch, model)
            if has_names:
                by_sample = partial(self.objective.sample_losses, own, batch)
                return output, partial(_with_source_losses, loss_function, by_sample, batch, corpus)
            return output, loss_function

        return self.runner.launch(
            step,
            data.micro_batches,
            data.rounds,
            reduction,
            training=training,
            seed=seed,
            numerics=step_numerics,
            reports=self.balancing.notes.losses,
        )


def _with_source_losses(
    loss_function: LossFunction,
    by_sample: Callable[[object], Tensor | None],
    batch: MicroBatch,
    corpus: Corpus,
    losses: object,
) -> tuple[Tensor, Tensor | float, Mapping[str, Tensor | float]]:
    """Calls the loss function, and also reports `loss/NAME`: the loss on that source's samples."""
    named = _by_source(losses, by_sample(losses), batch, corpus)  # First, because a loss function may change its input.
    returned = loss_function(losses)
    is_usual = isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], dict)
    return (*returned[:2], {**named, **returned[2]}) if is_usual else returned


def _by_source(losses: object, by_sample: Tensor | None, batch: MicroBatch, corpus: Corpus) -> dict[str, Tensor]:
    if by_sample is not None:
        pairs, cuts = by_sample.T, list(range(len(by_sample) + 1))
    elif isinstance(losses, Tensor) and losses.shape == batch["loss_mask"].shape:
        mask = batch["loss_mask"].to(losses.device, non_blocking=True)
        pairs, cuts = torch.cat([losses.detach() * mask, mask]), batch["cu_seqlens"].tolist()
    else:
        warnings.warn(
            "named sources get no loss of their own: the forward step returns no per-token losses", stacklevel=1
        )
        return {}
    parts = defaultdict(list)
    for sample_id, (start, end) in zip(batch["sample_ids"].tolist(), pairwise(cuts), strict=False):
        if name := corpus.source_of(sample_id).name:
            parts[name].append(pairs[:, start:end])
    return {f"loss/{name}": torch.cat(own, dim=1).sum(1) for name, own in parts.items()}
