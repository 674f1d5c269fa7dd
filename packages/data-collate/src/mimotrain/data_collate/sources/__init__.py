"""Resolves what the user named as a source into data files, each with its reader and `preprocess` function."""
