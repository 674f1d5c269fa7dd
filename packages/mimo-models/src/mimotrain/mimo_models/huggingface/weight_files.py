"""Opens a pretrained model's weight files, so that a rank reads only its own slices."""

import functools
import json
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ModelError
from .files import find_file


class WeightFiles:
    """The safetensors or pickle files of one model, whole or in shards. One at a time is mapped into memory.

    The stacks `experts.gate_up_proj` and `experts.down_proj` are shown as `experts.N.gate_proj.weight` and so on. They
    are [experts, outputs, inputs], or as older versions of transformers wrote them, [experts, inputs, outputs]. The
    gate's outputs come before the up projection's.
    """

    def __init__(self, source: str) -> None:
        # Not a bound method: in a reference cycle, the file would stay mapped while the model trains.
        self._source, self._open = source, functools.lru_cache(maxsize=1)(functools.partial(open_file, source))
        self._files = self._files_by_key()
        self.keys = dict.fromkeys(self._files)
        self._places: dict[str, tuple[str, int, str]] = {}
        """For each key that is made up here: its stack, its expert, and which of the expert's matrices it is."""
        found = (re.fullmatch(r"(.*\.experts)\.gate_up_proj", key) for key in self._files)
        if layers := [match[1] for match in found if match and f"{match[1]}.down_proj" in self._files]:
            self._unstack(layers)

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self._places:
            stored = self._open(self._files[key])[key]
            return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
        stack, _, part = self._places[key]
        _, outputs, inputs = self.shape(stack)
        if self._transposed:
            outputs, inputs = inputs, outputs
        return outputs if part == "down" else outputs // 2, inputs

    def read(self, key: str, box: tuple[slice, ...]) -> Tensor:
        if key not in self._places:
            return self._open(self._files[key])[key][box]
        stack, expert, part = self._places[key]
        first = self.shape(key)[0] if part == "up" else 0
        outputs, inputs = slice(first + box[0].start, first + box[0].stop), box[1]
        if self._transposed:
            return self.read(stack, (slice(expert, expert + 1), inputs, outputs))[0].T
        return self.read(stack, (slice(expert, expert + 1), outputs, inputs))[0]

    def as_stored(self, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        """Returns whole tensors by the files' own keys, so with any stacks as they are."""
        return {key: self._open(file)[key][...].clone() for key, file in self._files.items() if is_wanted(key)}

    def float_types(self) -> set[torch.dtype]:
        """Returns the floating-point types of the tensors."""
        stored = (self._open(file)[key] for key, file in self._files.items() if key in self.keys and self.shape(key))
        return {dtype for each in stored if (dtype := each[:1].dtype).is_floating_point}

    def _files_by_key(self) -> dict[str, str]:
        for name in ("model.safetensors", "pytorch_model.bin"):
            if find_file(self._source, name):
                return dict.fromkeys(self._open(name), name)
            if index := find_file(self._source, f"{name}.index.json"):
                return json.loads(index.read_text())["weight_map"]
        raise ModelError(
            f"{self._source} has no weights: neither model.safetensors nor pytorch_model.bin, whole or in shards."
        )

    def _unstack(self, layers: list[str]) -> None:
        # One of the two may be square, but not both, so together they tell which way round they are.
        gate_up, down = (self.shape(f"{layers[0]}.{stack}_proj") for stack in ("gate_up", "down"))
        self._transposed = gate_up[1:] == (down[2], 2 * down[1])
        for layer in layers:
            for stack, parts in ((f"{layer}.gate_up_proj", ["gate", "up"]), (f"{layer}.down_proj", ["down"])):
                del self.keys[stack]
                for part in parts:
                    self._places |= {f"{layer}.{n}.{part}_proj.weight": (stack, n, part) for n in range(down[0])}
        self.keys |= dict.fromkeys(self._places)


def open_file(source: str, name: str) -> dict[str, Any]:
    """Returns a file's tensors, which are read when they are indexed."""
    if not (path := find_file(source, name)):
        raise ModelError(f"{source} lacks {name}, which its index names.")
    try:
        if path.suffix == ".bin":
            return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        file = safe_open(path, "pt")
        return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise ModelError(f"{path} cannot be read: {cause}") from None
