"""Rows that train in place of some of a frozen embedding's or output layer's."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .linear import Lookup
from .main_grad import WeightGradients
from .tiling.base import Tiling
from .tiling.tiles import Tiled, each


class OwnRows(NamedTuple):
    """The rows that stand in for some of one slice of the output layer."""

    places: Tensor
    """[rows]: which of that slice's rows they replace."""
    values: Tensor
    """[rows, width]"""


class TokenRows:
    """Gives a table the parameter `token_rows`, with a row for each of some tokens. Every rank holds it whole.

    It belongs to the table's module so that the data-parallel wrappers fetch it when they would fetch the table.
    """

    def __init__(self, table: torch.nn.Module, tokens: tuple[int, ...], width: int) -> None:
        """`tokens` are in rising order."""
        table.token_rows = torch.nn.Parameter(torch.empty(len(tokens), width))
        self._table, self._tokens = table, torch.tensor(tokens)

    @property
    def weight(self) -> Tensor:
        return cast(Tensor, self._table.token_rows)

    def in_embeddings(self, embeddings: Tensor, tokens: Tensor, sums: WeightGradients) -> Tensor:
        """Returns the table's `embeddings` of `tokens`, with these rows in their places."""
        own = self._tokens.to(tokens.device, non_blocking=True)
        rows = torch.searchsorted(own, tokens.contiguous()).clamp_(max=len(own) - 1)
        return torch.where((own[rows] == tokens).unsqueeze(-1), Lookup.apply(rows, self.weight, sums), embeddings)

    def in_logits(self, logits: Tiled, hidden: Tiled) -> Tiled:
        """Returns the table's `logits` for the whole vocabulary, with those of these rows in their places."""
        tokens = self._tokens.to(self.weight.device)
        return each(lambda logits, x, rows: logits.index_copy(1, tokens, x @ rows.T), logits, hidden, self.weight)

    def write_into(self, table: Tensor) -> None:
        """Puts these rows in their places in a copy of the whole table."""
        table.index_copy_(0, self._tokens.to(table.device, non_blocking=True), self.weight)

    def by_slice(self, size: int, tiling: Tiling[Any]) -> list[OwnRows]:
        """Returns the rows in each of this rank's slices of `size` tokens. Every rank gets the gradient of all rows."""
        found = []
        for index, rows in zip(tiling.slices.own, tiling.copies(tiling.part(self.weight)), strict=True):
            start, stop = torch.searchsorted(self._tokens, torch.tensor([index, index + 1]) * size).tolist()
            places = self._tokens[start:stop] - index * size
            found.append(OwnRows(places.to(rows.device, non_blocking=True), rows[start:stop]))
        return found
