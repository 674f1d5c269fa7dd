"""What the parameters of a plain torch module are, judged by the layers that hold them."""

from torch import nn

_IN_ATTENTION = {"in_proj_weight": 3, "q_proj_weight": 1, "k_proj_weight": 1, "v_proj_weight": 1}


def hidden_matrices(module: nn.Module, key: str) -> int:
    """Returns `TensorSpec.hidden_matrices` for a parameter. A layer named qkv holds three, and an embedding none.

    A layer that multiplies by a parameter of its own lists that in `matrix_parameters`.
    """
    path, _, own = key.rpartition(".")
    layer = module.get_submodule(path)
    if "embed" in path:
        return 0
    if isinstance(layer, nn.MultiheadAttention):
        return _IN_ATTENTION.get(own, 0)
    if isinstance(layer, nn.Linear) and own == "weight":
        return 3 if path.endswith("qkv") and layer.out_features % 3 == 0 else 1
    return int(own in getattr(layer, "matrix_parameters", ()))
