"""Counts the floating-point operations that a model needs, from its settings. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..settings import ModelSettings
from .parameters import adapter_weights


@dataclass(frozen=True)
class Flops:
    """The matrix products of a forward pass, or of forward and backward together."""

    per_token: float
    per_pair: float
    """For each pair of a token and one that it attends to."""
    per_target: float
    tower: Mapping[str, float]
    """By encoder, for one image, tile or window of the usual size."""
    projector: Mapping[str, float]
    """By encoder, for one placeholder."""
    tower_passes: Mapping[str, int] = field(default_factory=dict)
    """By encoder, what the cost in an item's layout, which is that of a forward pass, is multiplied by."""
    windowed: Mapping[int, float] = field(default_factory=dict)
    """By the size of a sliding window, the part of `per_pair` that pairs beyond it do not cost."""

    def encoder(self, name: str, items: Sequence[int]) -> float:
        """Returns an encoder's FLOPs for items with these numbers of placeholders."""
        return len(items) * self.tower[name] + sum(items) * self.projector[name]

    def language(self, length: int, targets: int) -> float:
        """Returns the language model's FLOPs for one sample."""
        unseen = sum((length > window) * _pairs(length - window) * flops for window, flops in self.windowed.items())
        return length * self.per_token + _pairs(length) * self.per_pair - unseen + targets * self.per_target


def _pairs(length: int) -> float:
    return length * (length + 1) / 2


def training_flops(model: ModelSettings, vocab_size: int) -> Flops:
    """Returns the FLOPs of training, which repeats a product for each of its two gradients that is needed."""
    language, width = model.language, model.language.hidden_size
    sublayers, late = language.family.sublayers, language.family.weights_for_targets
    passes = 3 if language.trains_own_weights else 2
    always_thrice = 2 * adapter_weights(language) + sum(each.state_flops for each in sublayers)
    tower, projector, tower_passes = {}, {}, {}
    for name, encoder in model.encoders.items():
        tower_passes[name] = 1 if encoder.frozen else 2 if encoder.lora else 3
        adapters = 3 * 2 * adapter_weights(encoder) * encoder.positions
        tower[name] = tower_passes[name] * encoder.family.flops(encoder.positions) + adapters
        projector_passes = min(2, tower_passes[name]) if encoder.projector.frozen else 3
        projector[name] = projector_passes * 2 * encoder.family.projector_weights(width)
    return Flops(
        per_token=passes * 2 * (sum(each.active_weights for each in sublayers) - late) + 3 * always_thrice,
        per_pair=3 * sum(each.pair_flops for each in sublayers),
        per_target=passes * 2 * (width * vocab_size + late),
        tower=tower,
        projector=projector,
        tower_passes=tower_passes,
        windowed={
            window: 3 * sum(each.pair_flops for each in sublayers if each.reach == window)
            for window in {each.reach for each in sublayers if each.reach}
        },
    )
