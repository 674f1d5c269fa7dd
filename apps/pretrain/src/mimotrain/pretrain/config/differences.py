"""Compares configs key by key."""

from collections.abc import Mapping
from typing import Any

from mimotrain.pretrain.config.schema import Config


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested sections as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def differences(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new value of each key that differs. A key that one config lacks has None there."""
    old, new = (flattened(config.model_dump(mode="json")) for config in (before, after))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
