"""Has transformers load a decoder's weights, so that it renames, joins and ties them as it does for anyone."""

import copy
import functools
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import ModelError
from ..huggingface.adapter_weights import open_weights, weights_differ
from ..huggingface.files import adapter_config, base_of, readable
from ..huggingface.weight_files import WeightFiles
from ..huggingface.weight_map import WeightMap
from ..parameters.pieces import Piece, WeightSource
from ..parameters.pretrained import grown
from .anatomy import Decoder, undisturbed


def loaded_weights(skeleton: Decoder, source: str, tables: WeightMap) -> WeightSource:
    """Returns the parameters and the stored buffers in `source`. Tables that are too short gain the mean row."""
    keys = skeleton.keys | {f"{name}.weight": f"{path}.weight" for name, path in skeleton.table_paths.items()}
    vocab_size = skeleton.model.config.get_text_config().vocab_size

    @functools.cache
    def state() -> dict[str, Tensor]:
        loaded, names = _load(skeleton, source), ("embedding.weight", "output.weight")
        is_parted = skeleton.is_tied and not torch.equal(*(loaded[keys[name]] for name in names))
        if is_parted and not weights_differ(source, tables, *names):
            raise ModelError(f"{source} has an output layer of its own. Set tie_word_embeddings false in its config.")
        return loaded

    def read(piece: Piece) -> Tensor:
        name = piece.name.removeprefix("language.")
        if (values := state().get(keys.get(name, name))) is None:
            raise ModelError(f"{source} has no weights for {piece.name}.")
        if values.numel() == 1 == torch.Size(piece.shape).numel():
            return values.view(piece.shape)[piece.box]
        if vocab_size <= len(values) < piece.shape[0] and values.shape[1:] == piece.shape[1:]:
            rows = Piece(name, piece.shape, (piece.box[0], slice(None)), piece.rows)
            return grown(values.view(len(values), -1), rows).view(-1, *piece.shape[1:])[:, *piece.box[1:]]
        if values.shape != piece.shape:
            raise ModelError(f"{source}'s {name} has the shape {tuple(values.shape)}, but needs {piece.shape}.")
        return values[piece.box]

    return read


def _load(skeleton: Decoder, source: str) -> dict[str, Tensor]:
    files, base = open_weights(source), base_of(source)
    # In their own type the weights stay in the mapped files. A narrower one would round them.
    dtypes = WeightFiles(base).float_types()
    options: dict[str, Any] = {"dtype": dtypes.pop() if len(dtypes) == 1 else torch.float32}
    config = copy.deepcopy(skeleton.model.config)
    if adapted := adapter_config(source):
        merged = {key: files.read(key, tuple(slice(0, size) for size in files.shape(key))) for key in files.keys}
        options = {"dtype": torch.float32, "state_dict": merged}
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with undisturbed():
            model, report = type(skeleton.model).from_pretrained(
                None if adapted else readable(base),
                config=config,
                trust_remote_code=False,  # The class is already chosen.
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are named below.
                **options,
            )
    except Exception as error:
        raise ModelError(f"transformers cannot load {source}: {error!r:.300}") from error
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
    for key, stored, needed in sorted(report["mismatched_keys"]):
        raise ModelError(f"{source}'s {key} has the shape {tuple(stored)}, but {skeleton.name} needs {tuple(needed)}.")
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{source} has no weights for {missing[0]} of {skeleton.name}.")
    if left_out := sorted(report["unexpected_keys"]):
        more = f" and {len(left_out) - 1:,} more" if left_out[1:] else ""
        warnings.warn(f"{skeleton.name} has no place for {left_out[0]}{more} in {source}.", stacklevel=1)
    return model.state_dict()
