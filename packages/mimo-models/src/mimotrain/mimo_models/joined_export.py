"""Makes one model of an export's folders for each module, with classes that the export carries."""

import base64
import copy
import json
import re
import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from .families.base.towers import EncoderWithProjector, PublishedEncoder
from .families.base.user_code import is_class_name
from .families.base.whole import ExportParts
from .huggingface import saved_folder
from .huggingface.carried_code import CarriedCode
from .huggingface.module_folders import ENCODERS_KEY, JOINED, PART_FILES, RecordedClass, RecordedClasses, buffers_file
from .huggingface.typed_parts import processor_template
from .layers.attention.rotary import mrope_axes
from .parameters.buffers import Buffers, buffers_below
from .parameters.seeds import seed_for
from .settings import ModelSettings
from .standalone import own_classes
from .standalone.decoding import MARKERS
from .standalone.frames import FramesProcessor
from .standalone.processing import JoinedProcessor
from .standalone.projectors import plain_projector

_ENCODERS_FILE = "encoders.safetensors"


@dataclass(frozen=True)
class JoinedExport:
    """Its methods raise ModelError, before they write anything, if a class of the user's cannot go along."""

    settings: ModelSettings
    tokenizer: PreTrainedTokenizerFast
    buffers: Buffers
    seed: int
    code: CarriedCode = field(default_factory=CarriedCode)

    def write(self, folder: Path) -> list[str]:
        """Adds the model and its processor to the modules' folders, and returns notes for the user."""
        encoders = [
            {"name": name} | {part: self.code.describe(each) for part, each in self._parts(name).items()}
            for name in self.settings.encoders
        ]
        model_class, values = self.settings.language.family.joined_class()
        text = json.loads((folder / "language/config.json").read_bytes())
        classes = {"AutoConfig": model_class.config_class, "AutoModelForCausalLM": model_class}
        config = {
            "model_type": JOINED,
            "architectures": [model_class.__name__],
            "auto_map": {key: self.code.auto_name(kind) for key, kind in classes.items()},
            **{key: text[key] for key in ("dtype", "tie_word_embeddings") if key in text},
            **values,
            "text_config": text,
            "encoders": encoders,
            "mrope_axes": self._mrope_axes(),
            "bidirectional": list(self.settings.bidirectional_media),
            ENCODERS_KEY: list(self.settings.encoders),
        }
        self.write_processor(folder)  # First, or checking its tokenizer would ask about the config's code.
        saved_folder.write_json(folder / "config.json", config)
        shutil.copy(folder / "language/generation_config.json", folder)
        self._write_weights(folder)
        for name in self.settings.encoders:
            self._record_classes(name, folder / name)
        notes = [f"{folder.name}: load it with AutoModelForCausalLM and AutoProcessor, under trust_remote_code=True."]
        if packages := sorted(self.code.own.packages):
            notes.append(f"Your own classes also need {', '.join(packages)}.")
        return notes

    def write_processor(self, folder: Path) -> None:
        """Writes the processor with its tokenizer, and the code that has been needed so far."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.chat_template, tokenizer.padding_side = self._template(), "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # As in training.
        tokenizer.save_pretrained(folder)
        saved_folder.pin_tokenizer(folder, tokenizer)
        config = {"processor_class": JoinedProcessor.__name__} | self._processor_config(JoinedProcessor)
        saved_folder.write_json(folder / "processor_config.json", config)
        self.code.write(folder)

    def add_videos(self, folder: Path, parts: ExportParts) -> list[str]:
        """Adds a processor for videos to the export of a class of transformers' that takes only images."""
        own = {
            "template_with_videos": self._template(),
            "tile_tokens": parts.tile_tokens,
            "token_types": parts.token_types,
        }
        saved_folder.add_to_processor(folder, **self._processor_config(FramesProcessor), **own)
        self.code.write(folder)
        return ["For videos, load its processor with trust_remote_code=True. transformers' own takes only images."]

    def _template(self) -> str:
        modalities = {encoder.modality for encoder in self.settings.encoders.values()}
        taken = [kind for kind in MARKERS if kind.replace("video", "image") in modalities]
        return processor_template(self.tokenizer, {kind: MARKERS[kind] for kind in taken})

    def _processor_config(self, kind: type) -> dict[str, object]:
        encoders = []
        for name, encoder in self.settings.encoders.items():
            items: Any = encoder.family.load_media().items
            if is_class_name(encoder.type):
                buffers = base64.b64encode(safetensors.torch.save(self._buffers(name, "tower"))).decode()
                example = partial(own_classes.for_processor, buffers=buffers, **self._construction(name, "tower"))
                items = replace(items, example=example)
            flags = {"own_tokens": self._has_own_tokens(name), "mrope": self._has_mrope(name)}
            encoders.append({"name": name, **flags, "items": self.code.describe(items)})
        return {"auto_map": {"AutoProcessor": self.code.auto_name(kind)}, "encoders": encoders}

    def _has_own_tokens(self, name: str) -> bool:
        return self.settings.encoders[name].family.media_class.has_special_tokens(self.tokenizer.get_added_vocab())

    def _has_mrope(self, name: str) -> bool:
        gives_positions = self.settings.encoders[name].family.media_class.mrope and self._has_own_tokens(name)
        return gives_positions and bool(self.settings.language.mrope_sections)

    def _mrope_axes(self) -> list[int] | None:
        language = self.settings.language
        if not (language.mrope_sections and any(map(self._has_mrope, self.settings.encoders))):
            return None
        return mrope_axes(
            language.rotary_size // 2, language.mrope_sections, language.family.mrope_interleaved
        ).tolist()

    def _parts(self, name: str) -> dict[str, partial]:
        """Returns what builds an encoder's tower, and its projector unless the tower holds that."""
        encoder, width = self.settings.encoders[name], self.settings.language.hidden_size
        family, projector = encoder.family, encoder.projector
        if isinstance(family, PublishedEncoder):
            parts = {"tower": family.standalone_tower(width)}
        else:
            network: Any = self._own_module(name, "tower")
            parts = {"tower": partial(own_classes.OwnTower, network=network, pool=projector.pool)}
        if is_class_name(projector.type):
            parts["projector"] = self._own_module(name, "projector")
        elif isinstance(family, EncoderWithProjector) and family.uses_own_projector:
            if own := family.standalone_projector(width):
                parts["projector"] = own
        else:
            sizes = {"inputs": family.feature_size, "width": width}
            parts["projector"] = partial(plain_projector, kind=projector.type, bias=projector.bias, **sizes)
        return parts

    def _own_module(self, name: str, part: str) -> partial:
        buffers = {
            key: (list(x.shape), str(x.dtype).removeprefix("torch.")) for key, x in self._buffers(name, part).items()
        }
        return partial(own_classes.for_model, buffers=buffers, **self._construction(name, part))

    def _construction(self, name: str, part: str) -> dict[str, Any]:
        encoder = self.settings.encoders[name]
        own = encoder if part == "tower" else encoder.projector
        sizes = [] if part == "tower" else [encoder.family.feature_size, self.settings.language.hidden_size]
        seed = seed_for(f"{name}.{part}", self.seed)
        return {"name": self.code.own.add(own.type), "arguments": sizes, "options": own.options, "seed": seed}

    def _buffers(self, name: str, part: str) -> dict[str, Tensor]:
        own = buffers_below(self.buffers, f"{name}.{part}")
        return {key: values.to_dense().clone(memory_format=torch.contiguous_format) for key, (values, _) in own.items()}

    def _record_classes(self, name: str, folder: Path) -> None:
        encoder, classes = self.settings.encoders[name], {}
        for part, own in (("tower", encoder), ("projector", encoder.projector)):
            if is_class_name(own.type):
                classes[part] = RecordedClass(
                    type=re.sub(r"^\.(\w+)", r"\1.py", self.code.own.add(own.type)),
                    options=own.options,
                    pool=encoder.projector.pool,
                    buffers={
                        key: each.persistent for key, each in buffers_below(self.buffers, f"{name}.{part}").items()
                    },
                )
        if classes:
            saved_folder.add_to_config(folder, **{RecordedClasses.key: RecordedClasses(**classes).model_dump()})

    def _write_weights(self, folder: Path) -> None:
        """The index points into the language model's folder, so only the encoders' weights are stored twice."""
        weights = {}
        for number, (name, encoder) in enumerate(self.settings.encoders.items()):
            weight_map = encoder.family.weight_map
            for part, prefix in (("tower", "tower.network"), ("projector", "projector")):
                for file in (PART_FILES[part], buffers_file(PART_FILES[part])):
                    stored = safetensors.torch.load_file(path) if (path := folder / name / file).exists() else {}
                    for key, values in stored.items():
                        key = key.removeprefix(weight_map.published_prefix) if part == "tower" else key
                        if part != "tower" or key not in weight_map.constants:
                            weights[f"encoders.{number}.{prefix}.{key}"] = values
        safetensors.torch.save_file(weights, folder / _ENCODERS_FILE, {"format": "pt"})
        files = [*sorted((folder / "language").glob("model*.safetensors")), folder / _ENCODERS_FILE]
        index = {key: path.relative_to(folder).as_posix() for path in files for key in safe_open(path, "pt").keys()}  # noqa: SIM118
        sizes = {"total_size": sum(path.stat().st_size for path in files)}
        saved_folder.write_json(folder / "model.safetensors.index.json", {"metadata": sizes, "weight_map": index})
