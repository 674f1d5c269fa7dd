"""The work and the machines that layouts are compared for."""

from dataclasses import dataclass
from functools import cached_property

from mimotrain.mimo_models import Flops, ModelDescription, training_flops
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.planning.hardware import Gpu


@dataclass(frozen=True)
class Job:
    """A model, the size of its steps, and the cluster that is to train it."""

    config: Config
    description: ModelDescription
    gpu: Gpu
    ranks: int
    ranks_per_node: int
    global_batch_size: int
    sample_tokens: int
    """The mean length of a sample. Each is taken to have one item for every encoder."""

    @cached_property
    def flops(self) -> Flops:
        return training_flops(self.config.model, self.description.vocab_size)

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


@dataclass(frozen=True)
class Layout:
    """A candidate layout. It uses the distributed optimizer, and sequence parallelism wherever tp is above 1."""

    tp: int
    cp: int
    ep: int
    pp: int
    vpp: int
    dp: int
    order: str
    micro_batch_size: int
    recompute: bool
    encoders: dict[str, EncoderChoice]
    """The encoders that do not share the language model's layout."""

    def splits(self) -> dict[str, int]:
        """Returns the sizes of the language model's axes that are above 1, other than dp."""
        return {axis: size for axis in ("tp", "cp", "ep", "pp", "vpp") if (size := getattr(self, axis)) > 1}

    def micro_batches(self, job: Job) -> int:
        """Returns how many micro-batches each replica runs in a step."""
        return job.global_batch_size // (self.dp * self.micro_batch_size)

    def encoder(self, name: str) -> EncoderChoice:
        return self.encoders.get(name) or EncoderChoice("shared", self.tp, self.dp)
