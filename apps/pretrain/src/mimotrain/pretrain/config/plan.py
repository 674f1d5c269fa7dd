"""What follows from a config and a number of ranks, before anything starts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

from mimotrain.batchsize import BatchSchedule, BatchSizeError
from mimotrain.pgroups import RankMap
from mimotrain.pretrain.config.errors import ConfigError
from mimotrain.pretrain.config.limits import MOST_SAMPLES
from mimotrain.pretrain.config.schema import Config
from mimotrain.pretrain.config.shapes import module_shapes

LEAST_BITWISE_EPS = 1e-10
"""Some hundreds of times the step of the grid that bitwise numerics round a token's gradient to."""


@dataclass(frozen=True)
class Horizon:
    """The lengths of a run, its warm-up and its decay, in samples, which keep their meaning as the batch grows."""

    train_iters: int
    train_samples: int
    """Consumed by the end of the last step."""
    warmup_samples: int
    decay_samples: int
    """Where the decay ends, counted from the start of the run. Always above `warmup_samples`."""
    wsd_decay_samples: int | None
    """WSD's final stretch, which ends at `decay_samples`. None for other styles."""

    @classmethod
    def of(
        cls, config: Config, schedule: BatchSchedule, epoch_samples: int | None = None, module: str | None = None
    ) -> Self:
        """Converts the run's lengths, or a module's own, to samples. Raises if the schedule's parts do not fit."""
        optimizer = config.optimizer.of_module(module)
        whose = f"for optimizer.modules.{module}, " if module else "optimizer."
        if epochs := config.train.train_epochs:
            if not epoch_samples:
                raise ValueError("a length in epochs needs epoch_samples")
            train_iters = schedule.steps_to(_share_of(epoch_samples, epochs))
        else:
            train_iters = schedule.steps_to(_samples(config.train.length("train"), schedule))
        train_samples = schedule.samples_after(train_iters)
        if train_samples > MOST_SAMPLES:
            raise ConfigError(
                f"the run would take {train_samples:.3g} samples, and may take at most {MOST_SAMPLES:.3g}."
            )
        warmup = _samples(optimizer.length("lr_warmup"), schedule)
        if optimizer.lr_warmup_fraction:
            warmup = schedule.samples_after(_share_of(train_iters, optimizer.lr_warmup_fraction))

        if length := optimizer.length("lr_decay"):
            decay = _samples(length, schedule)
            if decay <= warmup:
                raise ConfigError(
                    f"{whose}lr_decay_{length[0]} ends the decay after {decay:,} samples, but the warm-up takes "
                    f"{warmup:,}.\nThe decay is counted from the start of the run: raise it, or shorten the warm-up."
                )
        else:
            # megatron-core wants the decay to end after the warm-up, even in a run that never gets there.
            decay = max(train_samples, warmup + 1)

        wsd = None
        if length := optimizer.length("lr_wsd_decay"):
            unit, amount = length
            if unit == "iters":
                first = schedule.steps_to(decay) - amount
                wsd = decay - schedule.samples_after(max(first, 0))
                fits = first >= 0
            else:
                wsd = _samples(length, schedule)
                fits = wsd <= decay
            if not fits and warmup < train_samples:
                raise ConfigError(
                    f"{whose}lr_wsd_decay_{unit} {amount:,} is longer than the whole schedule, which ends after "
                    f"{schedule.steps_to(decay):,} steps ({decay:,} samples).\nLower it, or train for longer."
                )
        return cls(train_iters, train_samples, warmup, decay, wsd)


def _share_of(count: int, share: float) -> int:
    """Rounds up, and takes the share as it was written: in floating point, 0.07 of 100 is above 7."""
    return math.ceil(count * Fraction(str(share)))


def _samples(length: tuple[str, int] | None, schedule: BatchSchedule) -> int:
    unit, amount = length or ("samples", 0)
    if unit == "iters":
        return schedule.samples_after(amount)
    return schedule.samples_in(amount) if unit == "tokens" else amount


@dataclass(frozen=True)
class Plan:
    """A run's rank map, batch-size schedule and lengths."""

    rank_map: RankMap
    schedule: BatchSchedule
    horizon: Horizon
    module_horizons: Mapping[str, Horizon] = field(default_factory=dict)
    """Of the modules in `optimizer.modules`."""

    @classmethod
    def of(
        cls,
        config: Config,
        world_size: int,
        consumed: int = 0,
        history: Sequence[tuple[int, int, int]] = (),
        epoch_samples: int | None = None,
    ) -> Self:
        """Returns the plan for `world_size` ranks, for a run that has `consumed` samples in the phases of `history`.

        A length in epochs needs `epoch_samples`, the size of the training data.
        """
        rank_map, schedule = cls.layout(config, world_size, consumed, history)
        horizon = Horizon.of(config, schedule, epoch_samples)
        own = {name: Horizon.of(config, schedule, epoch_samples, name) for name in config.optimizer.modules}
        return cls(rank_map, schedule, horizon, own)

    def horizon_of(self, module: str | None) -> Horizon:
        return self.module_horizons.get(module or "", self.horizon)

    @staticmethod
    def layout(
        config: Config, world_size: int, consumed: int = 0, history: Sequence[tuple[int, int, int]] = ()
    ) -> tuple[RankMap, BatchSchedule]:
        """Returns the parts that need no data. Raises if the layout is impossible, or cannot share the batches."""

        def schedule_for(dp: int) -> BatchSchedule:
            schedule = BatchSchedule(
                config.effective_batch,
                seq_length=config.data.seq_length,
                data_parallel_size=dp,
                resumed_at=consumed,
                history=history,
            )
            schedule.check(consumed)
            return schedule

        def suits(dp: int) -> bool:
            try:
                schedule_for(dp)
            except BatchSizeError:
                return False
            return True

        rank_map = RankMap.of(config.parallel, world_size, module_shapes(config.model), suits)
        try:
            schedule = schedule_for(rank_map.grids["language"].dp)
        except BatchSizeError as error:
            raise BatchSizeError(f"{error}\n{rank_map.way_out(suits)}".strip()) from None
        return rank_map, schedule

    @property
    def warnings(self) -> list[str]:
        changes = [f"{old} to {new}" for old, new in self.schedule.decreased(self.schedule.resumed_at).items()]
        listed = ", ".join([*changes[:5], "and more"] if len(changes) > 5 else changes)
        why = "so the result depends on dp"
        found = []
        if changes:
            found.append(f"warning: batch.decrease_batch_size_if_needed lowers the batch from {listed}, {why}.")
        size, replicas = self.schedule.batch_size(self.schedule.resumed_at), self.schedule.data_parallel_size
        if size < replicas:
            found.append(f"warning: a batch of {size} leaves {replicas - size} of {replicas} replicas without samples.")
        return found


def numerics_warnings(config: Config) -> list[str]:
    """Returns what both `plan` and a run say about the `bitwise` keys, and about Adam's epsilon.

    The grid cannot follow epsilon: an exact sum has 53 bits, so a finer one would overflow on ordinary gradients.
    """
    if not config.is_bitwise:
        keys = [f"bitwise.{key}" for key in config.bitwise.model_dump(exclude_none=True)]
        return [f"warning: numerics is fast, which makes no use of {', '.join(keys)}."] if keys else []
    found = list(config.asked_virtual_layout.warnings(config.parallel))
    if config.optimizer.adam_eps < LEAST_BITWISE_EPS:
        found.append(
            f"warning: optimizer.adam_eps {config.optimizer.adam_eps:g} is too small for numerics: bitwise, which "
            "rounds gradients below about 1e-13 to zero. Weights with such gradients learn less than under fast, or "
            f"not at all. Set optimizer.adam_eps to {LEAST_BITWISE_EPS:g} or more, or numerics=fast."
        )
    return found
