"""The family of the second tier. Whatever needs torch is imported when it is asked for."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ..errors import ModelError
from ..families.base.decoder import Continuation, DecoderFamily
from ..huggingface.files import adapter_config, raw_config
from ..huggingface.remote_code import AUTO_CLASSES
from ..huggingface.weight_map import WeightMap
from ..lazy import Device, Dtype, PreTrainedConfig, PreTrainedModel, torch
from ..lora import LinearLayer, check_targets
from ..parameters.tensors import TensorSpecs
from . import config

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

    from ..description import ModelDescription
    from ..export import Export
    from ..modules.specs import BuildOptions
    from ..parameters.pieces import WeightSource
    from ..settings import ModelSettings
    from .anatomy import Decoder
    from .costs import MeasuredBlock
    from .weights import LoadedWeights

type Noise = Literal["trained", "none", "published"] | Mapping[str, float]
"""The dropout that a run asks for; none at all; all that the model's config has; or these rates."""

_DROPOUTS = ("hidden_dropout", "attention_dropout")
_TABLES = {"embedding.weight", "output.weight"}
_USED_KEYS = {
    *("architecture", "from_pretrained", "transformers_config", "frozen", "lora", "vocab_size", *_DROPOUTS),
    # These are the pretrained model's, and are checked against it.
    *("num_layers", "hidden_size", "num_attention_heads", "kv_channels", "share_embeddings_and_output_weights"),
}


class TransformersFamily(DecoderFamily):
    """Any causal decoder that transformers has a class for, or that brings one along."""

    registry: ClassVar[dict[str, Any]] = {}
    name = "transformers"
    whole_because = "architecture transformers, which runs transformers' own module whole on each rank"
    fits_whole_models = False  # They would skip whatever it does after its output layer.
    exports = True

    def check(self) -> None:
        settings = self.settings
        if not (settings.from_pretrained and settings.transformers_config):
            raise ValueError("architecture transformers takes its model from from_pretrained. Give that, and no sizes")
        for key, field in type(settings).model_fields.items():
            if key not in _USED_KEYS and getattr(settings, key) != field.default:
                raise ValueError(f"{key} does nothing for architecture transformers. Remove it")

    @cached_property
    def _values(self) -> dict[str, Any]:
        return json.loads(str(self.settings.transformers_config))

    def _classes(self) -> tuple[PreTrainedConfig, Any]:
        return config.load_classes(str(self.settings.transformers_config), str(self.settings.from_pretrained))

    @property
    def remote_code(self) -> list[str]:
        return [str(name) for key, name in self._values.get("auto_map", {}).items() if key in AUTO_CLASSES]

    @property
    def tier(self) -> list[str]:
        why = self.settings.native_objection(self._classes()[0]) or "as model.language.architecture asks"
        lines = [f"transformers, without tp, cp, ep or pp: {why}"]
        if not self.remote_code and "auto_map" in raw_config(str(self.settings.from_pretrained)):
            lines.append(f"transformers has a class for {self._values['model_type']}, so the auto_map is not used")
        return lines

    def check_length(self, seq_length: int) -> None:
        text = self._skeleton.model.config.get_text_config()
        most, why = config.longest_sample(text, self._skeleton.first_position) or (seq_length, "")
        if seq_length > most:
            raise ModelError(
                f"data.seq_length is {seq_length:,}, but {self._skeleton.name} takes at most {most:,} tokens. "
                f"Beyond those, {why}."
            )

    @property
    def dropouts(self) -> dict[str, float]:
        return {key: rate for key in _DROPOUTS if (rate := getattr(self.settings, key))}

    def construct(self, description: "ModelDescription", dtype: Dtype, noise: Noise = "trained") -> "Decoder":
        """Builds the model without weights."""
        from .anatomy import Decoder

        values, model_class = self._classes()
        text = values.get_text_config()
        config.set_vocab_size(text, description.vocab_size)
        if lacking := [key for key in self.dropouts if not config.dropout_keys(text, key)]:
            raise ModelError(f"model.language.{lacking[0]} does nothing, because {model_class.__name__} has none.")
        if noise != "published":
            config.set_noise(values, self.dropouts if noise == "trained" else {} if noise == "none" else noise)
        return Decoder(model_class, values, dtype, untie=description.own_output_layer)

    @cached_property
    def _skeleton(self) -> "Decoder":
        from .anatomy import Decoder

        values, model_class = self._classes()
        return Decoder(model_class, values, torch.float32)

    @cached_property
    def blocks(self) -> Sequence["MeasuredBlock"]:
        from .costs import measured_blocks

        return measured_blocks(self._skeleton, self.settings)

    @property
    def sublayers(self) -> Sequence["MeasuredBlock"]:
        return self.blocks

    @cached_property
    def outer_parameters(self) -> int:
        model, keys = self._skeleton.model, self._skeleton.keys
        others = (model.get_parameter(keys[name]) for name in keys.keys() - _TABLES)
        return sum(each.numel() for each in others) - sum(block.size for block in self.blocks)

    def split_sizes(self) -> dict[str, int]:
        return {"model.language's one module": 1}

    @property
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        return self._skeleton.linear_layers

    @property
    def weight_map(self) -> WeightMap:
        return WeightMap({})  # transformers itself maps the files' keys.

    def build(
        self, description: "ModelDescription", groups: "ProcessGroupCollection", options: "BuildOptions", device: Device
    ) -> list[Any]:
        from .modeling import TransformersModel

        return [TransformersModel(self, description, groups, options, device)]

    def add_adapters(self, chunk: Any, specs: TensorSpecs, new_tokens: tuple[int, ...]) -> TensorSpecs:
        from ..lora.plain import add_plain_adapters
        from .token_rows import add_token_rows

        assert self.settings.lora
        check_targets(self.linear_layers, self.settings.lora)  # For remote code, this is the first chance.
        chunk.requires_grad_(False)
        specs = add_plain_adapters(chunk, specs, self.settings)
        return {**specs, **add_token_rows(chunk, new_tokens)} if new_tokens else specs

    def pretrained_weights(self, model: "ModelSettings", initial: "WeightSource") -> "WeightSource":
        self.settings.check_pretrained("model.language")
        return self._loaded()

    def _loaded(self) -> "LoadedWeights":
        from .weights import LoadedWeights

        return LoadedWeights(self._skeleton, str(self.settings.from_pretrained))

    def pretrained_rows(self) -> int:
        if adapter_config(str(self.settings.from_pretrained)):
            return len(self._loaded().whole("embedding.weight"))
        return self._skeleton.model.config.get_text_config().vocab_size

    def has_own_output_layer(self) -> bool:
        return self._skeleton.is_tied and not torch.equal(*map(self._loaded().whole, _TABLES))

    @cached_property
    def buffer_names(self) -> Collection[str]:
        return [f"language.{key}" for key in self._skeleton.buffer_keys]

    def describe_passes(self, chunk: Any) -> str:
        return chunk.describe()

    def generation(self, chunk: Any) -> Continuation:
        from .generation import TransformersGeneration

        return TransformersGeneration(chunk.unfused, chunk.caching)

    def save(self, export: "Export", folder: Path) -> list[str]:
        from .export import save

        save(self.construct(export.description, export.dtype, noise="published"), export, folder)
        trust = ", under trust_remote_code=True" if self.remote_code else ""
        return [f"{folder.name}: load it with AutoModelForCausalLM and AutoTokenizer{trust}."]

    def joined_class(self) -> tuple[type[PreTrainedModel], dict[str, object]]:
        from ..standalone.any_decoder import JoinedDecoderForCausalLM

        if self.remote_code:
            raise ModelError("its language model has code of its own")
        return JoinedDecoderForCausalLM, {"blocks": self._skeleton.path_of(self._skeleton.blocks)}

    def skeleton(self, source: str) -> PreTrainedModel:
        return self._skeleton.model

    def module_paths(self, skeleton: PreTrainedModel, layers: Collection[str]) -> dict[str, str]:
        return {layer: self._skeleton.table_paths.get(layer, layer) for layer in layers}
