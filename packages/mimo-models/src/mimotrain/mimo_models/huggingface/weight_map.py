"""Maps a module's logical parameters to the keys of transformers' checkpoints and models."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..errors import ModelError

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")

VIT_RENAMES = {f"attention.attention.{part}": f"attention.{part[0]}_proj" for part in ("query", "key", "value")}
VIT_RENAMES["attention.output.dense"] = "attention.o_proj"
"""What files in ViT's layout call the attention's layers, and what the modules of transformers 5 do."""


@dataclass(frozen=True)
class WeightMap:
    """A family's names in both worlds. Ours lack the module's name, and in both a `*` stands for an index."""

    keys: Mapping[str, str]
    """Their key for each of our names, below the module's prefix. The first must occur in no other module."""
    outside: Mapping[str, str] = field(default_factory=dict)
    """The end of their key, for what transformers keeps outside the module."""
    ours_only: tuple[str, ...] = ()
    """Our names that transformers lacks and that change no result. They start as zeros, and are not exported."""
    unused: tuple[str, ...] = ()
    """Patterns for their keys that we do not train. Any other key that `keys` lacks is an error."""
    constants: Mapping[str, float] = field(default_factory=dict)
    """The value that an export gives each of their weights that we lack. Any other such weight is an error."""
    untrained: Mapping[str, str] = field(default_factory=dict)
    """Patterns for whole keys of weights that we do not train, each with what they are for. An export copies them."""
    untrained_config: tuple[str, ...] = ()
    """Patterns for the keys of their config that describe those weights, and that an export copies with them."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Parts of keys, each with another spelling that some files or some versions of transformers have."""
    published_prefix: str = ""
    """What published files and transformers 4 have before each of `keys`, and transformers 5 leaves out."""

    def spellings(self, key: str) -> list[str]:
        return [key, *(key.replace(old, new) for old, new in self.renames.items() if old in key)]

    def is_ours_only(self, name: str) -> bool:
        return _INDEX.sub("*", name) in self.ours_only


def weights(modules: Mapping[str, str], *, blocks: str | None = None, bias: bool = False) -> dict[str, str]:
    """Returns `WeightMap.keys` for pairs of module names. With `blocks`, they lie in each entry of that list."""
    ours, theirs = ("layers.*.", f"{blocks}.*.") if blocks else ("", "")
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{ours}{name}.{kind}": f"{theirs}{key}.{kind}" for name, key in modules.items() for kind in kinds}


class KeyFinder:
    """Finds one module among the keys of a checkpoint or a model."""

    def __init__(self, weight_map: WeightMap, keys: Collection[str]) -> None:
        if patterns := weight_map.untrained:  # Some end as the module's own do.
            keys = dict.fromkeys(key for key in keys if not any(fnmatchcase(key, each) for each in patterns))
        self._map, self._keys = weight_map, keys
        # The prefix differs with the class that holds the module, and from one version of transformers to the next.
        first = next(iter(weight_map.keys.values()))
        self.prefix = (self._ending(first) or "").removesuffix(first)

    def key_of(self, name: str) -> str | None:
        """Returns the key that our `name` would have, whether or not it exists."""
        if name in self._map.outside:
            return self._ending(self._map.outside[name])
        if (key := self._map.keys.get(_INDEX.sub("*", name))) is None:
            return None
        keys = [self.prefix + _indexed(spelling, name) for spelling in self._map.spellings(key)]
        return next((key for key in keys if key in self._keys), keys[0])

    def name_of(self, key: str) -> str:
        """Returns our name for their `key`."""
        own = key.removeprefix(self.prefix)
        for name, pattern in self._map.keys.items():
            if _INDEX.sub("*", own) in self._map.spellings(pattern):
                return _indexed(name, own)
        raise ModelError(f"this version of transformers has the weight {key}, which mimotrain does not know.")

    def unknown_keys(self) -> list[str]:
        """Returns the keys below the module's prefix that its family neither maps nor lists as unused."""
        known = {each for key in self._map.keys.values() for each in self._map.spellings(key)}
        known |= set(self._map.outside.values())
        below = (key.removeprefix(self.prefix) for key in self._keys if key.startswith(self.prefix))
        return [
            self.prefix + key
            for key in below
            if _INDEX.sub("*", key) not in known and not any(fnmatchcase(key, each) for each in self._map.unused)
        ]

    def _ending(self, suffix: str) -> str | None:
        return next((key for key in self._keys if key.endswith(suffix)), None)


def _indexed(pattern: str, example: str) -> str:
    """Returns `pattern` with the indices that `example` has."""
    return pattern.replace("*", "{}").format(*_INDEX.findall(example))
