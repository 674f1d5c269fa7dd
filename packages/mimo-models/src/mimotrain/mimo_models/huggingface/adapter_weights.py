"""Shows a base model's weights with a peft adapter merged into them."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..errors import ModelError
from .adapter_config import WAY_OUT, AdapterConfig
from .files import ENCODER_ADAPTERS, adapter_config, base_of, find_file, read_config
from .weight_files import WeightFiles, open_file
from .weight_map import VIT_RENAMES, KeyFinder, WeightMap

_WRAPPERS = ("base_model", "model", "language_model", "vision_model")
"""The parts of a key that differ between a model's files, its classes and the versions of transformers."""
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:"
    r"(?P<matrix>lora_(?:embedding_)?[AB])(?:\.weight)?"
    r"|token_adapter\.(?P<rows>trainable_tokens_delta)"
    r"|(?P<unused>original_module\.\w+|token_adapter\.trainable_tokens_original\S*)"
    r"|(?:(?:token_adapter\.)?base_layer\.|modules_to_save\.(?:default\.)?)?(?P<whole>\w+))"
)


@dataclass
class _Update:
    """What an adapter holds for one weight."""

    module: str
    whole: Tensor | None = None
    """Stands in for the base's weight."""
    left: Tensor | None = None
    right: Tensor | None = None
    """The product of these two is added."""
    rows: Tensor | None = None
    tokens: tuple[int, ...] = ()
    """Whose `rows` those are."""


class Weights(Protocol):
    """The members of `WeightFiles` that an adapter's base needs."""

    keys: dict[str, None]

    def shape(self, key: str) -> tuple[int, ...]: ...

    def read(self, key: str, box: tuple[slice, ...]) -> Tensor: ...


class AdaptedWeights:
    """Answers as `WeightFiles` does. A weight that the adapter changes is merged whole, in fp32, and then cut."""

    def __init__(
        self,
        source: str,
        config: AdapterConfig,
        base: Weights,
        tables: tuple[str, str] = ("embed_tokens.weight", "lm_head.weight"),
        transposed: Collection[str] = (),
    ) -> None:
        """`tables` end the keys of the embedding and the output layer. `transposed` weights are [inputs, outputs]."""
        self._source, self._config, self._base, self._tables = source, config, base, tables
        self.keys = dict(self._base.keys)
        self._copied: dict[str, str] = {}
        """The base's key for a tied output layer, which its files leave out."""
        embedding = next((key for key in self.keys if key.endswith(tables[0])), None)
        head = next((key for key in self.keys if key.endswith(tables[1])), tables[1])
        tied = getattr(read_config(source), "tie_word_embeddings", False)
        if embedding and tied and head not in self.keys:
            self.keys[head], self._copied[head] = None, embedding
        self._updates = self._read_updates()
        if embedding and tied and embedding in self._updates:
            self._updates[head] = self._for_tied_head(self._updates[embedding], self._updates.get(head))
        for key, update in self._updates.items():
            if key in transposed and update.left is not None and update.right is not None:
                update.left, update.right = update.right.T, update.left.T
            self._check(key, update)
        # The pieces of query, key and value take turns. Not a bound method, whose cycle would keep the files mapped.
        self._merged = functools.lru_cache(maxsize=3)(
            functools.partial(_merged, self._base, self._copied, self._updates, config)
        )

    def shape(self, key: str) -> tuple[int, ...]:
        shape = self._base.shape(self._copied.get(key, key))
        if not (update := self._updates.get(key)):
            return shape
        rows, *others = shape if update.whole is None else update.whole.shape
        return max([rows, *(token + 1 for token in update.tokens)]), *others

    def read(self, key: str, box: tuple[slice, ...]) -> Tensor:
        return self._merged(key)[box] if key in self._updates else self._base.read(self._copied.get(key, key), box)

    def _read_updates(self) -> dict[str, _Update]:
        names = ("adapter_model.safetensors", "adapter_model.bin")
        name = next((name for name in names if find_file(self._source, name)), None)
        if not (name and (stored := open_file(self._source, name))):
            raise ModelError(f"{self._source} has an adapter_config.json, but no weights in {' or '.join(names)}.")
        base_keys, updates = {_plain(key): key for key in self.keys}, dict[str, _Update]()
        has_encoders_apart = Path(self._source, ENCODER_ADAPTERS).is_dir()
        for key, tensor in stored.items():
            if has_encoders_apart and key.startswith("base_model.model.encoders."):  # Each encoder reads its own.
                continue
            found = _KEY.fullmatch(key.removeprefix("base_model.model."))
            if found and found["unused"]:
                continue
            if not (found and (target := base_keys.get(_plain(f"{found['module']}.{found['whole'] or 'weight'}")))):
                raise ModelError(f"the adapter in {self._source} has {key}, which its base has no place for. {WAY_OUT}")
            update, values = updates.setdefault(target, _Update(found["module"])), tensor[...]
            match found["matrix"]:
                case "lora_A":
                    update.right = values
                case "lora_B":
                    update.left = values
                case "lora_embedding_A":
                    update.left = values.T
                case "lora_embedding_B":
                    update.right = values.T
                case _ if found["rows"]:
                    update.rows, update.tokens = values, tuple(self._config.tokens(update.module))
                case _:
                    update.whole = values
        return updates

    def _for_tied_head(self, embedding: _Update, own: _Update | None) -> _Update:
        """In peft, a tied output layer shares the embedding's stored weight and token rows, but no other change."""
        if self._config.ensure_weight_tying:
            return embedding
        head = own or _Update(self._tables[1].removesuffix(".weight"))
        if self._config.has_own_copy(head.module):
            return head
        if head.whole is None and not self._config.has_own_copy(embedding.module):
            head = replace(head, whole=embedding.whole)
        return replace(head, rows=embedding.rows, tokens=embedding.tokens) if head.rows is None else head

    def _check(self, key: str, update: _Update) -> None:
        base, shape = self._base.shape(self._copied.get(key, key)), self.shape(key)
        known = base[0] if update.whole is None else len(update.whole)
        may_grow = key.endswith(self._tables)
        fits = shape == base or (may_grow and known >= base[0] and shape[1:] == base[1:])
        left, right = update.left, update.right
        if left is not None and right is not None:
            fits &= (
                left.dim() == right.dim() == 2 and left.size(1) == len(right) and (len(left), right.size(1)) == shape
            )
        elif left is not None or right is not None:
            fits = False
        if update.rows is not None:
            fits &= update.rows.shape == (len(update.tokens), *shape[1:])
            fits &= set(range(known, shape[0])) <= set(update.tokens)
        if not fits:
            raise ModelError(
                f"what the adapter in {self._source} has for {update.module} does not fit {key} in "
                f"{base_of(self._source)}, which has the shape {base}. Is that its base? {WAY_OUT}"
            )


def _plain(key: str) -> str:
    for old, new in VIT_RENAMES.items():
        key = key.replace(old, new)
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _merged(
    base: Weights, copied: dict[str, str], updates: dict[str, _Update], config: AdapterConfig, key: str
) -> Tensor:
    update, values = updates[key], updates[key].whole
    if values is None:
        stored = copied.get(key, key)
        values = base.read(stored, tuple(slice(0, size) for size in base.shape(stored)))
    values = values.float()
    if update.left is not None and update.right is not None:
        values = values.addmm(
            update.left.float(), update.right.float(), alpha=config.scale(update.module, len(update.right))
        )
    if update.rows is not None:
        added = values.new_zeros(max(0, max(update.tokens) + 1 - len(values)), values.size(1))
        values = torch.cat([values, added]).index_copy_(0, torch.tensor(update.tokens), update.rows.float())
    return values


def open_weights(source: str) -> WeightFiles | AdaptedWeights:
    """Opens a pretrained model's weights as transformers would compute with them: with any adapter that it holds."""
    config = adapter_config(source)
    return AdaptedWeights(source, config, WeightFiles(base_of(source))) if config else WeightFiles(source)


def weights_differ(source: str, weight_map: WeightMap, first: str, second: str) -> bool:
    """Tells whether a pretrained model holds both of two logical parameters, with different values."""
    files = open_weights(source)
    finder = KeyFinder(weight_map, files.keys)
    keys = [key for name in (first, second) if (key := finder.key_of(name)) and key in files.keys]
    return len(keys) == 2 and not torch.equal(*(files.read(key, (slice(None),)).float() for key in keys))
