"""Hugging Face models' files, and the names of the weights in them."""
