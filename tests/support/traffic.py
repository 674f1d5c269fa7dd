"""Counts the operations that torch runs, and the bytes that they read and write."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATING = ("empty", "new_empty", "empty_like", "empty_strided", "_efficientzerotensor", "_unsafe_view")


class Traffic(TorchDispatchMode):
    """Leaves out views and allocations, which launch no kernel. Each operand counts once, and so does each result."""

    def __init__(self):
        super().__init__()
        self.operations = self.bytes = 0
        self.seen = Counter()
        """Operations by their name and the shape of their first result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        results = _tensors(result)
        if results and not func.is_view and name not in _ALLOCATING:
            operands = _tensors([args, {key: value for key, value in (kwargs or {}).items() if key != "out"}])
            self.operations += 1
            self.bytes += sum(x.nbytes for x in (*operands, *results))
            self.seen[name, tuple(results[0].shape)] += 1
        return result


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
