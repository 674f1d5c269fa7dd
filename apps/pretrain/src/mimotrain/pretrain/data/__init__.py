"""Connects data-collate to a run: tokenizer and media encoders, each rank's loader, and the built-in data sets."""
