"""The index, which holds the tokens and sizes of every sample: how it is built, cached on disk and read."""
