"""Writes logical weights as a folder that transformers loads."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from ..description import ModelDescription
from ..media import Preprocessor
from ..settings import LanguageSettings
from .image_token import FLATTEN_PARTS, MARKER, with_image_token
from .keys import Keys
from .writing import encoder_config, language_config


@dataclass(frozen=True)
class Export:
    description: ModelDescription
    names: Collection[str]
    """Of the logical parameters."""
    read: Callable[[str], Tensor]
    tokenizer: Any
    stop_ids: Collection[int]
    """The tokens at which generation ends."""
    dtype: torch.dtype = torch.float32

    def write(self, folder: Path) -> list[str]:
        """Returns notes for the user: which class loads what, and what had to change."""
        language, encoders = self.description.settings.language, self.description.settings.encoders
        if not encoders:
            return self._language(folder)
        (name, encoder), *others = encoders.items()
        if not others and encoder.modality == "image" and encoder.projector.type == "mlp" and _has_class(language):
            return self._llava(name, folder)
        notes = ["transformers has no class for this model as a whole, so each module has a folder of its own."]
        notes += self._language(folder / "language")
        return notes + [note for name in encoders for note in self._encoder(name, folder / name)]

    def _language(self, folder: Path) -> list[str]:
        self.tokenizer.save_pretrained(folder)
        if not _has_class(self.description.settings.language):
            self._save_plainly("language.", folder / "model.safetensors")
            return [f"{folder.name}: no class in transformers routes experts this way, so the names are our own."]
        config = self._text_config(self.description.vocab_size)
        self._save(lambda: transformers.AutoModelForCausalLM.from_config(config), ["language"], folder)
        return [f"{folder.name}: load it with AutoModelForCausalLM and AutoTokenizer."]

    def _encoder(self, name: str, folder: Path) -> list[str]:
        settings = self.description.settings.encoders[name]
        config = encoder_config(settings)
        build = WhisperEncoder if settings.type == "whisper" else transformers.AutoModel.from_config
        model = self._save(lambda: build(config), [name], folder)
        Preprocessor(settings).processor.save_pretrained(folder)
        self._save_plainly(f"{name}.projector.", folder / "projector.safetensors")
        return [f"{name}: load it with {type(model).__name__}. Its projector is in projector.safetensors."]

    def _llava(self, name: str, folder: Path) -> list[str]:
        settings = self.description.settings.encoders[name]
        tokenizer, note = with_image_token(self.tokenizer, self.description.vocab_size)
        strategy = "default" if settings.type == "clip" and not settings.keep_class_token else "full"
        config = transformers.LlavaConfig(
            vision_config=encoder_config(settings),
            text_config=self._text_config(max(self.description.vocab_size, len(tokenizer))),
            image_token_index=tokenizer.convert_tokens_to_ids(MARKER),
            image_seq_length=settings.image_tokens,
            vision_feature_layer=-1,
            vision_feature_select_strategy=strategy,
            tie_word_embeddings=self.description.tied_embeddings,
        )
        self._save(lambda: transformers.LlavaForConditionalGeneration(config), ["language", name], folder)
        transformers.LlavaProcessor(
            Preprocessor(settings).processor,
            tokenizer,
            patch_size=settings.patch_size,
            vision_feature_select_strategy=strategy,
            num_additional_image_tokens=int(settings.type == "clip"),
            chat_template=FLATTEN_PARTS + tokenizer.chat_template,
        ).save_pretrained(folder)
        return [f"{folder.name}: load it with LlavaForConditionalGeneration and AutoProcessor.", *filter(None, [note])]

    def _text_config(self, vocab_size: int) -> Any:
        return language_config(
            self.description.settings.language,
            vocab_size=vocab_size,
            max_position_embeddings=self.description.seq_length,
            **{key: getattr(self.tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
        )

    @torch.no_grad()
    def _save(self, build: Callable[[], Any], modules: Iterable[str], folder: Path) -> Any:
        with no_init_weights():
            model = build()
        model.to(self.dtype).tie_weights()
        theirs = model.state_dict()
        for key, values in theirs.items():  # What we lack, such as a norm after the feature layer, changes nothing.
            values.fill_("norm" in key and key.endswith("weight"))
        for module in modules:
            encoder = self.description.settings.encoders.get(module)
            keys = Keys(encoder.modality if encoder else "language", theirs)
            for name in self.names:
                if name.startswith(f"{module}."):
                    _place(name, self.read(name), keys, theirs)
        if model.can_generate():
            model.generation_config.eos_token_id = sorted(self.stop_ids)
        model.save_pretrained(folder)
        return model

    def _save_plainly(self, prefix: str, path: Path) -> None:
        weights = {name.removeprefix(prefix): self.read(name) for name in self.names if name.startswith(prefix)}
        save_file({name: values.to(self.dtype) for name, values in weights.items()}, path)


def _place(name: str, values: Tensor, keys: Keys, theirs: dict[str, Tensor]) -> None:
    if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name):
        # transformers stacks a layer's experts, with gate and up side by side.
        stack = theirs[str(keys.of(f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj"))][int(expert[2])]
        (stack if expert[3] == "down" else stack.chunk(2)[expert[3] == "up"]).copy_(values)
    elif key := keys.of(name):
        theirs[key][: len(values)] = values
        theirs[key][len(values) :] = values.mean(0)
    elif not (name.endswith(".key.bias") or ".projector." in name):
        raise KeyError(f"transformers' model has no place for {name}")


def _has_class(settings: LanguageSettings) -> bool:
    """Mixtral is our mixture of experts with Llama's attention and a softmax over the chosen experts."""
    return not settings.num_experts or (settings.moe_router_topk > 1 and settings.architecture in ("llama", "mistral"))
