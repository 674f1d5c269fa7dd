"""Tokenizers and chat templates: turns conversations and documents into tokens and targets."""
