"""Puts the model on the ranks: process groups, this rank's part of each module, and its share of the data."""

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, Self, cast

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain import pgroups
from mimotrain.data_collate import EncoderShare, Share
from mimotrain.mimo_models import (
    Buffers,
    BuildOptions,
    Kernels,
    ModelDescription,
    Piece,
    WeightSource,
    build_module,
    fill_run,
)
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.runtime.numerics import numerics_of
from mimotrain.pretrain.runtime.objective import Objective
from mimotrain.schedules import Bridge, EncoderChunk, ParallelModule, Placement, shards_of, wrap


class RankContext:
    """This rank's place in a job, from which its modules, its step runner and its share of the data follow."""

    def __init__(
        self, config: Config, world: pgroups.World, rank_map: pgroups.RankMap, given: ProcessGroupCollection | None
    ) -> None:
        """Creates each module's process groups, unless they are `given`. Every rank must call this."""
        self.config, self.world, self.rank_map = config, world, rank_map
        self.groups: dict[str, ProcessGroupCollection] = {}
        """The process groups of each module that this rank holds a part of."""
        for name, grid in rank_map.grids.items():
            if name == "language" or name in config.parallel.encoders:
                collection = given or pgroups.create_groups(world, grid, config.parallel, gloo_groups=False)
                if world.rank in grid.ranks:
                    self.groups[name] = collection
            elif "language" in self.groups and self.groups["language"].pp.rank() == 0:
                # A homogeneous encoder lives on the stage that embeds the row.
                self.groups[name] = self.groups["language"]

        bf16 = config.precision == "bf16" or (config.precision == "auto" and world.device.type == "cuda")
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.numerics = numerics_of(config)(config, world.device, self.dtype, self.groups)
        cache = config.performance.feature_cache
        self._feature_cache = cache and self.numerics.cache_folder(cache)

    def for_frozen_model(self, config: Config) -> Self:
        """Returns the place of another model, which has the same modules on the same process groups."""
        other = copy.copy(self)
        other.config, other._feature_cache = config, None
        other.numerics = numerics_of(config)(config, self.world.device, self.dtype, self.groups)
        return other

    @property
    def kernels(self) -> Kernels:
        settings, works = self.config.performance, Kernels.has_transformer_engine(self.world.device)
        if settings.transformer_engine and not works:
            raise ConfigError("performance.transformer_engine needs a GPU, and the extra mimotrain[te].")
        compiled = settings.compile
        if compiled is None:
            compiled = not self.numerics.repeatable and Kernels.compiles_by_default(self.world.device)
        return Kernels(transformer_engine=bool(settings.transformer_engine), compile=compiled)

    def share(self, objective: Objective) -> Share:
        """Returns which samples and media items of a step this rank loads, and how its rows are padded.

        Media that reach the encoders untouched can be cast early, and their repeats encoded once.
        """
        untouched, batch = objective.only_calls_model, self.config.effective_batch
        layout, placed, grids = self.config.parallel.language, self.config.parallel.encoders, self.rank_map.grids
        replica = {name: groups.dp.rank() for name, groups in self.groups.items()}
        first_stage = {name for name, groups in self.groups.items() if groups.pp.rank() == 0}
        return Share(
            replicas=grids["language"].dp,
            replica=replica.get("language"),
            micro_batch_size=batch.micro_batch_size or 1,
            micro_batch_tokens=batch.micro_batch_tokens,
            pad_multiple=self.numerics.row_multiple(),
            count_multiple=layout.pp if layout.vpp > 1 else 1,  # The interleaved schedule takes pp at a time.
            decode=frozenset(first_stage - {"language", *placed}),
            routed={name: EncoderShare(grids[name].dp, replica.get(name), name in first_stage) for name in placed},
            gpu=self.world.device.type == "cuda",
            fixed_micro_batches=self.numerics.repeatable,
            media_dtype=self.dtype if untouched else None,
            mark_repeats=frozenset(name for name in self.skipping_towers() if untouched or name in placed),
        )

    def skipping_towers(self) -> Iterator[str]:
        """Yields the frozen encoders whose replicas may leave out items: no other stage or replica waits for those."""
        parallel = self.config.parallel
        for name, encoder in self.config.model.encoders.items():
            split = name in parallel.encoders and parallel.encoders[name].pp > 1
            if encoder.frozen and not (split or parallel.uses_fsdp):
                yield name

    def build(
        self, description: ModelDescription, weights: Callable[[str], WeightSource | None], training: bool = True
    ) -> dict[str, ParallelModule]:
        """Builds and wraps this rank's modules. One without `weights` must be loaded before `finish_loading`."""
        parallel, exact, modules = self.config.parallel, self.numerics.exact_gradients, {}
        if self.config.precision == "fp32":
            _disable_tf32()
        for name, groups in self.groups.items():
            given = weights(name)
            options = BuildOptions(
                dtype=self.dtype,
                chunks=parallel.language.vpp,
                sequence_parallel=parallel.language.sequence_parallel,
                split_encoder=name in parallel.encoders,
                recompute=parallel.recompute_granularity,
                recompute_layers=parallel.recompute_num_layers,
                empty=parallel.uses_fsdp,
                kernels=self.kernels,
                feature_cache=self._feature_cache if given else None,
                numerics=self.numerics,
                seed=self.config.seed,
            )
            source = given or self._zeros
            chunks = build_module(description, name, groups, device=self.world.device, options=options, weights=source)
            if not training:
                for chunk in chunks:
                    chunk.requires_grad_(False)  # So that the wrapper makes no room for gradients.
            # An encoder sits out the micro-batches that have no media, so it cannot overlap with the last one.
            overlap = parallel.overlap_grad_reduce and name == "language"
            gather = name == "language" and parallel.overlaps_param_gather
            modules[name] = wrap(
                chunks, groups, parallel.data_parallel, overlap=overlap, overlap_param_gather=gather, exact=exact
            )
            if options.empty:
                for shard in shards_of(modules[name]):
                    fill_run(shard.weight, shard.start, shard.shape, chunks[shard.chunk].pieces[shard.name], source)
                modules[name].publish_weights()
        return modules

    def finish_loading(self, modules: dict[str, ParallelModule]) -> None:
        """Does what depends on the weights, for modules that were built without them."""
        for name, module in modules.items():
            module.publish_weights()
            if self._feature_cache and name != "language" and self.config.model.encoders[name].frozen:
                encoder_of(module).keep_features(self._feature_cache)

    def _zeros(self, piece: Piece) -> torch.Tensor:
        return torch.zeros((), device=self.world.device).expand([side.stop - side.start for side in piece.box])

    def placement(self, name: str) -> Placement:
        """Returns where an encoder runs, with a bridge to it if it has its own layout. Every rank must call this."""
        if name not in self.config.parallel.encoders:
            return Placement()
        language, grid = self.rank_map.grids["language"], self.rank_map.grids[name]
        encoder = self.config.model.encoders[name]
        receivers, senders = language.replicas(stage=0), grid.replicas(stage=grid.pp - 1)
        bridge = Bridge(
            language_ranks=receivers,
            encoder_ranks=senders,
            group=self.world.group_of({rank for replica in (*receivers, *senders) for rank in replica}),
            width=self.config.model.feature_width(name),
            dtype=self.dtype,
            device=self.world.device,
            trainable=not (encoder.frozen and encoder.projector.frozen),
        )
        return Placement(self.config.parallel.encoders[name].placement, bridge, language_stages=language.pp)


class Encoder(EncoderChunk, Protocol):
    """A stage of an encoder, as checkpoints, the feature cache, the throughput and generation use it."""

    def take_reused(self) -> int:
        """Returns how many placeholders' features came from the cache or an earlier item since the last call."""

    def eval(self) -> Self: ...

    def own_buffers(self) -> Buffers:
        """Returns the buffers of the user's classes on this stage, by their names in the model."""

    def set_buffers(self, buffers: Buffers, /) -> None:
        """Takes its own from among a model's buffers."""

    def keep_features(self, folder: Path, /) -> None:
        """Starts to cache features in `folder`. The weights must be final."""


def encoder_of(module: ParallelModule) -> Encoder:
    """Returns this rank's stage of an encoder. Encoders are not interleaved, so there is only one."""
    return cast(Encoder, module.unwrapped[0])


def _disable_tf32() -> None:
    """Stops this process from rounding the inputs of fp32 products and convolutions to TF32's 10-bit mantissa."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    # Transformer Engine ignores torch's flags, and asks cuBLAS for TF32 in every fp32 product. cuBLAS obeys this first.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
