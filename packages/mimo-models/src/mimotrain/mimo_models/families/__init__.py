"""Model families. Each file or folder holds all that is particular to one, and nothing outside names any.

Defining a subclass of `LanguageFamily`, `EncoderFamily` or `WholeFamily` with a `name` registers it, so the imports
below are the registry. Families import torch and transformers inside their methods, to keep reading a config fast.
"""

from . import clip, dinov2, llama, llava, siglip, siglip2, smolvlm, user_encoder, whisper
from .qwen import qwen2, qwen3, qwen3_5, qwen_vl
from .qwen import whole as qwen_whole

__all__ = [
    "clip",
    "dinov2",
    "llama",
    "llava",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen_vl",
    "qwen_whole",
    "siglip",
    "siglip2",
    "smolvlm",
    "user_encoder",
    "whisper",
]
