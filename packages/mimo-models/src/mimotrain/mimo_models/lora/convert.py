"""The pass that gives adapters to a module that is built on megatron-core, and the starting values of all adapters."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..description import ModelDescription
from ..layers.token_rows import TokenRows
from ..modules.language import LanguageModel
from ..modules.megatron_encoder import MegatronEncoder
from ..parameters.pieces import Piece, WeightSource, tensor_pieces
from ..parameters.seeds import seed_for
from ..parameters.tensors import TensorSpec, TensorSpecs, unsplit
from . import LORA_A, LORA_B, LORA_ROWS, AdaptableSettings
from .modeling import AdaptedLinear


def add_adapters(
    chunk: LanguageModel | MegatronEncoder, specs: TensorSpecs, settings: AdaptableSettings
) -> TensorSpecs:
    """Wraps a frozen chunk's target layers. Takes the specs of its tensors, and returns the new ones."""
    assert settings.lora
    lora, tp = settings.lora, chunk.pg_collection.tp
    targets = {f"{layer}.weight" for layer in settings.adapted_layers}
    specs = dict(specs)
    for key, weight in list(specs.items()):
        if not (parts := [name for name in weight.shapes if name in targets]):
            continue
        path = key.removesuffix(".weight")
        layer: Any = chunk.get_submodule(path)
        for own, _ in layer.named_parameters():
            specs[f"{path}.layer.{own}"] = specs.pop(f"{path}.{own}")
        specs[f"{path}.a"], specs[f"{path}.b"] = _adapter_specs(weight, parts, lora.rank)
        scales = _scales(weight, parts, len(layer.weight), lora.scale, tp)
        chunk.set_submodule(path, AdaptedLinear(layer, weight.axis, scales, lora, chunk.config))
    return specs


def add_token_rows(chunk: LanguageModel, tokens: tuple[int, ...]) -> TensorSpecs:
    """Lets the rows of `tokens` train in a frozen chunk's embedding and output layer. Returns the specs of those."""
    width, tied, specs = chunk.settings.hidden_size, chunk.share_embeddings_and_output_weights, {}
    if chunk.pre_process:
        chunk.input_rows = TokenRows(chunk.embedding.word_embeddings, tokens, width)
        specs["embedding.word_embeddings.token_rows"] = unsplit(f"embedding{LORA_ROWS}", len(tokens), width)
    if chunk.post_process and chunk.pre_process and tied:
        chunk.output_rows = chunk.input_rows
    elif chunk.post_process:
        chunk.output_rows = TokenRows(chunk.output_layer, tokens, width)
        table = "embedding" if tied else "output"
        specs["output_layer.token_rows"] = unsplit(table + LORA_ROWS, len(tokens), width)
    if tied and chunk.pre_process != chunk.post_process:
        # megatron-core's marks: both stages shard the rows alike, and the last one's are a copy.
        rows = chunk.shared_embedding_or_output_weight()
        vars(rows).update(shared_embedding=True, shared=chunk.post_process)
    return specs


def _adapter_specs(weight: TensorSpec, parts: list[str], rank: int) -> tuple[TensorSpec, TensorSpec]:
    """Returns A and B. B has the layer's rows, and those of a part without an adapter are padding."""
    layers = {name: name.removesuffix(".weight") for name in parts}
    a = TensorSpec([(layer + LORA_A, rank) for layer in layers.values()], weight.row_shape, hidden_matrices=1)
    sections = [(layers[name] + LORA_B if name in layers else None, rows) for name, rows in weight.sections]
    b = TensorSpec(sections, (rank,), groups=weight.groups, hidden_matrices=1)
    if weight.axis is None:
        return a, b
    return (a, replace(b, axis=0)) if weight.axis == 0 else (replace(a, axis=1), b)


def _scales(weight: TensorSpec, parts: list[str], rows: int, scale: float, tp: dist.ProcessGroup) -> Tensor:
    """Returns [rows, parts, 1], with `scale` where one of this rank's rows belongs to a part, and zero elsewhere."""
    scales = torch.zeros(rows, len(parts), 1)
    for piece in tensor_pieces(weight, tp):
        if piece.name in parts:
            scales[piece.rows, parts.index(piece.name)] = scale
    return scales


def with_new_adapters(weights: WeightSource, seed: int, description: ModelDescription) -> WeightSource:
    """Returns `weights`, and adapters that change nothing yet. They are drawn as peft draws them."""

    def read(piece: Piece) -> Tensor:
        if piece.name.endswith(LORA_B):
            return torch.zeros(piece.shape)[piece.box]
        if piece.name.endswith(LORA_A):
            bound, generator = piece.shape[1] ** -0.5, torch.Generator().manual_seed(seed_for(piece.name, seed))
            return torch.empty(piece.shape).uniform_(-bound, bound, generator=generator)[piece.box]
        if piece.name.endswith(LORA_ROWS):
            tokens, columns = description.new_tokens[piece.box[0]], piece.box[1]
            name, shape = piece.name.removesuffix(LORA_ROWS) + ".weight", (description.vocab_size, piece.shape[1])
            span = slice(tokens[0], tokens[-1] + 1)
            return weights(Piece(name, shape, (span, columns), span))[[token - span.start for token in tokens]]
        return weights(piece)

    return read
