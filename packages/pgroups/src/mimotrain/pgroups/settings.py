"""The `parallel` section of a config."""

from pydantic import BaseModel, ConfigDict


class LayoutError(ValueError):
    """A layout that cannot run."""


class ParallelSettings(BaseModel):
    """How the ranks share the work."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
