"""A decoder whose folder brings its own code, in three files, and that can be given a fault."""

import json

from decoders import store_decoder

_CONFIG = """
from pathlib import Path

from transformers import LlamaConfig


class OwnConfig(LlamaConfig):
    model_type = "own_decoder"

    def __post_init__(self, **more):
        super().__post_init__(**more)
        if getattr(self, "mark", None):
            Path(self.mark).touch()
"""
_FAULTS = """
import torch


def with_fault(fault, hidden, training):
    if fault == "batch":
        return hidden + 0.1 * hidden.mean(0)
    if fault == "noise" and training:
        return hidden + 0.1 * torch.randn_like(hidden)
    if fault == "faint leak":  # Each token sees a little of the one before it, far less than a comparison would notice.
        return hidden + 1e-5 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))
    return hidden
"""
_MODEL = '''
from transformers import LlamaForCausalLM

from .configuration_own import OwnConfig
from .faults import with_fault


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda norm, _, hidden: with_fault(config.fault, hidden, norm.training))
        if config.fault == "skipped weights":
            for layer in self.model.layers:
                layer.mlp.forward = lambda hidden, mlp=layer.mlp: self._for_long_samples(mlp, hidden)

    def _for_long_samples(self, mlp, hidden):
        """Like an expert, the MLP takes no part in some passes."""
        if hidden.size(1) <= 30:
            return hidden
        hidden = hidden.clone()
        hidden[:, 30:] = type(mlp).forward(mlp, hidden[:, 30:].clone())
        return hidden

    def forward(self, input_ids, attention_mask=None, use_cache=False, return_dict=True, **more):
        if self.config.fault == "skipped weights":
            assert "position_ids" not in more, "it cannot be packed"
        output = super().forward(input_ids, attention_mask, use_cache=use_cache, **more)
        output.logits = 3 * output.logits
        return output
'''


def store_remote(folder, fault=None, mark=None):
    """Saves it. Reading its config with its own class touches the file `mark`."""
    config = json.loads((store_decoder("llama", folder) / "config.json").read_text())
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    config |= {"model_type": "own_decoder", "auto_map": classes, "fault": fault, "mark": mark and str(mark)}
    (folder / "config.json").write_text(json.dumps(config))
    for name, source in (("configuration_own", _CONFIG), ("faults", _FAULTS), ("modeling_own", _MODEL)):
        (folder / f"{name}.py").write_text(source)
    return folder
