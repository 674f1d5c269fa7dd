"""Moves features and their gradients between the language model and an encoder that has its own layout.

A round is the media of one micro-batch of every language replica.
"""
