"""Writes logical weights as a folder that transformers loads."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.initialization import no_init_weights

from .description import ModelDescription
from .errors import ModelError
from .families.base.towers import PublishedEncoder, TowerWithProjector
from .families.base.user_code import is_class_name
from .families.base.whole import ExportParts, WholeFamily
from .huggingface import saved_folder
from .huggingface.files import NO_CLASS_FILE
from .huggingface.filling import fill_model
from .huggingface.module_folders import (
    CONFIG_KEY,
    OWN_CLASS,
    PROJECTOR_FILE,
    RecordedEncoder,
    RecordedLanguage,
    buffers_file,
)
from .huggingface.typed_parts import leave_special_tokens_to_template
from .huggingface.untrained import carry_untrained
from .huggingface.weight_map import WeightMap
from .joined_export import JoinedExport
from .lora import is_adapter
from .lora.merge import StoredWeights
from .parameters.buffers import Buffers, buffers_below
from .settings import EncoderSettings
from .standalone.clock import FrameSampler

_NEW_STAGE = "To train on from these weights, name their run in checkpoint.pretrained_checkpoint."


@dataclass(frozen=True)
class Export:
    """A trained model on its way to a Hugging Face folder."""

    description: ModelDescription
    names: Collection[str]
    """The names of all logical parameters."""
    read: Callable[[str], Tensor]
    """Returns a whole logical parameter by its name."""
    tokenizer: PreTrainedTokenizerFast
    stop_ids: Collection[int]
    """The tokens at which generation ends."""
    dtype: torch.dtype = torch.float32
    buffers: Buffers = field(default_factory=dict)
    """Those of the user's own classes. They keep their types."""
    seed: int = 0
    """The run's, under which those classes were built."""
    has_videos: bool = False
    """Whether the run's data had any."""
    origins: Sequence[str] = ()
    """Where the pretrained language model may be, if its `from_pretrained` is a copy without weights."""

    def write(self, folder: Path, *, as_base: bool = False) -> list[str]:
        """Writes the folder, and returns notes for the user: which class loads what, and what had to change.

        `as_base` is for an adapter's base. If that has a folder for the language model, the adapter must fit both.
        """
        notes = self.merged()._write(folder, as_base)  # Nothing after this step knows of LoRA.
        saved_folder.follow_umask(folder)
        return notes + self._stored.rounding_notes(self.dtype)

    def without_adapters(self) -> Self:
        return replace(self, names=[name for name in self.names if not is_adapter(name)])

    def merged(self) -> Self:
        """Returns the model with each of LoRA's adapters added into its layer's weight."""
        return replace(self.without_adapters(), read=self._stored.merged)

    @property
    def _stored(self) -> StoredWeights:
        return StoredWeights(self.description.settings, self.description.new_tokens, self.names, self.read)

    def _write(self, folder: Path, as_base: bool) -> list[str]:
        encoders = self.description.settings.encoders
        if not encoders:
            return self._write_language(folder) + self._carry_untrained(folder)
        whole, first = self._whole_family(), next(iter(encoders))
        if whole and not whole.keeps_module_folders(encoders[first]):
            return self._write_whole(whole, first, folder)
        notes = self._write_language(folder / "language")
        untrained = self._carry_untrained(folder / "language")
        notes += [note for name in encoders for note in self._write_encoder(name, folder / name)]
        if whole and not as_base:
            return self._write_whole(whole, first, folder)
        try:
            if not self.description.settings.language.family.exports:
                raise ModelError("transformers has no class for its language model")
            return self._joined().write(folder) + untrained
        except ModelError as error:
            cause = f"It is not one model, because {error}. Each module has a folder of its own."
            names = ", ".join(["language", *encoders])
            (folder / NO_CLASS_FILE).write_text(
                f"{cause} Name each in its module's from_pretrained: {names}.\n", "utf-8"
            )
            return [cause, *notes, *untrained]

    def write_processor(self, folder: Path, *, joined: bool = False) -> list[str]:
        """Writes the processor of a whole model, or else the tokenizer, and returns notes for the user."""
        if joined:
            self._joined().write_processor(folder)
        elif whole := self._whole_family():
            return self._write_whole_processor(whole, self._parts(whole), folder)
        else:
            self.tokenizer.save_pretrained(folder)
            saved_folder.pin_tokenizer(folder, self.tokenizer)
        return []

    def _carry_untrained(self, folder: Path) -> list[str]:
        language = self.description.settings.language
        return carry_untrained(language, [*self.origins, str(language.from_pretrained)], folder)

    def _joined(self) -> JoinedExport:
        return JoinedExport(self.description.settings, self.tokenizer, self.buffers, self.seed)

    def _write_whole_processor(self, whole: type[WholeFamily], parts: ExportParts, folder: Path) -> list[str]:
        parts.processor.save_pretrained(folder)
        saved_folder.pin_tokenizer(folder, parts.processor.tokenizer)
        [encoder] = self.description.settings.encoders.values()
        if whole.takes_videos or not (self.has_videos or encoder.video_processor):
            return []
        return self._joined().add_videos(folder, parts)

    def _parts(self, whole: type[WholeFamily]) -> ExportParts:
        [encoder] = self.description.settings.encoders.values()
        parts = whole.export_parts(self._text_config(whole.own_text_config), encoder, self.tokenizer)
        parts.notes.extend(leave_special_tokens_to_template(parts.processor.tokenizer))
        return parts

    def _whole_family(self) -> type[WholeFamily] | None:
        language, encoders = self.description.settings.language, list(self.description.settings.encoders.values())
        if not (language.family.exports and language.family.fits_whole_models) or len(encoders) != 1:
            return None
        wholes, tokens = WholeFamily.registry.values(), self.tokenizer.get_added_vocab()
        return next((whole for whole in wholes if whole.can_export(language, encoders[0], tokens)), None)

    def _write_language(self, folder: Path) -> list[str]:
        language = self.description.settings.language
        self.tokenizer.save_pretrained(folder)
        if language.family.exports:
            notes = language.family.save(self, folder)
        else:
            self._save_under_our_names("language.", folder / "model.safetensors")
            kind = language.architecture
            if language.num_experts:
                kind += f" with experts and moe_router_topk {language.moe_router_topk}"
            cause = f"no class in transformers computes this model ({kind}), so the names are our own."
            (folder / NO_CLASS_FILE).write_text(f"{cause} {_NEW_STAGE}\n")
            notes = [f"{folder.name}: {cause}"]
        saved_folder.pin_tokenizer(folder, self.tokenizer)
        return notes

    def save_mapped_language(self, folder: Path) -> list[str]:
        """Saves a native language model alone, by its family's `weight_map`, and returns notes for the user."""
        language, encoders = self.description.settings.language, self.description.settings.encoders.values()
        config = self._text_config()
        notes = [f"{folder.name}: load it with AutoModelForCausalLM and AutoTokenizer."]
        if language.mrope_sections and any(encoder.family.media_class.mrope for encoder in encoders):
            recorded = RecordedLanguage(architecture=language.architecture, mrope_section=language.mrope_sections)
            setattr(config, CONFIG_KEY, recorded.model_dump())
            notes.append(f"{folder.name}: that class does not give media the M-RoPE positions of training.")
        maps = {"language": language.family.weight_map}
        self._save(lambda: transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False), maps, folder)
        return notes

    def _write_encoder(self, name: str, folder: Path) -> list[str]:
        settings = self.description.settings.encoders[name]
        family, width = settings.family, self.description.settings.language.hidden_size
        recorded = _processor_options(settings)
        if not isinstance(family, PublishedEncoder):
            folder.mkdir()
            self._save_under_our_names(f"{name}.tower.", folder / "model.safetensors")
            saved_folder.write_json(folder / "config.json", {"model_type": OWN_CLASS})
            notes = [f"{name}: model.safetensors has the parameters of {settings.type.rpartition(':')[2]}."]
        elif isinstance(family, TowerWithProjector) and family.uses_own_projector:
            model = self._save(lambda: family.build_with_projector(width), {name: family.weight_map}, folder)
            notes = [f"{name}: load it with {type(model).__name__}, which holds the projector."]
        else:
            tower = replace(self, names=[each for each in self.names if not each.startswith(f"{name}.projector.")])
            model = tower._save(family.build_exported, {name: family.weight_map}, folder)
            recorded |= settings.model_dump(include={"num_layers", "feature_layer", "keep_class_token"})
            if not family.model_types:  # Its config is that of another family.
                recorded["type"] = family.name
            notes = [f"{name}: load it with {type(model).__name__}."]
        media = family.load_media()
        for processor in (media.processor, media.video_processor):
            if processor and not isinstance(processor, FrameSampler):
                processor.save_pretrained(folder)
        if not settings.tower_holds_projector:
            notes.append(self._write_projector(name, folder))
        if not (settings.tower_holds_projector or is_class_name(settings.projector.type)):
            recorded["projector"] = settings.projector.model_dump(include={"type", "pool", "bias"})
        record = RecordedEncoder.model_validate(recorded).model_dump(exclude_none=True)
        saved_folder.add_to_config(folder, out_hidden_size=width, **{CONFIG_KEY: record})
        return notes

    def _write_projector(self, name: str, folder: Path) -> str:
        settings = self.description.settings.encoders[name]
        self._save_under_our_names(f"{name}.projector.", folder / PROJECTOR_FILE)
        note, pool = f"{name}: its projector is in {PROJECTOR_FILE}.", settings.projector.pool
        if pool == 1:
            return note
        joined = f"{pool} x {pool} patches, row by row," if settings.modality == "image" else f"{pool} frames"
        return f"{note} It takes {joined} side by side."

    def _write_whole(self, whole: type[WholeFamily], name: str, folder: Path) -> list[str]:
        language, encoder = self.description.settings.language, self.description.settings.encoders[name]
        parts = self._parts(whole)
        if options := _processor_options(encoder):
            setattr(parts.config.vision_config, CONFIG_KEY, options)
        tower_map = replace(encoder.family.weight_map, outside=whole.projector_keys)
        maps = {"language": language.family.weight_map, name: tower_map}
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(parts.config)]
        self._save(lambda: model_class(parts.config), maps, folder, whole.save)
        notes = parts.notes + self._write_whole_processor(whole, parts, folder) + self._carry_untrained(folder)
        return [f"{folder.name}: load it with {model_class.__name__} and AutoProcessor.", *notes]

    def _text_config(self, as_part: bool = False) -> PreTrainedConfig:
        description, language = self.description, self.description.settings.language
        trained = {
            "max_position_embeddings": max(language.max_position_embeddings or 0, description.seq_length),
            "share_embeddings_and_output_weights": description.tied_embeddings,
        }
        family = language.model_copy(update=trained).native
        return (family.text_config if as_part else family.config)(
            vocab_size=description.vocab_size,
            **{key: getattr(self.tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
        )

    @torch.no_grad()
    def _save(
        self,
        build: Callable[[], PreTrainedModel],
        maps: Mapping[str, WeightMap],
        folder: Path,
        save: Callable[[PreTrainedModel, dict[str, Tensor], Path], None] = WholeFamily.save,
    ) -> PreTrainedModel:
        """Builds a transformers model, fills it with the modules that `maps` names, and saves it."""
        with no_init_weights():
            model = build()
        model.to(self.dtype).tie_weights()
        save(model, fill_model(model, maps, self.names, self.read), folder)
        saved_folder.use_published_keys(folder)
        if model.can_generate():
            source = self.description.settings.language.from_pretrained
            saved_folder.set_generation_defaults(folder, self.stop_ids, source, self.tokenizer)
        return model

    def _save_under_our_names(self, prefix: str, path: Path) -> None:
        weights = {name.removeprefix(prefix): self.read(name) for name in self.names if name.startswith(prefix)}
        state = {name: values.to(self.dtype) for name, values in weights.items()}
        others: dict[str, Tensor] = {}
        for name, (values, persistent) in buffers_below(self.buffers, prefix.removesuffix(".")).items():
            (state if persistent else others)[name] = values.to_dense().contiguous()
        save_file(state, path)
        if others:  # `load_state_dict` would refuse them.
            save_file(others, path.with_name(buffers_file(path.name)))


def _processor_options(encoder: EncoderSettings) -> dict[str, object]:
    return {key: given for key, given in encoder.model_dump(include={"processor", "video_processor"}).items() if given}
