"""The pass that gives one of transformers' decoders its adapters, and the rows of its new tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError
from ..layers.token_rows import OwnRows
from ..lora import LORA_A, LORA_B, LORA_ROWS, LinearLayer, LoraSettings
from ..parameters.tensors import TensorSpecs, unsplit
from .modeling import TransformersModel


class AdaptedLayer(nn.Module):
    """Adds a multiple of B A x to a layer's output. A model that reads its `weight` instead gets the merged one."""

    def __init__(self, layer: Any, kind: LinearLayer, lora: LoraSettings) -> None:
        super().__init__()
        self.layer, self._scale, self._transposed = layer, lora.scale, kind.transposed
        self.a = nn.Parameter(torch.empty(lora.rank, kind.shape[1]))
        self.b = nn.Parameter(torch.empty(kind.shape[0], lora.rank))

    @property
    def weight(self) -> Tensor:
        update = self._scale * (self.b @ self.a)
        return self.layer.weight + (update.T if self._transposed else update)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    def forward(self, x: Tensor, *more: object) -> Tensor:
        if type(self.layer) in (nn.Linear, Conv1D):
            return self.layer(x).add(F.linear(F.linear(x, self.a), self.b), alpha=self._scale)
        return torch.func.functional_call(self.layer, {"weight": self.weight}, (x, *more))  # It may do anything.


def add_adapters(chunk: TransformersModel, specs: TensorSpecs, lora: LoraSettings) -> TensorSpecs:
    """Freezes a chunk and wraps its target layers. Takes the specs of its tensors, and returns the new ones."""
    chunk.requires_grad_(False)
    specs = dict(specs)
    for name in chunk.settings.adapted_layers:
        kind, path = chunk.anatomy.linear_layers[name], f"model.{name}"
        layer = chunk.get_submodule(path)
        for own, _ in layer.named_parameters():
            specs[f"{path}.layer.{own}"] = specs.pop(f"{path}.{own}")
        specs[f"{path}.a"] = unsplit(name + LORA_A, lora.rank, kind.shape[1], hidden_matrices=1)
        specs[f"{path}.b"] = unsplit(name + LORA_B, kind.shape[0], lora.rank, hidden_matrices=1)
        chunk.set_submodule(path, AdaptedLayer(layer, kind, lora))
    return specs


def add_token_rows(chunk: TransformersModel, new_tokens: tuple[int, ...]) -> TensorSpecs:
    """Lets the rows of `new_tokens` train in a frozen embedding and output layer. Returns the specs of those."""
    decoder, tokens, specs = chunk.anatomy, torch.tensor(new_tokens), {}
    embedding: Any = decoder.embedding
    head: Any = decoder.head
    if type(head) is not nn.Linear or not chunk.findings.plain_embedding:
        raise ModelError(
            f"LoRA cannot train the rows of new tokens in {decoder.name}, whose embedding or output layer is of a kind "
            "of its own. Train without LoRA, or with the model's own tokenizer."
        )
    holder: Any = embedding if decoder.is_tied else head
    for name, table in {"output": holder, "embedding": embedding}.items():
        table.token_rows = nn.Parameter(torch.empty(len(tokens), table.weight.size(1)))
        specs[f"model.{decoder.path_of(table)}.token_rows"] = unsplit(name + LORA_ROWS, *table.token_rows.shape)

    def in_embeddings(module: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        own = tokens.to(embedded.device, non_blocking=True)
        rows = torch.searchsorted(own, inputs[0].contiguous()).clamp_(max=len(own) - 1)
        values = F.embedding(rows, embedding.token_rows) * getattr(embedding, "embed_scale", 1)
        return torch.where((own[rows] == inputs[0]).unsqueeze(-1), values.to(embedded.dtype), embedded)

    def output_rows() -> OwnRows:
        return OwnRows(tokens.to(holder.token_rows.device, non_blocking=True), holder.token_rows)

    def in_logits(module: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        places, rows = output_rows()
        return logits.index_copy(
            -1, places, F.linear(inputs[0], rows, None if head.bias is None else head.bias[places])
        )

    embedding.register_forward_hook(in_embeddings, prepend=True)
    head.register_forward_hook(in_logits)
    chunk.output_rows = output_rows
    return specs
