"""An encoder that is a plain torch module: one of transformers' towers, or the user's own."""

from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..description import ModelDescription
from ..families.base.media import Inputs
from ..families.base.towers import PublishedEncoder, ReplicatedTower
from ..families.user_encoder import UserEncoder
from ..layers.tiling.base import RankTiling
from ..lazy import PreTrainedModel, transformers
from .encoder import Encoder
from .specs import BuildOptions, transformer_config


class ReplicatedEncoder(Encoder):
    """Tensor-parallel ranks each hold all of it, and encode the same items, so their gradients agree."""

    family: ReplicatedTower

    def __init__(
        self, description: ModelDescription, name: str, groups: ProcessGroupCollection, options: BuildOptions
    ) -> None:
        super().__init__(description, name, groups, options.seed)
        # megatron-core's wrappers and schedules ask for a config, but read none of its sizes.
        sizes = dict.fromkeys(("hidden_size", "num_attention_heads", "num_query_groups"), groups.tp.size())
        tiling = RankTiling(groups.tp, None, sequence_parallel=False)  # The tower is one tile in every layout.
        self.config = transformer_config(self.settings, groups, options, tiling, num_layers=1, **sizes)
        if isinstance(self.family, UserEncoder):
            self.tower = self.family.build_tower(self._seed_of("tower"))
        else:
            self.tower = self.family.build_tower()
        self.logical_names |= {f"tower.{key}": own for key, own in self.family.logical_names(self.tower).items()}
        if not self.settings.trains_own_weights:
            self.tower.requires_grad_(False)
        self._add_unsplit_projector()
        recompute = options.recompute == "full" and not self.settings.frozen
        if isinstance(self.family, PublishedEncoder):
            tower: PreTrainedModel = self.tower
            blocks = (part for part in tower.modules() if isinstance(part, transformers.GradientCheckpointingLayer))
            self.fsdp_units, self._recompute_whole = set(map(type, blocks)), False
            if recompute:
                tower.gradient_checkpointing_enable({"use_reentrant": False})
        else:  # A user's module may call its parts any number of times, so FSDP and recomputation take it whole.
            self.fsdp_units, self._recompute_whole = set(), recompute

    def _encode(self, inputs: Inputs, lengths: list[int]) -> Tensor:
        device, dtype = self._device, self.config.params_dtype
        moved = {
            k: x.to(device, non_blocking=True).to(dtype) if x.is_floating_point() else x for k, x in inputs.items()
        }
        if self._recompute_whole and self.training:
            return checkpoint(self.family.encode, self.tower, moved, lengths, use_reentrant=False)
        return self.family.encode(self.tower, moved, lengths)
