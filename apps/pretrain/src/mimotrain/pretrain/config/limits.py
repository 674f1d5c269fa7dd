"""The largest configs and values that are taken. Beyond them, even checking a config could take hours or all memory."""

import contextlib
import re
from collections.abc import Iterator

from mimotrain.pretrain.config.errors import ConfigError, Key

MOST_BYTES = 4_000_000
MOST_VALUES = 100_000
"""In a config, counting each use of an alias or a reference."""
DEEPEST_NESTING = 32
MOST_RANKS = 2**18
MOST_LOCAL_RANKS = 1024
MOST_SAMPLES = 2**62
"""In a run."""

_LARGEST = {
    r"model\..*\.(num_layers|pool|linear_conv_kernel_dim)": 4096,
    r"model\..*\.(num_experts|image_size|\w*rank|num_mel_bins|make_vocab_size_divisible_by)": 2**16,
    r"model\..*\.(\w*hidden_size|\w+_heads|\w+_head_dim|kv_channels|\w+_intermediate_size|max_source_positions)": 2**18,
    r"model\.language\.vocab_size|batch\.(micro|global)_batch_size|data\.seq_length": 2**24,
    r"batch\.micro_batch_tokens|bitwise\.unit_tokens": 2**30,  # A row's bounds are int32.
    r"bitwise\.max_(tp|cp)": 1024,
    r"data\.(num|index)_workers": 1024,
    r"data\..*\.synthetic\.count": 10**8,
    r"parallel\..*(tp|pp|cp|ep|dp|instances)": MOST_RANKS,
    r"parallel\.distributed_timeout_minutes": 10**6,
    r"(train|optimizer)\.\w+_(iters|samples|epochs)": 10**15,
    r"(train|optimizer)\.\w+_tokens": 10**20,
}
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)")


def check_limits(values: object) -> None:
    """Raises ValueError for the first number that is too large, before anything is derived from it."""
    for key, value in _numbers(values, ""):
        for pattern, largest in _LARGEST.items():
            if value > largest and re.fullmatch(pattern, key):
                raise ValueError(f"{key} is {value:g}, and may be at most {largest:,}")


def _numbers(value: object, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if name not in ("options", "processor", "video_processor"):  # Their keys are not ours.
                yield from _numbers(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, str | int | float):
        with contextlib.suppress(ValueError):
            yield key, float(str(value))


def check_references(values: object) -> None:
    """Raises if `${...}` references, which may multiply each other, would resolve to too many values."""
    counts: dict[Key, int] = {}

    def count(path: Key, value: object, depth: int) -> int:
        if depth > 4 * DEEPEST_NESTING:
            raise ConfigError(f"{'.'.join(path):.200}: its references form a circle, or too long a chain.")
        if path not in counts:
            if isinstance(value, dict | list):
                inner = [((*path, str(name)), each) for name, each in _entries(value).items()]
            else:
                inner = [_target(values, path, *found) for found in _REFERENCE.findall(str(value))]
            counts[path] = 1 + sum(count(*each, depth + 1) for each in inner if each[0])
        if counts[path] > MOST_VALUES:
            raise ConfigError(f"{'.'.join(path) or 'the config'} expands to more than {MOST_VALUES:,} values.")
        return counts[path]

    count((), values, 0)


def _target(values: object, source: Key, dots: str, key: str) -> tuple[Key, object]:
    """Returns the path and value that a reference names. If there is none, the path is empty, and OmegaConf says so."""
    path = (*source[: -len(dots)], *re.findall(r"[\w-]+", key)) if dots else tuple(re.findall(r"[\w-]+", key))
    for name in path:
        if not isinstance(values, dict | list) or name not in (entries := _entries(values)):
            return (), None
        values = entries[name]
    return path, values


def _entries(holder: dict[str, object] | list[object]) -> dict[str, object]:
    return holder if isinstance(holder, dict) else {str(index): each for index, each in enumerate(holder)}
