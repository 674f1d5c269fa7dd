"""The keys of the experts, their routers and their losses."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ...roles import ChangesFunction, ShapesWeights, SteersTraining
from ..base import LayerFrequency, SublayerSettings

_NEED_EXPERTS = """moe_router_num_groups moe_router_group_topk moe_router_topk_scaling_factor
    moe_router_bias_update_rate moe_router_load_balancing_type moe_z_loss_coeff"""


class ExpertSettings(SublayerSettings):
    num_experts: ShapesWeights[Annotated[int, Field(ge=2)] | None] = None
    """Replaces each MLP with this many experts."""
    moe_ffn_hidden_size: ShapesWeights[PositiveInt | None] = None
    """Width inside an expert. Default: ffn_hidden_size."""
    moe_shared_expert_intermediate_size: ShapesWeights[PositiveInt | None] = None
    """Width inside the expert that every token visits, in a family that has one. Default: an expert's."""
    moe_layer_freq: ShapesWeights[LayerFrequency] = 1
    """Experts are in every Nth block, from the first on. Or a list, with 1 for experts and 0 for a dense MLP."""
    moe_router_pre_softmax: ChangesFunction[bool] = False
    """Weigh the chosen experts by a softmax over all, not over those alone. transformers: norm_topk_prob false."""
    moe_router_topk: ChangesFunction[PositiveInt] = 2
    """Experts that each token visits."""
    moe_router_num_groups: ChangesFunction[PositiveInt] = 1
    """The experts form this many groups of equal size."""
    moe_router_group_topk: ChangesFunction[PositiveInt | None] = None
    """A token chooses its experts within this many groups, those whose best two score highest. Default: all."""
    moe_router_topk_scaling_factor: ChangesFunction[PositiveFloat | None] = None
    """Multiplies the chosen experts' weights. Default: 1."""
    moe_router_bias_update_rate: SteersTraining[NonNegativeFloat | None] = None
    """How far each step moves an expert's bias towards an even load. Default: 0.001, and 0 if frozen or with LoRA."""
    moe_router_load_balancing_type: SteersTraining[Literal["aux_loss", "seq_aux_loss"]] = "aux_loss"
    """Whether the load-balancing loss is taken over each micro-batch or over each sample."""
    moe_aux_loss_coeff: SteersTraining[Annotated[float, Field(ge=0)]] = 0.0
    """Weight of the load-balancing loss. Above 0, aux_loss makes the result depend on dp, unless numerics is bitwise.
    seq_aux_loss never does."""
    moe_z_loss_coeff: SteersTraining[NonNegativeFloat | None] = None
    """Weight of the z-loss, which keeps the routers' logits small."""

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

    @property
    def shared_expert_size(self) -> int | None:
        if not self._family_uses("moe_shared_expert_intermediate_size"):
            return None
        return self.moe_shared_expert_intermediate_size or self.expert_size

    @property
    def normalizes_routing(self) -> bool:
        """Whether the chosen experts' weights sum to 1. A single one's cannot: the router would get no gradient."""
        return not self.moe_router_pre_softmax and self.moe_router_topk > 1

    @property
    def chosen_groups(self) -> int:
        return self.moe_router_group_topk or self.moe_router_num_groups

    @property
    def bias_update_rate(self) -> float:
        """It is 0 unless the model has expert biases that move."""
        if not (self.num_experts and self.trains_own_weights and self._family_uses("moe_router_bias_update_rate")):
            return 0.0
        return 1e-3 if self.moe_router_bias_update_rate is None else self.moe_router_bias_update_rate

    def has_experts(self, block: int) -> bool:
        frequency = self.moe_layer_freq
        return bool(self.num_experts and (frequency[block] if isinstance(frequency, tuple) else block % frequency == 0))

    @property
    def derived(self) -> dict[str, object]:
        return super().derived | {
            "moe_ffn_hidden_size": self.expert_size,
            "moe_shared_expert_intermediate_size": self.shared_expert_size,
            "moe_router_group_topk": self.chosen_groups,
            "moe_router_topk_scaling_factor": self.moe_router_topk_scaling_factor or 1.0,
        }

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if not self.num_experts and (self.moe_router_topk != 2 or self.moe_aux_loss_coeff):
            raise ValueError("moe_router_topk and moe_aux_loss_coeff do nothing without num_experts")
        if self.num_experts and self.moe_router_topk > self.num_experts:
            raise ValueError(f"moe_router_topk {self.moe_router_topk} is more than num_experts {self.num_experts}")
        self._check_length("moe_layer_freq", self.moe_layer_freq)
        if self.num_experts and isinstance(self.moe_layer_freq, tuple) and not any(self.moe_layer_freq):
            raise ValueError("moe_layer_freq gives no block experts. Put a 1 in it, or use a dense architecture")
        return self

    @model_validator(mode="after")
    def _check_routers(self) -> Self:
        if not self.num_experts:
            for key in _NEED_EXPERTS.split():
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} does nothing without num_experts")
            return self
        if self.moe_router_load_balancing_type != "aux_loss" and not self.moe_aux_loss_coeff:
            raise ValueError("moe_router_load_balancing_type does nothing while moe_aux_loss_coeff is 0. Set that")
        if self.moe_router_bias_update_rate and not self.trains_own_weights:
            raise ValueError("frozen and lora leave the expert bias as it is. Remove moe_router_bias_update_rate")
        groups, chosen = self.moe_router_num_groups, self.chosen_groups
        size, spare = divmod(self.num_experts, groups)
        if spare or size < 2:
            raise ValueError(
                f"moe_router_num_groups {groups} must part num_experts {self.num_experts} into equal groups, "
                "each of 2 or more"
            )
        if chosen > groups:
            raise ValueError(f"moe_router_group_topk {chosen} is more than moe_router_num_groups {groups}")
        if self.moe_router_topk > chosen * size:
            raise ValueError(
                f"moe_router_topk {self.moe_router_topk} is more than the {chosen * size} experts that "
                f"moe_router_group_topk {chosen} leaves. Raise that"
            )
        return self
