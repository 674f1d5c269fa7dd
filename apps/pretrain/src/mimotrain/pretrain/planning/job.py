"""The work and the machines that layouts are compared for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from mimotrain.mimo_models import Flops, ModelDescription, training_flops
from mimotrain.pgroups import RankMap
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.config.numerics import VirtualLayout
from mimotrain.pretrain.config.objective import ObjectiveSettings
from mimotrain.pretrain.planning.hardware import Gpu
from mimotrain.pretrain.planning.rows import coming_lengths, rows_in_step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mimotrain.data_collate import Corpus

_PACKED_SAMPLES = 4096
"""How many of a run's first samples are packed to count its rows."""


def longest_sample(config: Config) -> int:
    """Returns the most tokens that a sample can have. `data.seq_length` bounds only one answer of a pair."""
    return config.data.seq_length * (2 if config.objective.type == "dpo" else 1)


@dataclass(frozen=True)
class Samples:
    """What the estimates take the mean sample to be."""

    tokens: int
    longest: int
    """The tokens of the longest, for which there must be memory."""
    target_share: float
    units: Mapping[str, float]
    """By encoder: the images, tiles or windows of the usual size that would cost what a sample's media do."""
    origin: str
    """Where the figures come from."""
    real_tokens: float | None = None
    """The mean length without rounding, unless it is only assumed."""
    lengths: tuple[int, ...] = ()
    """Under bitwise numerics, those of the first samples that training takes, if they are known."""

    @classmethod
    def assumed(cls, config: Config, origin: str = "data.seq_length, and one item for each encoder") -> Self:
        length = longest_sample(config)
        return cls(length, length, 1.0, dict.fromkeys(config.model.encoders, 1.0), origin)

    @classmethod
    def measured(cls, config: Config, corpus: "Corpus") -> Self:
        """Returns the means of the training data's index, with a blend's sources in their shares."""
        index = corpus.index
        shares = [float(share) for share in corpus.shares] or [len(ids) / len(corpus) for _, ids in corpus.sources]

        def mean(column: "NDArray") -> float:
            return sum(
                share * float(column[ids.start : ids.stop].mean())
                for share, (_, ids) in zip(shares, corpus.sources, strict=True)
            )

        encoders = config.model.encoders.items()
        units = {name: mean(index.costs[name]) / each.family.flops(each.positions) for name, each in encoders}
        tokens = mean(index.lengths)
        longest, target_share = int(index.lengths.max()), mean(index.targets) / tokens
        lengths = coming_lengths(config, corpus, 0, _PACKED_SAMPLES) if config.is_bitwise else ()
        return cls(max(1, round(tokens)), longest, target_share, units, "data.train", tokens, lengths)

    def rows(self, size: int, tokens: int) -> int:
        """Returns the rows of up to `tokens` that a step of `size` samples takes."""
        if self.lengths:
            return rows_in_step(self.lengths, size, tokens)
        return math.ceil(size / max(1, tokens // self.tokens))


@dataclass(frozen=True)
class Job:
    """A model, the size of its steps, and the cluster that is to train it."""

    config: Config
    description: ModelDescription
    gpu: Gpu
    ranks: int
    ranks_per_node: int
    global_batch_size: int
    samples: Samples
    teacher: ModelDescription | None = None

    @property
    def uses_muon(self) -> bool:
        return self.config.optimizer.type == "muon"

    @cached_property
    def with_adamw(self) -> Self:
        optimizer = self.config.optimizer.model_copy(update={"type": "adamw"})
        return replace(self, config=self.config.model_copy(update={"optimizer": optimizer}))

    @cached_property
    def frozen(self) -> Self | None:
        """The work of a model that goes forward over each step first: the teacher, or DPO's reference."""
        if not (self.teacher or self.config.objective.type == "dpo"):
            return None
        description = self.teacher or self.description
        model = description.settings
        encoders = {
            name: each.model_copy(
                update={"frozen": True, "projector": each.projector.model_copy(update={"frozen": True})}
            )
            for name, each in model.encoders.items()
        }
        language = model.language.model_copy(update={"frozen": True, "lora": None})
        model = model.model_copy(update={"language": language, "encoders": encoders})
        bitwise = self.config.virtual_layout.settings
        config = self.config.model_copy(update={"model": model, "bitwise": bitwise, "objective": ObjectiveSettings()})
        return replace(self, config=config, description=replace(description, settings=model), teacher=None)

    @cached_property
    def flops(self) -> Flops:
        return training_flops(self.config.model, self.description.vocab_size)

    @cached_property
    def virtual(self) -> VirtualLayout | None:
        """Under bitwise numerics, what decides the bits of the config as it is given. Every layout must keep it."""
        return self.config.virtual_layout if self.config.is_bitwise else None

    @cached_property
    def fixed_rows(self) -> int | None:
        """Under bitwise numerics, a step's rows, which are filled without regard to the replicas."""
        return self.samples.rows(self.global_batch_size, self.virtual.unit_tokens) if self.virtual else None

    def slices(self, name: str) -> int | None:
        """Returns a module's slices under bitwise numerics, if it has any."""
        return self.virtual.slices.get(name) if self.virtual else None

    def sample_flops(self, name: str) -> float:
        """Returns a module's FLOPs for the mean sample."""
        samples = self.samples
        if name == "language":
            return self.flops.language(samples.tokens, round(samples.tokens * samples.target_share))
        return samples.units[name] * self.flops.encoder(name, [self.config.model.encoders[name].positions])

    @property
    def value_bytes(self) -> int:
        """The bytes of one weight or activation."""
        return 4 if self.config.precision == "fp32" else 2


@dataclass(frozen=True)
class EncoderChoice:
    """An encoder's part of a candidate layout. The placement is shared, colocated or separate."""

    placement: str
    tp: int
    dp: int
    pp: int = 1


@dataclass(frozen=True)
class Layout:
    """A layout to estimate. It is taken to have sequence parallelism wherever tp is above 1."""

    tp: int
    cp: int
    ep: int
    pp: int
    vpp: int
    dp: int
    order: str
    micro_batch_size: int | None
    recompute: bool
    encoders: dict[str, EncoderChoice]
    """The encoders that do not share the language model's layout."""
    data_parallel: str = "distributed_optimizer"
    recompute_layers: int | None = None
    """If given, the language model recomputes this many layers on each stage, whatever `recompute` says."""
    micro_batch_tokens: int | None = None
    """In place of `micro_batch_size`."""

    @classmethod
    def of(cls, config: Config, rank_map: RankMap) -> Self:
        """Returns the config's own layout."""
        parallel, grids, own = config.parallel, rank_map.grids, rank_map.grids["language"]
        encoders = {
            name: EncoderChoice(layout.placement, layout.tp, grids[name].dp, layout.pp)
            for name, layout in parallel.encoders.items()
        }
        sizes = own.tp, own.cp, own.ep, own.pp, parallel.language.vpp, own.dp
        recompute = parallel.recompute_granularity == "full"
        size, tokens = config.effective_batch.micro_batch_size, config.effective_batch.micro_batch_tokens
        layout = cls(*sizes, own.order, size, recompute, encoders, parallel.data_parallel)
        return replace(layout, recompute_layers=parallel.recompute_num_layers, micro_batch_tokens=tokens)

    @property
    def uses_fsdp(self) -> bool:
        return "fsdp" in self.data_parallel

    def for_frozen(self, frozen: Job) -> Self:
        """Returns the layout as a frozen model takes it. One without experts ignores ep."""
        ep = self.ep if frozen.config.model.language.num_experts else 1
        wrapper = self.data_parallel if ep == 1 else "ddp"
        return replace(self, ep=ep, recompute=False, recompute_layers=None, data_parallel=wrapper)

    def splits(self) -> dict[str, int]:
        """Returns the sizes of the language model's axes that are above 1, other than dp."""
        return {axis: size for axis in ("tp", "cp", "ep", "pp", "vpp") if (size := getattr(self, axis)) > 1}

    def micro_batches(self, job: Job) -> int:
        """Returns how many micro-batches each replica runs in a step."""
        if self.micro_batch_size:
            return max(1, job.global_batch_size // (self.dp * self.micro_batch_size))
        assert self.micro_batch_tokens
        count = math.ceil(
            (job.fixed_rows or job.samples.rows(job.global_batch_size, self.micro_batch_tokens)) / self.dp
        )
        return count + -count % self.pp if self.vpp > 1 else count

    def row_samples(self, job: Job) -> float:
        """Returns the mean number of samples in a micro-batch of the busiest replica."""
        if self.micro_batch_size:
            return self.micro_batch_size
        if job.fixed_rows:
            return job.global_batch_size / job.fixed_rows
        return max(1, math.ceil(job.global_batch_size / self.dp) / self.micro_batches(job))

    def longest_row(self, job: Job) -> int:
        """Returns the tokens of the longest micro-batch, for which there must be memory."""
        longest = job.samples.longest
        if not self.micro_batch_tokens:
            return math.ceil(self.row_samples(job)) * longest
        replicas = 1 if job.config.is_bitwise else self.dp
        row = max(longest, min(self.micro_batch_tokens, math.ceil(job.global_batch_size / replicas) * longest))
        return row + -row % (2 * job.virtual.max_cp) if job.virtual and job.virtual.max_cp > 1 else row

    def units_at_once(self, job: Job, name: str) -> int:
        """Returns the units that an encoder's replica gets from one micro-batch of every language replica."""
        return math.ceil(self.row_samples(job) * job.samples.units[name] * self.dp / self.encoder(name).dp - 1e-6)

    def encoder(self, name: str) -> EncoderChoice:
        return self.encoders.get(name) or EncoderChoice("shared", self.tp, self.dp)
