"""What the parameters of a plain torch module are, judged by the layers that hold them."""

from torch import nn


def hidden_matrices(module: nn.Module, key: str) -> int:
    """Returns `TensorSpec.hidden_matrices` for a parameter. A layer named qkv holds three, and an embedding none."""
    path, _, own = key.rpartition(".")
    if own != "weight" or "embed" in path or not isinstance(layer := module.get_submodule(path), nn.Linear):
        return 0
    return 3 if path.endswith("qkv") and layer.out_features % 3 == 0 else 1
