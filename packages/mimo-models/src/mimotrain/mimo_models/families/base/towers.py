"""The kinds of encoder: by whether transformers has a class for it, and by how it runs."""

from abc import abstractmethod
from functools import partial
from typing import ClassVar, cast

from ...huggingface.weight_map import KeyFinder
from ...lazy import Module, PreTrainedConfig, PreTrainedModel, Tensor, transformers
from ...lora import LinearLayer
from ...parameters.tensors import Shape
from .encoder import EncoderFamily
from .media import Inputs


class PublishedEncoder(EncoderFamily):
    """Any but the user's own: a stem followed by blocks, which can start from a pretrained model and export as one."""

    @classmethod
    @abstractmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        """Returns the settings that a transformers config stands for."""

    @abstractmethod
    def config(self) -> PreTrainedConfig:
        """Returns transformers' config for this encoder, which ends at the feature layer."""

    def build_exported(self) -> PreTrainedModel:
        """Returns the transformers model that an export of this encoder alone is saved as."""
        return transformers.AutoModel.from_config(self.config(), trust_remote_code=False)

    @abstractmethod
    def standalone_tower(self, width: int) -> partial:
        """Returns what builds the tower of a joined export, for a language model of `width`. All arguments are by name.

        That module holds `build_exported`'s as `network`, and turns inputs and lengths into what the projector takes.
        """

    @property
    def has_final_norm(self) -> bool:
        """Whether a norm follows the feature layer. transformers' last hidden state has one, and the others do not."""
        return self.settings.used_layers == self.settings.num_layers

    @property
    def block_layers(self) -> dict[str, Shape]:
        """The outputs and inputs of each linear layer of a block, by its logical name there."""
        return self.block.linear_layers

    @property
    def linear_layers(self) -> dict[str, LinearLayer]:
        weight_map, in_block = self.weight_map, {}
        for name, shape in self.block_layers.items():
            key = weight_map.spellings(weight_map.keys[f"layers.*.{name}.weight"])[-1]  # The newest.
            in_block[name] = LinearLayer(key.split(".")[-2], shape)
        blocks = range(self.settings.used_layers)
        return {f"layers.{index}.{name}": layer for index in blocks for name, layer in in_block.items()}

    @abstractmethod
    def stem_flops(self, positions: int) -> int:
        """Returns the part of `flops` that precedes the blocks."""

    @abstractmethod
    def stem_parameters(self) -> tuple[int, int]:
        """Returns the part of `parameters` that precedes the blocks."""

    def flops(self, positions: int) -> float:
        return self.stem_flops(positions) + self.settings.used_layers * self.block_flops(positions, positions**2)

    def parameters(self, tp: int) -> tuple[float, float]:
        stem, fixed = self.stem_parameters()
        final_norm = 2 * self.settings.hidden_size if self.has_final_norm else 0
        return stem + self.settings.used_layers * self.block.parameters(self.slices(tp))[0] + final_norm, fixed


class MegatronTower(PublishedEncoder):
    """Runs on megatron-core's blocks, which tp and pp can split. Every unit has `positions` tokens."""

    @abstractmethod
    def build_stem(self) -> Module:
        """Returns a module from the inputs to [units, positions, width]."""

    @abstractmethod
    def pool(self, hidden: Tensor) -> Tensor:
        """Turns the feature layer's [units, positions, width] into [units, placeholders, feature_size]."""

    def slices(self, tp: int) -> int:
        return tp


class ReplicatedTower(EncoderFamily):
    """A plain torch module, which every one of its ranks holds whole."""

    @abstractmethod
    def build_tower(self) -> Module:
        """Returns the encoder as a torch module. Its parameters are set afterwards."""

    @abstractmethod
    def encode(self, tower: Module, inputs: Inputs, lengths: list[int]) -> Tensor:
        """Returns [sum(lengths), feature_size]. Floating-point inputs are on the device, and the others on the host."""

    def logical_names(self, tower: Module) -> dict[str, str]:
        """Returns the logical name of each of the tower's parameters, without the encoder's name."""
        finder = KeyFinder(self.weight_map, dict(tower.named_parameters()))
        return {key: finder.name_of(key) for key, _ in tower.named_parameters()}


class EncoderWithProjector(EncoderFamily):
    """An encoder that brings a kind of projector. A config may choose another in its place."""

    projector_type: ClassVar[str]
    """What a config calls that projector."""

    @property
    def uses_own_projector(self) -> bool:
        return self.settings.projector.type == self.projector_type

    @abstractmethod
    def standalone_projector(self, width: int) -> partial | None:
        """Returns what builds it in a joined export, for a language model of `width`. None if the tower holds it."""

    def build_projector(self, width: int) -> Module:
        """Returns the projector, which tp does not split. Its parameters' names are the logical ones."""
        return cast(partial, self.standalone_projector(width))()


class TowerWithProjector(EncoderWithProjector, ReplicatedTower):
    """A tower whose class in transformers ends in its projector."""

    def standalone_projector(self, width: int) -> None:
        return None

    @abstractmethod
    def build_projector(self, width: int) -> Module: ...

    @abstractmethod
    def build_with_projector(self, width: int) -> Module:
        """Returns the transformers model that an export of the tower with this projector is saved as."""
