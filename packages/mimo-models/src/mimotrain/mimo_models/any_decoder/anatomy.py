"""Builds one of transformers' decoders without its weights, and finds the parts that every decoder has."""

import contextlib
import random
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError
from ..lora import LinearLayer

_ROUTED = re.compile(r"(^|\.)(experts|router|gate)(\.|$)")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """In the block, the host's random generators start alike every time, and transformers logs only errors."""
    states, level = (random.getstate(), np.random.get_state()), transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            transformers.logging.set_verbosity(level)


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:  # Tying registers a parameter again.
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


class Decoder:
    """A causal language model of transformers'. Its parameters are on the meta device until `materialize`."""

    def __init__(
        self, model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype, untie: bool = False
    ) -> None:
        self.name = model_class.__name__
        try:
            # Not the meta device for everything: buffers, such as rotary frequencies, are computed as it is built.
            with undisturbed(), nn.modules.module.register_module_parameter_registration_hook(_without_memory):
                self.model = model_class._from_config(config, dtype=dtype)
            embedding = self.model.get_input_embeddings()
            self.head: nn.Module | None = self.model.get_output_embeddings()
        except Exception as error:
            raise ModelError(f"transformers cannot build {self.name} from its config: {error!r:.300}") from error
        if not isinstance(embedding, nn.Embedding):
            raise ModelError(f"{self.name} cannot be trained here, because it has no one table of token embeddings.")
        self.embedding = embedding
        if whole := [key for key, each in self.model.named_parameters() if not each.is_floating_point()]:
            raise ModelError(f"{self.name} cannot be trained here, because its parameter {whole[0]} holds integers.")
        if untie and self.head and self.is_tied:
            self.head.weight = nn.Parameter(torch.empty_like(self.embedding.weight))
        self.keys = {self._logical(key, each): key for key, each in self.model.named_parameters()}
        """transformers' key for each logical parameter. The two tables have our usual names, and the rest theirs."""
        state = self.model.state_dict()
        self.buffer_keys = [key for key, _ in self.model.named_buffers() if key in state]
        """Those of the buffers that are stored with the weights, such as a router's bias."""

    def _logical(self, key: str, parameter: Tensor) -> str:
        if parameter is self.embedding.weight:
            return "embedding.weight"
        return "output.weight" if parameter is getattr(self.head, "weight", None) else key

    @property
    def is_tied(self) -> bool:
        return getattr(self.head, "weight", None) is self.embedding.weight

    def materialize(self, values: Callable[[str, Tensor], Tensor]) -> None:
        """Gives each parameter `values` of its logical name and itself. Tied ones stay tied."""
        for name, key in self.keys.items():
            parameter = self.model.get_parameter(key)
            torch.utils.swap_tensors(parameter, nn.Parameter(values(name, parameter), parameter.requires_grad))

    def path_of(self, module: nn.Module) -> str:
        return next(path for path, each in self.model.named_modules() if each is module)

    @property
    def table_paths(self) -> dict[str, str]:
        """Where the model has its `embedding` and, if that is a module with a weight, its `output` layer."""
        tables = {"embedding": self.embedding, "output": self.head}
        return {name: self.path_of(table) for name, table in tables.items() if table and hasattr(table, "weight")}

    @property
    def first_position(self) -> int:
        """Models such as RoBERTa keep a row of their learnt positions for padding, and count on from there."""
        tables = (each for path, each in self.model.named_modules() if path.endswith(".position_embeddings"))
        return max((row + 1 for each in tables if (row := getattr(each, "padding_idx", None)) is not None), default=0)

    @cached_property
    def blocks(self) -> nn.ModuleList:
        """The largest list of modules in the innermost model that has the embedding, and so not in a tower."""
        holders = [each for each in self.model.modules() if isinstance(each, PreTrainedModel)]
        text = [each for each in holders if self.embedding in each.modules()][-1]
        lists = [each for each in text.modules() if isinstance(each, nn.ModuleList)]
        return max(lists, key=_weights_in_layers, default=nn.ModuleList())

    @cached_property
    def linear_layers(self) -> dict[str, LinearLayer]:
        """Those in the blocks, but for routers and routed experts, by their paths."""
        found = {}
        for path, layer in self.blocks.named_modules(prefix=self.path_of(self.blocks) if self.blocks else ""):
            if isinstance(layer, nn.Linear | Conv1D) and not (_ROUTED.search(path) or "Router" in type(layer).__name__):
                transposed, (rows, columns) = isinstance(layer, Conv1D), layer.weight.shape
                shape = (columns, rows) if transposed else (rows, columns)
                found[path] = LinearLayer(path.rpartition(".")[2], shape, transposed)
        return found

    @cached_property
    def hidden_matrices(self) -> dict[str, int]:
        """How many matrices a parameter holds, by its key: one for a linear layer, and one for each routed expert."""
        found = {f"{path}.weight": 1 for path in self.linear_layers}
        for key, each in self.model.named_parameters():
            layer = self.model.get_submodule(key.rpartition(".")[0])
            is_routed = (".experts." in key or "Experts" in type(layer).__name__) and ".router." not in key
            if is_routed and each.dim() > 1 and not key.endswith("bias"):
                # DBRX has its experts one below the other in two dimensions.
                found[key] = each.shape[:-2].numel() if each.dim() > 2 else getattr(layer, "moe_num_experts", 1)
        return found


def _weights_in_layers(modules: nn.ModuleList) -> int:
    tables = sum(each.weight.numel() for each in modules.modules() if isinstance(each, nn.Embedding))
    return sum(each.numel() for each in modules.parameters()) - tables
