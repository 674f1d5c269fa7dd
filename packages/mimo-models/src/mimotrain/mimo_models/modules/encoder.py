"""What every encoder module has: a projector at its end, and perhaps a cache of features before that."""

import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from ..description import ModelDescription
from ..errors import ModelError
from ..families.base import user_code
from ..families.base.media import Inputs, ItemTensors
from ..families.base.towers import EncoderWithProjector
from ..parameters.buffers import Buffer, Buffers, buffers_below, buffers_of, bytes_of, set_buffers
from ..parameters.plain_modules import hidden_matrices
from ..parameters.seeds import seed_for
from ..parameters.tensors import TensorSpecs, unsplit
from ..preprocessor import Preprocessor
from ..roles import defining_values
from ..settings import EncoderSettings
from ..standalone.projectors import plain_projector
from .feature_cache import FeatureCache

type Repeats = Sequence[tuple[int, int, int]]
"""For each item: a number that all its occurrences in a step share, and how many of those precede and follow it."""


class Encoder(torch.nn.Module, ABC):
    """One pipeline stage of an encoder: media items in, one row of the language model's width per placeholder out."""

    pre_process = post_process = True

    def __init__(self, description: ModelDescription, name: str, groups: ProcessGroupCollection, seed: int) -> None:
        super().__init__()
        self._name, self._seed = name, seed
        self.settings = description.settings.encoders[name]
        self.family, self.pg_collection = self.settings.family, groups
        self.width = description.settings.feature_width(name)
        self.cache: FeatureCache | None = None
        self._kept: dict[int, Tensor] = {}
        """The tower's features of the items that will occur again in this step."""
        self._reused = 0
        self._recorded: deque[Tensor] = deque()
        self._is_recording = False
        self.logical_names: dict[str, str] = {}
        """By their keys here, the logical names of the parameters that are neither split nor fused."""

    def forward(self, inputs: Inputs, lengths: list[int], repeats: Repeats = ()) -> Tensor:
        """Returns [sum(lengths), width], item by item. `inputs` may be on the host.

        With `repeats`, which only a frozen tower may get, it encodes only the first occurrence of each item.
        """
        rows = self._without_repeats(inputs, lengths, repeats) if repeats else self._tower_rows(inputs, lengths)
        features = self.projector(rows)
        if features.shape != (wanted := (sum(lengths), self.width)):
            raise ModelError(f"the projector of {self.settings.type} returned {tuple(features.shape)}, not {wanted}.")
        return features

    def tensor_specs(self) -> TensorSpecs:
        """Declares this stage's tensors."""
        return {
            key: unsplit(name, *self.get_parameter(key).shape, hidden_matrices=hidden_matrices(self, key))
            for key, name in self.logical_names.items()
        }

    def numbered_layers(self) -> list[tuple[int, torch.nn.Module]]:
        """Returns the layers that a pipeline could move to another stage, each with its number in the whole encoder."""
        return []

    def split_items(self, inputs: Inputs, lengths: list[int]) -> Sequence[Inputs | Tensor]:
        """Returns each item's own part of what `forward` takes."""
        return self.family.split_items(inputs, lengths)

    @functools.cached_property
    def _blank(self) -> tuple[ItemTensors, int]:
        return Preprocessor(self.settings).blank

    @property
    def blank_length(self) -> int:
        """The placeholders of `blank_inputs`."""
        return self._blank[1]

    def blank_inputs(self) -> ItemTensors:
        """Returns the inputs of one item without content, for a replica that has no items but must run."""
        return self._blank[0]

    def own_buffers(self) -> dict[str, Buffer]:
        """Returns the buffers of the user's classes on this stage, by their names in the model."""
        found: dict[str, Buffer] = {}
        for name, part in self._users_parts().items():
            found |= buffers_of(part, name)
        return found

    def set_buffers(self, buffers: Buffers) -> None:
        """Takes its own from among a model's buffers."""
        for name, part in self._users_parts().items():
            set_buffers(part, buffers_below(buffers, name), self._device)

    def _users_parts(self) -> dict[str, torch.nn.Module]:
        types = {"tower": self.settings.type, "projector": self.settings.projector.type}
        parts = self.named_children()
        return {f"{self._name}.{key}": part for key, part in parts if user_code.is_class_name(types.get(key, ""))}

    def _seed_of(self, part: str) -> int:
        return seed_for(f"{self._name}.{part}", self._seed)

    def keep_features(self, folder: Path) -> None:
        """Starts to cache features in `folder`. Call this on all tensor-parallel ranks, once the weights are final."""
        # Of the projector, only these change the rows that it takes. The rest must not part two runs' entries.
        projector = {"pool": self.settings.projector.pool, "own": self.settings.tower_holds_projector}
        shape = json.dumps(defining_values(self.settings) | {"projector": projector}, sort_keys=True)
        description = f"{shape} {self.family.code_digest} {self._device.type}"
        weights = [weight for key, weight in self.named_parameters() if not key.startswith("projector.")]
        buffers = [bytes_of(each.values) for each in buffers_below(self.own_buffers(), f"{self._name}.tower").values()]
        self.cache = FeatureCache(folder, description, [*weights, *buffers], self.pg_collection.tp)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Keeps a frozen tower's features from the block, for the calls after it, which must have the same items."""
        self._recorded, self._is_recording = deque(), True
        try:
            yield
        finally:
            self._is_recording = False

    def take_reused(self) -> int:
        """Returns how many placeholders' features training has had without the tower since the last call."""
        reused, self._reused = self._reused, 0
        return reused

    def train(self, mode: bool = True) -> "Encoder":
        super().train(mode)
        for key, part in self.named_children():
            if self.settings.projector.frozen if key == "projector" else self.settings.frozen:
                part.eval()  # What is frozen runs without dropout.
        return self

    def _tower_rows(self, inputs: Inputs, lengths: list[int]) -> Tensor:
        if self._recorded and not self._is_recording:
            return self._recorded.popleft()
        if self.cache:
            items = self.family.split_items(inputs, lengths)
            rows, read = self.cache.features(items, lengths, self._encode, self._device)
            self._reused += read if self.training else 0
        else:
            rows = self._encode(inputs, lengths)
        if self._is_recording:
            self._recorded.append(rows)
        return rows

    def _without_repeats(self, inputs: Inputs, lengths: list[int], repeats: Repeats) -> Tensor:
        """Returns what `_tower_rows` does. Features are kept from an item's first occurrence until its last."""
        first = [place for place, (_, earlier, _) in enumerate(repeats) if not earlier]
        sizes = [lengths[place] for place in first]
        if first and len(first) < len(lengths):
            items = self.family.split_items(inputs, lengths)
            inputs = {key: torch.cat([items[place][key] for place in first]) for key in inputs}
        encoded = iter(self._tower_rows(inputs, sizes).split(sizes) if first else ())
        parts = []
        for item, earlier, later in repeats:
            parts.append(self._kept.pop(item) if earlier else next(encoded))
            if later:  # A view would keep the other items' features too.
                self._kept[item] = parts[-1] if earlier else parts[-1].clone()
        if self.training:
            self._reused += sum(lengths) - sum(sizes)
        return torch.cat(parts)

    def _add_unsplit_projector(self) -> None:
        width = self.width // (1 + self.family.deepstack_levels)
        self.projector = build_projector(self.settings, width, self._seed_of("projector"))
        self.logical_names |= {key: key for key, _ in self.projector.named_parameters("projector")}
        if self.settings.projector.frozen:
            self.projector.requires_grad_(False)

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def _encode(self, inputs: Inputs, lengths: list[int]) -> Tensor:
        """Returns what the projector takes, [sum(lengths), feature size]."""


def build_projector(settings: EncoderSettings, width: int, seed: int) -> torch.nn.Module:
    """Returns a module from the encoder's rows to rows of `width`. Its parameters' names are their logical ones."""
    family, projector = settings.family, settings.projector
    inputs = family.feature_size
    if user_code.is_class_name(projector.type):
        return user_code.construct(projector.type, (inputs, width), projector.options, seed)
    if isinstance(family, EncoderWithProjector) and family.uses_own_projector:
        return family.build_projector(width)
    return plain_projector(projector.type, inputs, width, projector.bias)
