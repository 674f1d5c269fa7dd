"""Gemma 3: its text model, its tower, and the class that joins them."""

from . import text, tower, whole  # noqa: F401
