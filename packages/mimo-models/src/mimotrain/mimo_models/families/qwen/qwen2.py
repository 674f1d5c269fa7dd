"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from ..base.language import LanguageFamily


class Qwen2(LanguageFamily):
    name = "qwen2"
    model_types = ("qwen2",)
    qkv_bias = True
