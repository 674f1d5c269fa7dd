"""Writes LoRA's adapters as a folder that peft loads."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import transformers
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ModelError
from ..export import Export
from ..families.base.whole import WholeFamily
from ..huggingface import saved_folder
from ..huggingface.files import adapter_config, is_joined
from ..huggingface.weight_map import KeyFinder
from . import LORA_A, LORA_B, LORA_ROWS

_PEFT_PREFIX = "base_model.model."


def write_adapter(model: Export, folder: Path, source: str | None, final_folder: Path) -> list[str]:
    """Writes the folder, which is later moved to `final_folder`, and returns notes for the user.

    `source` names the pretrained model, if every module started from it. The adapters are for that model if they and
    the trained parts of its encoder are all that differs. Otherwise their base is written too.
    """
    settings = model.description.settings
    lora, language = settings.language.lora, settings.language
    if not (lora and language.family.exports):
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
        base, source, trained = language.family.skeleton(str(folder / inner)), str(final_folder / inner), {}
        notes.insert(0, f"No pretrained model has the weights that the adapters go with, so they are in {inner}.")

    weights, targets = dict(trained), []
    paths = language.family.module_paths(base, [*language.adapted_layers, "embedding", "output"])
    for layer in language.adapted_layers:
        targets.append(paths[layer])
        for ours, theirs in ((LORA_A, "lora_A"), (LORA_B, "lora_B")):
            weights[f"{targets[-1]}.{theirs}.weight"] = model.read(f"language.{layer}{ours}")
    token_rows = {}
    for table in ("embedding", "output"):
        if (name := f"language.{table}{LORA_ROWS}") in model.names:
            module = paths[table]
            weights[f"{module}.token_adapter.trainable_tokens_delta"] = model.read(name)
            token_rows[module] = model.description.new_tokens
    save_file(
        {_PEFT_PREFIX + key: x.to(model.dtype) for key, x in weights.items()}, folder / "adapter_model.safetensors"
    )
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": None if hasattr(base.config, "vision_config") else "CAUSAL_LM",
        "auto_mapping": {"base_model_class": type(base).__name__, "parent_library": "transformers"},
        "base_model_name_or_path": source,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": targets,
        "modules_to_save": _outermost({key.rpartition(".")[0] for key in trained}) or None,
    }
    if any(language.family.linear_layers[layer].transposed for layer in language.adapted_layers):
        config["fan_in_fan_out"] = True
    if joined:  # Then peft takes AutoModelForCausalLM.
        del config["auto_mapping"]
    if token_rows:  # Older versions of peft do not know the key.
        config["trainable_token_indices"] = token_rows
    saved_folder.write_json(folder / "adapter_config.json", config)
    if joined or not notes:
        notes += model.write_processor(folder, joined=joined)
    saved_folder.follow_umask(folder)
    if not joined:  # No server knows that class, with or without an adapter.
        notes += _serving_notes(config)
    kind = "joined model" if joined else type(base).__name__
    return [f"{folder.name}: load it with peft's PeftModel, on the {kind} in {source}.", *notes]


def _outermost(modules: Collection[str]) -> list[str]:
    return sorted(each for each in modules if not any(each.startswith(f"{other}.") for other in modules))


def _serving_notes(config: Mapping[str, object]) -> Iterator[str]:
    merge = "To serve the model there, export it without --adapter"
    if config["modules_to_save"]:
        yield (
            "vLLM refuses an adapter with modules_to_save, which holds what was trained of the encoder and its "
            f"projector. {merge}, or train with both frozen."
        )
    if "trainable_token_indices" in config:
        yield f"vLLM refuses an adapter with trainable_token_indices, which holds the new tokens' rows. {merge}."


def _is_unchanged(model: Export) -> bool:
    """Tells whether the settings are those of the pretrained model, also where they may depart from them."""
    settings = model.description.settings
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
            if not (encoder.projector.frozen if in_projector else encoder.frozen):
                if not (key := finder.key_of(own_name)):
                    return None
                # A module is replaced with all that it holds, and only a projector is sure to have trained whole.
                if not in_projector and any(base.get_submodule(key.rpartition(".")[0]).children()):
                    return None
                weights[key] = model.read(logical)
    return weights
