"""Writes LoRA's adapters as a folder that peft loads."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ModelError
from ..export import Export
from ..families.base.towers import PublishedEncoder
from ..families.base.whole import WholeFamily
from ..huggingface import saved_folder
from ..huggingface.files import ENCODER_ADAPTERS, adapter_config, is_joined
from ..huggingface.weight_map import KeyFinder
from ..settings import EncoderSettings, ModelSettings
from . import LORA_A, LORA_B, LORA_ROWS, LoraSettings

_PEFT_PREFIX = "base_model.model."

type Paths = Mapping[str, Mapping[str, str]]
"""For each module with adapters: where the base has each adapted layer, by that layer's logical name."""


def write_adapter(model: Export, folder: Path, source: str | None, final_folder: Path) -> list[str]:
    """Writes the folder, which is later moved to `final_folder`, and returns notes for the user.

    `source` names the pretrained model, if every module started from it. The adapters are for that model if they and
    the trained parts of its encoder are all that differs. Otherwise their base is written too.
    """
    settings, language = model.description.settings, model.description.settings.language
    adapted = {name: encoder for name, encoder in settings.encoders.items() if encoder.lora}
    if not ((language.lora or adapted) and language.family.exports):
        raise ModelError("transformers has no class for this model, and so peft cannot hold its adapters.")
    folder.mkdir(parents=True)
    base = language.family.skeleton(str(language.from_pretrained)) if source else None
    trained = (
        _trained_modules(model, base) if base and _is_unchanged(model) and not adapter_config(str(source)) else None
    )
    notes, joined = [], False
    if base is None or trained is None:
        notes = model.without_adapters().write(folder / "base", as_base=True)
        joined = is_joined(str(folder / "base"))
        inner = "base" if (folder / "base/config.json").exists() else "base/language"
        if adapted and inner != "base":
            raise ModelError(f"peft cannot hold the adapters of {min(adapted)}. {notes[0]} Export without --adapter.")
        base, source, trained = language.family.skeleton(str(folder / inner)), str(final_folder / inner), {}
        notes.insert(0, f"No pretrained model has the weights that the adapters go with, so they are in {inner}.")

    paths = {"language": language.family.module_paths(base, language.adapted_layers)} if language.lora else {}
    for name, encoder in adapted.items():
        if joined:
            own = _write_tower_adapter(model, name, folder / ENCODER_ADAPTERS / name, f"{source}/{name}")
            holder = f"encoders.{list(settings.encoders).index(name)}.tower.network"
            paths[name] = {layer: f"{holder}.{path}" for layer, path in own.items()}
        else:
            paths[name] = _tower_paths(encoder, base)
    config: dict[str, object] = {
        "task_type": None if hasattr(base.config, "vision_config") else "CAUSAL_LM",
        "base_model_name_or_path": source,
        "modules_to_save": _outermost({key.rpartition(".")[0] for key in trained}) or None,
    }
    if not joined:  # Otherwise peft takes AutoModelForCausalLM.
        config["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": "transformers"}
    if any(language.linear_layers[layer].transposed for layer in language.adapted_layers):
        config["fan_in_fan_out"] = True
    if rows := _token_rows(model, base):  # Older versions of peft do not know the key.
        config["trainable_token_indices"] = dict.fromkeys(rows, model.description.new_tokens)
        trained |= {f"{path}.token_adapter.trainable_tokens_delta": values for path, values in rows.items()}
    _write_files(model, folder, paths, config, trained)
    if joined or not notes:
        notes += model.write_processor(folder, joined=joined)
    saved_folder.follow_umask(folder)
    notes += _dropout_notes(_loras(settings, paths))
    if not joined:  # No server knows that class, with or without an adapter.
        notes += _serving_notes(config, adapted)
    kind = "joined model" if joined else type(base).__name__
    return [f"{folder.name}: load it with peft's PeftModel, on the {kind} in {source}.", *notes]


def _write_files(
    model: Export, folder: Path, paths: Paths, config: Mapping[str, object], others: Mapping[str, Tensor]
) -> None:
    """Writes the adapters with `others`, and their settings with `config`. peft's defaults are the first module's."""
    loras, weights = _loras(model.description.settings, paths), dict(others)
    first, ranks, alphas = next(iter(loras.values())), {}, {}
    for name, lora in loras.items():
        for layer, path in paths[name].items():
            for ours, theirs in ((LORA_A, "lora_A"), (LORA_B, "lora_B")):
                weights[f"{path}.{theirs}.weight"] = model.read(f"{name}.{layer}{ours}")
            if (lora.rank, lora.scale) != (first.rank, first.scale):
                ranks[path], alphas[path] = lora.rank, lora.scale * lora.rank
    own = {
        "peft_type": "LORA",
        "r": first.rank,
        "lora_alpha": first.scale * first.rank,
        "lora_dropout": first.dropout,
        "target_modules": [path for layers in paths.values() for path in layers.values()],
    }
    if ranks:
        own |= {"rank_pattern": ranks, "alpha_pattern": alphas}
    save_file(
        {_PEFT_PREFIX + key: x.to(model.dtype) for key, x in weights.items()}, folder / "adapter_model.safetensors"
    )
    saved_folder.write_json(folder / "adapter_config.json", {**own, **config})


def _loras(settings: ModelSettings, modules: Collection[str]) -> dict[str, LoraSettings]:
    return {name: lora for name in modules if (lora := settings.module(name).lora)}


def _tower_paths(encoder: EncoderSettings, holder: torch.nn.Module) -> dict[str, str]:
    """Returns where `holder`, which is the tower or a whole model, has each of the tower's adapted layers."""
    finder = KeyFinder(encoder.family.weight_map, holder.state_dict())
    return {layer: str(finder.key_of(f"{layer}.weight")).removesuffix(".weight") for layer in encoder.adapted_layers}


def _write_tower_adapter(model: Export, name: str, folder: Path, base: str) -> dict[str, str]:
    """Writes an encoder's adapters for its own folder in a joined model, and returns their layers' paths there."""
    encoder = model.description.settings.encoders[name]
    family = encoder.family
    assert isinstance(family, PublishedEncoder)
    with torch.device("meta"):
        paths = _tower_paths(encoder, family.build_exported())
    folder.mkdir(parents=True)
    _write_files(model, folder, {name: paths}, {"base_model_name_or_path": base}, {})
    return paths


def _token_rows(model: Export, base: transformers.PreTrainedModel) -> dict[str, Tensor]:
    """Returns the trained rows of the new tokens, by the path of their table."""
    tables = [table for table in ("embedding", "output") if f"language.{table}{LORA_ROWS}" in model.names]
    paths = model.description.settings.language.family.module_paths(base, tables)
    return {paths[table]: model.read(f"language.{table}{LORA_ROWS}") for table in tables}


def _outermost(modules: Collection[str]) -> list[str]:
    return sorted(each for each in modules if not any(each.startswith(f"{other}.") for other in modules))


def _dropout_notes(loras: Mapping[str, LoraSettings]) -> Iterator[str]:
    name, first = next(iter(loras.items()))
    if any(lora.dropout != first.dropout for lora in loras.values()):
        yield f"peft has one lora_dropout for all adapters, which is {name}'s {first.dropout}. Only training uses it."


def _serving_notes(config: Mapping[str, object], adapted_encoders: Collection[str]) -> Iterator[str]:
    merge = "To serve the model there, export it without --adapter"
    if config["modules_to_save"]:
        yield (
            "vLLM refuses an adapter with modules_to_save, which holds what was trained of the encoder and its "
            f"projector. {merge}, or train with both frozen."
        )
    if "trainable_token_indices" in config:
        yield f"vLLM refuses an adapter with trainable_token_indices, which holds the new tokens' rows. {merge}."
    if adapted_encoders:
        yield f"A server may apply only the language model's adapters, and skip the encoder's. {merge}."


def _is_unchanged(model: Export) -> bool:
    """Tells whether the language model's weights are as they began, and all settings are the pretrained model's."""
    settings = model.description.settings
    if settings.language.trains_own_weights:
        return False
    stored = settings.language.stated_by(str(settings.language.from_pretrained))
    if stored["vocab_size"] != model.description.vocab_size:
        return False
    if stored.get("rope_scaling") != settings.language.rope_scaling:
        return False
    if (
        model.description.new_tokens
        and model.description.tied_embeddings != stored["share_embeddings_and_output_weights"]
    ):
        return False  # peft ties the new tokens' rows if the config says so, whatever the weights are.
    for name, encoder in settings.encoders.items():
        theirs = encoder.read_pretrained(str(encoder.from_pretrained))
        usual = {"feature_layer": -1, "keep_class_token": False, "pad_to_square": False}
        if not settings.has_pretrained_projector(name) or any(
            getattr(encoder, k) != theirs.get(k, x) for k, x in usual.items()
        ):
            return False
    return len(settings.encoders) <= settings.language.family.fits_whole_models


def _trained_modules(model: Export, base: transformers.PreTrainedModel) -> dict[str, Tensor] | None:
    """Returns the trained weights of the encoder by their keys, or None if peft cannot replace their modules."""
    weights = {}
    for name, encoder in model.description.settings.encoders.items():
        whole = WholeFamily.registry[base.config.model_type]
        finder = KeyFinder(replace(encoder.family.weight_map, outside=whole.projector_keys), base.state_dict())
        for logical in (each for each in model.names if each.startswith(f"{name}.")):
            own_name = logical.removeprefix(f"{name}.")
            in_projector = own_name.startswith("projector.")
            is_trained = not encoder.projector.frozen if in_projector else encoder.trains_own_weights
            if is_trained:
                if not (key := finder.key_of(own_name)):
                    return None
                # A module is replaced with all that it holds, and only a projector is sure to have trained whole.
                if not in_projector and any(base.get_submodule(key.rpartition(".")[0]).children()):
                    return None
                weights[key] = model.read(logical)
    return weights
