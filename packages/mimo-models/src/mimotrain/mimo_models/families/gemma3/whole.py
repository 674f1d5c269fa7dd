"""The class that joins Gemma 3's text model and its tower."""

import math
from collections.abc import Collection
from typing import ClassVar

from ...errors import require
from ...huggingface.typed_parts import processor_template
from ...lazy import PreTrainedConfig, Tokenizer, transformers
from ..base.encoder_settings import EncoderSettings
from ..base.language_settings import LanguageSettings
from ..base.whole import ExportParts, WholeFamily
from ..clip import Siglip
from .text import Gemma3
from .tower import END, PLACEHOLDER, START, Gemma3Media, Gemma3Tower

_ROLES = {"boi_token": START, "image_token": PLACEHOLDER, "eoi_token": END}


class Gemma3Whole(WholeFamily):
    name = "gemma3"
    projector_keys: ClassVar = {
        "projector.norm_offset": "projector.mm_soft_emb_norm.weight",
        "projector.matrix": "projector.mm_input_projection_weight",
    }
    takes_videos = False

    @classmethod
    def needed_tokens(cls, language: LanguageSettings, encoder: EncoderSettings) -> tuple[str, ...]:
        # With any projector, since these keep two images from forming one run, in which they would see each other.
        paired = (language.architecture, encoder.type) == (Gemma3.name, Gemma3Tower.name)
        return Gemma3Media.special_tokens if paired else ()

    @classmethod
    def read_encoder(cls, config: PreTrainedConfig, tower_type: str) -> dict[str, object]:
        require("vision_config.model_type", tower_type, [Siglip.name])
        side = config.vision_config.image_size // config.vision_config.patch_size
        squares = [(side // pool) ** 2 for pool in range(1, side + 1) if side % pool == 0]
        require("mm_tokens_per_image", config.mm_tokens_per_image, squares)
        pool = side // math.isqrt(config.mm_tokens_per_image)
        return {
            "type": Gemma3Tower.name,
            "projector": {"type": Gemma3Tower.projector_type, "bias": False, "pool": pool},
        }

    @classmethod
    def can_export(cls, language: LanguageSettings, encoder: EncoderSettings, tokens: Collection[str]) -> bool:
        if not (cls.needed_tokens(language, encoder) and Gemma3Media.has_special_tokens(tokens)):
            return False
        return Gemma3Tower(encoder).uses_own_projector and Gemma3Tower(encoder).has_final_norm

    @classmethod
    def export_parts(cls, text_config: PreTrainedConfig, encoder: EncoderSettings, tokenizer: Tokenizer) -> ExportParts:
        tower = Gemma3Tower(encoder)
        config = transformers.Gemma3Config(
            text_config=text_config,
            vision_config=tower.config(),
            mm_tokens_per_image=encoder.image_tokens,
            tie_word_embeddings=text_config.tie_word_embeddings,
            **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in _ROLES.items()},
        )
        tokenizer._set_model_specific_special_tokens(_ROLES)  # The processor finds them by these names.
        template = processor_template(tokenizer, {"image": START})
        processor = transformers.Gemma3Processor(
            tower.load_media().processor, tokenizer, template, encoder.image_tokens
        )
        return ExportParts(config, processor, [], token_types=True)
