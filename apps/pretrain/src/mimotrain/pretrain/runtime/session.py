"""A model on its ranks, ready to run micro-batches."""

import math
from dataclasses import dataclass
from functools import partial

from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.data_collate import Corpus, StepData
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.forward_step import State, StatefulForwardStep
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.pretrain.runtime.source_losses import with_source_losses
from mimotrain.schedules import BitwiseStep, ParallelModule, Pending, Reduction, StepResult, StepRunner


@dataclass(kw_only=True)
class Session:
    """A model on its ranks, with all that a forward pass needs. Training and inference both use one."""

    config: Config
    world: pgroups.World
    context: RankContext
    tokenizer: PreTrainedTokenizerFast
    forward_step: StatefulForwardStep
    modules: dict[str, ParallelModule]
    runner: StepRunner
    progress: Progress

    def run_micro_batches(
        self, data: StepData, corpus: Corpus, reduction: Reduction, *, training: bool
    ) -> Pending[StepResult]:
        """Runs one step's passes, and returns their totals, which are ready once `reduction` has run."""
        groups = self.context.groups
        state = State(self.config, self.progress, training, groups.get("language"), self.tokenizer)

        def seed(module: str) -> None:
            pgroups.seed_rngs(groups[module], self.config.seed, module, self.progress.consumed_samples)

        step = with_source_losses(partial(self.forward_step, state), corpus)
        bitwise = self._bitwise_step(data) if self.context.bitwise else None
        return self.runner.launch(
            step, data.micro_batches, data.rounds, reduction, training=training, seed=seed, bitwise=bitwise
        )

    def _bitwise_step(self, data: StepData) -> BitwiseStep:
        def seed(module: str, /, *unit: int | str) -> None:
            pgroups.seed_unit(
                self.context.groups[module], self.config.seed, module, self.progress.consumed_samples, *unit
            )

        # Rows are dealt in turn, so those that meet in the experts are consecutive, and the same for any dp.
        layout, share = self.config.parallel.language, self.context.share()
        meeting = layout.ep // math.gcd(layout.ep, layout.cp)
        rows, serving = data.rows + -data.rows % meeting, None
        for number, batch in enumerate(data.micro_batches):
            if data.rows <= number * share.replicas + (share.replica or 0) < rows:
                serving = batch
        # Each rank that shares a micro-batch adds a gradient, and two to a tied embedding.
        terms = 2 * rows * layout.tp * layout.cp + data.media_items
        return BitwiseStep(data.real_tokens, terms, seed, serving)
