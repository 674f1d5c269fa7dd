"""The projectors of Qwen's towers."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Join(torch.nn.Module):
    """Stands in a tower for a merger. It puts the patches of each token, which follow one another, side by side."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        self.patches = patches

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.reshape(-1, self.patches * hidden.size(1))


class Merger(torch.nn.Module):
    """A norm, over each patch or over the whole token, and an MLP."""

    def __init__(self, norm: torch.nn.LayerNorm | torch.nn.RMSNorm, inputs: int, width: int) -> None:
        super().__init__()
        self.input_norm, self.up, self.down = norm, torch.nn.Linear(inputs, inputs), torch.nn.Linear(inputs, width)

    def forward(self, rows: Tensor) -> Tensor:
        normed = self.input_norm(rows.unflatten(1, (-1, len(self.input_norm.weight)))).flatten(1)
        return self.down(F.gelu(self.up(normed)))


class Mergers(Merger):
    """Takes the last block's rows with each deepstack level's beside them, and gives their features side by side."""

    def __init__(self, hidden: int, patches: int, width: int, *, levels: int, rms_norm: bool, eps: float) -> None:
        inputs = hidden * patches
        super().__init__((torch.nn.RMSNorm if rms_norm else torch.nn.LayerNorm)(hidden, eps), inputs, width)
        self.levels = torch.nn.ModuleList(Merger(torch.nn.LayerNorm(inputs, eps), inputs, width) for _ in range(levels))

    def forward(self, rows: Tensor) -> Tensor:
        last, *earlier = rows.chunk(1 + len(self.levels), dim=1)
        levels = [merger(part) for merger, part in zip(self.levels, earlier, strict=True)]
        return torch.cat([super().forward(last), *levels], dim=1)
