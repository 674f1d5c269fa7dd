"""What bitwise numerics add to a step's time: passes over memory, and a launch of each kernel for each tile."""

import math
from dataclasses import dataclass
from functools import cached_property

from mimotrain.mimo_models import ParameterCount, encoder_parameters, language_parameters
from mimotrain.pretrain.config.numerics import VirtualLayout
from mimotrain.pretrain.planning.job import Job, Layout

_SHARE_OF_MEMORY_RATE = 0.75
_KERNEL_S = 1e-5
"""The host's time to launch one kernel."""
_TILE_KERNELS = 100
"""Those of a layer's two passes over one tile. A CPU counts 62 for Llama, and 116 for Qwen3."""
_EXPERT_KERNELS = 17
"""The same for one slice of an expert, on one block's rows."""
_UNFUSED_PASSES = 4
"""The further passes that a layer makes over as many values as it saves, when it is not compiled."""
_UNFUSED_LOGIT_BYTES = 50
"""What the loss's temporaries in fp32 move for each logit."""
_ROW_PARALLEL_SHARE = 1 / 3
"""Of a layer's weights. A slice of those is not contiguous, and so is copied in each pass."""
_STEP_BYTES = 64
"""For each sum in fp64: its offset is added and taken off, and two kernels check it for overflow."""


@dataclass(frozen=True)
class Tiles:
    """The tiles that one rank of a layout computes."""

    job: Job
    layout: Layout
    virtual: VirtualLayout

    @property
    def slices(self) -> int:
        """The language model's, on this rank."""
        return self.virtual.slices["language"] // self.layout.tp

    @property
    def blocks(self) -> int:
        return self.virtual.max_cp // self.layout.cp

    @cached_property
    def block_tokens(self) -> float:
        return self.layout.row_samples(self.job) * self.job.samples.tokens / self.virtual.max_cp

    @cached_property
    def routed_share(self) -> float:
        """The share of the layers that have experts."""
        settings = self.job.config.model.language
        return sum(map(settings.has_experts, range(settings.num_layers))) / settings.num_layers

    @property
    def expert_rows(self) -> float:
        """The rows that an expert gets from one block."""
        settings = self.job.config.model.language
        return self.block_tokens * settings.moe_router_topk / (settings.num_experts or 1)

    @property
    def mlp_rows(self) -> float:
        """The rows in the mean layer's MLP, for each token."""
        return 1 + self.routed_share * (self.job.config.model.language.moe_router_topk - 1)

    def layer_launch_s(self) -> float:
        """Returns the host's seconds for the mean layer's two passes."""
        # A rank has 1 / ep of the experts, and runs them on the blocks of ep ranks.
        experts = self.routed_share * (self.job.config.model.language.num_experts or 0) * self._busy_experts
        return self.slices * self.blocks * (_TILE_KERNELS + experts * _EXPERT_KERNELS) * _KERNEL_S

    def layer_memory_s(self) -> float:
        """Returns the seconds of the mean layer's further passes over memory."""
        job, settings, tp = self.job, self.job.config.model.language, self.layout.tp
        tile, blocks = (self.virtual.slices["language"], self.virtual.max_cp, True), settings.family.blocks
        saved = sum(block.saved_values(*tile) for block in blocks) / len(blocks)
        # Each half of a layer adds up its slices' outputs, and then their gradients: two reads and a write each.
        sums = 2 * 3 * (self.slices - 1) * settings.hidden_size * (1 + self.mlp_rows)
        values = self.block_tokens * (_UNFUSED_PASSES * saved * self.slices + sums)
        shares = [block.parameters(tp) for block in blocks]
        weights = sum(dense + experts * self._busy_experts for dense, experts in shares) / len(blocks)
        if self.slices > 1:
            values += 2 * 2 * _ROW_PARALLEL_SHARE * weights
        trained = weights if settings.trains_own_weights else self._first_stage().trainable / self._layers
        return self.blocks * self._moving(values * job.value_bytes + trained * self._rounding_bytes)

    def output_s(self) -> float:
        """Returns the seconds of the output layer's further passes over memory, for one row."""
        job, settings = self.job, self.job.config.model.language
        vocabulary = job.description.padded_vocab_size(self.virtual.slices["language"]) / self.layout.tp
        moved = self.block_tokens * job.samples.target_share * vocabulary * _UNFUSED_LOGIT_BYTES
        if settings.trains_own_weights:
            moved += vocabulary * settings.hidden_size * self._rounding_bytes
        return self.blocks * self._moving(moved)

    def encoder_layer_launch_s(self, name: str) -> float:
        """Returns the host's seconds for the two passes of an encoder's layer over one item."""
        tp = self.layout.encoder(name).tp
        return self.virtual.slices.get(name, tp) / tp * _TILE_KERNELS * _KERNEL_S

    def item_memory_s(self, name: str) -> float:
        """Returns the seconds to round and add one item's gradients."""
        return self._moving(self._encoder(name).trainable * self._rounding_bytes)

    def step_s(self) -> float:
        """Returns the seconds of the passes that a step makes once over its sums."""
        counts = [self._first_stage(), *map(self._encoder, self.job.config.model.encoders)]
        return self._moving(sum(count.trainable + count.experts for count in counts) * _STEP_BYTES)

    @property
    def _busy_experts(self) -> float:
        """The share of the experts that get a row from one block."""
        return 1 - math.exp(-self.expert_rows)

    @property
    def _layers(self) -> float:
        return self.job.config.model.language.num_layers / self.layout.pp

    @property
    def _rounding_bytes(self) -> int:
        """Rounding and adding reads a gradient, and reads and writes its sum in fp64."""
        return self.job.value_bytes + 16

    def _first_stage(self) -> ParameterCount:
        layout, slices = self.layout, self.virtual.slices["language"]
        return language_parameters(self.job.description, layout.tp, layout.ep, layout.pp, 1, 0, slices)

    def _encoder(self, name: str) -> ParameterCount:
        return encoder_parameters(self.job.description, name, self.layout.encoder(name).tp)

    def _moving(self, size: float) -> float:
        return size / (self.job.gpu.memory_gbps * 1e9 * _SHARE_OF_MEMORY_RATE)
