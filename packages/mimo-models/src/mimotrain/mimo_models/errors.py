"""The error that this package raises for a user's mistake."""


class ModelError(ValueError):
    """A model cannot be built as described."""
