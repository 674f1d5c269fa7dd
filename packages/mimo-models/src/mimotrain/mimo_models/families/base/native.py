"""How every native family is built, loaded, run and saved. None of this depends on its blocks."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...huggingface.files import is_joined, read_config
from ...huggingface.weight_map import KeyFinder
from ...lazy import Device, PreTrainedModel, torch, transformers
from ...module_settings import TransformerSettings
from ...parameters.tensors import TensorSpecs
from ...sublayers.base import AnySublayer
from .decoder import Continuation, DecoderFamily
from .whole import WholeFamily

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

    from ...description import ModelDescription
    from ...export import Export
    from ...modules.specs import BuildOptions
    from ...parameters.pieces import WeightSource
    from ...settings import ModelSettings


def transformer_splits(key: str, settings: TransformerSettings, sublayers: Iterable[AnySublayer]) -> dict[str, int]:
    """Returns the sizes that tp splits in a module of our sublayers, which a config has under `key`."""
    sizes = {f"{key}.num_attention_heads": settings.num_attention_heads}
    for sublayer in sublayers:
        sizes |= {f"{key}.{field}": size for field, size in sublayer.split_sizes().items()}
    return sizes | {f"{key}'s key and value width": 2 * settings.kv_heads * settings.head_size}


class NativeTier(DecoderFamily):
    """Whatever needs torch is imported when it is asked for."""

    @property
    def tier(self) -> list[str]:
        return [f"native, as architecture {self.name}"]

    def build(
        self, description: "ModelDescription", groups: "ProcessGroupCollection", options: "BuildOptions", device: Device
    ) -> list[Any]:
        from ...modules.language import LanguageModel

        return [LanguageModel(description, groups, options, index) for index in range(options.chunks)]

    def add_adapters(self, chunk: Any, specs: TensorSpecs, new_tokens: tuple[int, ...]) -> TensorSpecs:
        from ...lora.convert import add_adapters, add_token_rows

        chunk.requires_grad_(False)
        chunk.input_requires_grad = True  # Or a recomputed layer would have no backward pass, even for its adapters.
        specs = add_adapters(chunk, specs, self.settings)
        return {**specs, **add_token_rows(chunk, new_tokens)} if new_tokens else specs

    def pretrained_weights(self, model: "ModelSettings", initial: "WeightSource") -> "WeightSource":
        from ...parameters.pretrained import mapped_weights

        return mapped_weights(model, "language", initial)

    def pretrained_rows(self) -> int:
        from ...parameters.pretrained import mapped_rows

        return mapped_rows(self.settings)

    def has_own_output_layer(self) -> bool:
        from ...huggingface.adapter_weights import weights_differ

        return weights_differ(str(self.settings.from_pretrained), self.weight_map, "embedding.weight", "output.weight")

    def generation(self, chunk: Any) -> Continuation:
        from ...modules.generation import Generation

        return Generation(chunk)

    def save(self, export: "Export", folder: Path) -> list[str]:
        return export.save_mapped_language(folder)

    def joined_class(self) -> tuple[type[PreTrainedModel], dict[str, object]]:
        from ...standalone.modeling import JoinedForCausalLM

        return JoinedForCausalLM, {}

    def skeleton(self, source: str) -> PreTrainedModel:
        # A joined model's language model has the same keys alone.
        config = read_config(f"{source}/language" if is_joined(source) else source)
        with torch.device("meta"):
            if config.model_type in WholeFamily.registry:
                return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)](config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)

    def module_paths(self, skeleton: PreTrainedModel, layers: Collection[str]) -> dict[str, str]:
        finder = KeyFinder(self.weight_map, skeleton.state_dict())
        return {layer: str(finder.key_of(f"{layer}.weight")).removesuffix(".weight") for layer in layers}
