"""Qwen3: Llama with a norm on each query and key head."""

from ..base.language import LanguageFamily


class Qwen3(LanguageFamily):
    name = "qwen3"
    model_types = ("qwen3",)
    qk_norm = True
