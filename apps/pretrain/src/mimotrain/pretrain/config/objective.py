"""The `objective` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from mimotrain.pretrain.config.section import Section

_KEYS = {
    "next_token": set(),
    "dpo": {"beta", "loss", "sft_weight"},
    "distill": {"teacher", "temperature", "divergence", "sft_weight"},
}


class ObjectiveSettings(Section):
    """What the model learns to do."""

    type: Literal["next_token", "dpo", "distill"] = "next_token"
    """next_token lowers the cross-entropy of the targets. dpo learns from pairs of a chosen and a rejected answer.
    distill learns a teacher's probabilities."""
    beta: PositiveFloat = 0.1
    """For dpo: the higher it is, the closer the model stays to its start."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """For dpo."""
    teacher: Annotated[str, Field(min_length=1)] | None = None
    """For distill: a Hugging Face name or folder, or a run."""
    temperature: PositiveFloat = 1.0
    """For distill: divides both models' logits."""
    divergence: Literal["forward_kl", "reverse_kl"] = "forward_kl"
    """For distill: forward_kl weighs by the teacher's probabilities, and reverse_kl by the student's."""
    sft_weight: NonNegativeFloat = 0.0
    """For dpo and distill: adds this multiple of the cross-entropy, per target, of the chosen or given answers."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if idle := sorted(self.model_dump(exclude_defaults=True).keys() - {"type", *_KEYS[self.type]}):
            kinds = " or ".join(kind for kind, keys in _KEYS.items() if idle[0] in keys)
            raise ValueError(f"{idle[0]} does nothing for type {self.type}. Remove it, or set type to {kinds}")
        if self.type == "distill" and not self.teacher:
            raise ValueError("type distill needs a teacher")
        return self
