"""Has transformers load a decoder's weights, so that it renames, joins and ties them as it does for anyone."""

import copy
import warnings
from dataclasses import replace

import torch
import transformers
from torch import Tensor

from ..errors import ModelError
from ..huggingface.adapter_weights import AdaptedWeights, Weights
from ..huggingface.files import adapter_config, base_of, readable
from ..huggingface.weight_files import WeightFiles
from ..parameters.pieces import Piece
from ..parameters.pretrained import grown
from .anatomy import Decoder, undisturbed


class _State:
    def __init__(self, state: dict[str, Tensor]) -> None:
        self._state, self.keys = state, dict.fromkeys(state)

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._state[key].shape)

    def read(self, key: str, box: tuple[slice, ...]) -> Tensor:
        return self._state[key][box]


class LoadedWeights:
    """The parameters and the stored buffers of a pretrained model, with any peft adapter merged into them."""

    def __init__(self, skeleton: Decoder, source: str) -> None:
        self._source, self._vocab_size = source, skeleton.model.config.get_text_config().vocab_size
        tables = {f"{name}.weight": f"{path}.weight" for name, path in skeleton.table_paths.items()}
        self._keys, state = skeleton.keys | tables, _load(skeleton, base_of(source))
        self._weights: Weights = _State(state)
        if adapter := adapter_config(source):
            embedding, head = tables["embedding.weight"], tables.get("output.weight", "")
            if skeleton.is_tied and state[head].data_ptr() == state[embedding].data_ptr():
                del state[head]  # As in the files, by which the adapter knows that it is tied.
            transposed = [f"{path}.weight" for path, layer in skeleton.linear_layers.items() if layer.transposed]
            self._weights = AdaptedWeights(source, adapter, _State(state), (embedding, head), transposed)

    def whole(self, name: str) -> Tensor:
        """Takes a logical name, without `language`."""
        if (key := self._keys.get(name, name)) not in self._weights.keys:
            raise ModelError(f"{self._source} has no weights for language.{name}.")
        return self._weights.read(key, ())

    def __call__(self, piece: Piece) -> Tensor:
        """A weight that has too few rows for the vocabulary gains its mean row."""
        values = self.whole(piece.name.removeprefix("language."))
        if values.dim() == 0:
            return values.view(piece.shape)
        if self._vocab_size <= len(values) < piece.shape[0] and values.shape[1:] == piece.shape[1:]:
            rows = grown(values.reshape(len(values), -1), replace(piece, box=(piece.box[0], slice(None))))
            return rows.view(-1, *piece.shape[1:])[:, *piece.box[1:]]
        if values.shape != piece.shape:
            raise ModelError(f"{self._source} has the shape {tuple(values.shape)} for {piece.name}, not {piece.shape}.")
        return values[piece.box]


def _load(skeleton: Decoder, source: str) -> dict[str, Tensor]:
    dtypes, had_bars = WeightFiles(source).float_types(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with undisturbed():
            model, report = type(skeleton.model).from_pretrained(
                readable(source),
                config=copy.deepcopy(skeleton.model.config),
                # In their own type the weights stay in the mapped files. A narrower one would round some.
                dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
                trust_remote_code=False,  # The class is already chosen.
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are named below.
            )
    except Exception as error:
        raise ModelError(f"transformers cannot load {source}: {error!r:.300}") from error
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
    if mismatched := sorted(report["mismatched_keys"]):
        key, stored, needed = mismatched[0]
        raise ModelError(f"{source}'s {key} has the shape {tuple(stored)}, but {skeleton.name} needs {tuple(needed)}.")
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{source} has no weights for {missing[0]} of {skeleton.name}.")
    if left_out := sorted(report["unexpected_keys"]):
        more = f" and {len(left_out) - 1:,} more" if left_out[1:] else ""
        warnings.warn(f"{skeleton.name} has no place for {left_out[0]}{more} in {source}.", stacklevel=1)
    return model.state_dict()
