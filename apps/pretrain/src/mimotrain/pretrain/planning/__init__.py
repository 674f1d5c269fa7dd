"""Estimates what a layout costs, and searches for good ones. Nothing here builds a model."""
