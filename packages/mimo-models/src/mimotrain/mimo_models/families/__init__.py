"""Model families. Each file or folder holds all that is particular to one, and nothing outside names any.

Defining a subclass of `LanguageFamily`, `EncoderFamily` or `WholeFamily` with a `name` registers it, so the imports
below are the registry. Families import torch and transformers inside their methods, to keep reading a config fast.
"""

from . import clip, deepseek_v3, dinov2, gemma3, llama, llava, siglip2, smolvlm, user_encoder, whisper  # noqa: F401
from .qwen import qwen3_5, text, whole  # noqa: F401
