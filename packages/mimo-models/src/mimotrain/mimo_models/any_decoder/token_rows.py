"""The pass that lets LoRA train the rows of new tokens in one of transformers' decoders."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError
from ..layers.token_rows import OwnRows
from ..lora import LORA_ROWS
from ..parameters.tensors import TensorSpecs, unsplit
from .modeling import TransformersModel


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
