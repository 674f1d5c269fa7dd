"""Everything that the loop works with."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.data_collate import StepData
from mimotrain.pretrain.checkpoints.origin import Origin
from mimotrain.pretrain.config import Config, Plan
from mimotrain.pretrain.feed import Feed
from mimotrain.pretrain.forward import State, StatefulForwardStep
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.pretrain.placement import Seat
from mimotrain.pretrain.records import Progress
from mimotrain.schedules import ParallelModule, StepResult, StepRunner


@dataclass
class Run:
    config: Config
    world: pgroups.World
    seat: Seat
    origin: Origin
    plan: Plan
    tokenizer: PreTrainedTokenizerFast
    train: Feed
    valid: Feed | None
    forward_step: StatefulForwardStep
    modules: dict[str, ParallelModule]
    runner: StepRunner
    optimizer: Optimizer
    progress: Progress = field(default_factory=Progress)
    recent_losses: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    """What a spike is measured against."""
    bad_steps_in_a_row: int = 0

    def run_micro_batches(self, data: StepData, *, training: bool) -> StepResult:
        groups = self.seat.groups
        state = State(self.config, self.progress, training, groups.get("language"), self.tokenizer)

        def seed(module: str) -> None:
            pgroups.seed_rngs(groups[module], self.config.seed, module, self.progress.consumed_samples)

        step = partial(self.forward_step, state)
        return self.runner.run(step, data.micro_batches, data.rounds, training=training, seed=seed)
