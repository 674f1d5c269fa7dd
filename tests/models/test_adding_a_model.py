"""The family that the manual works through, and the other choices that a family has, against transformers."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from pretrained import TEXT, causal, stored

from mimotrain import pgroups
from mimotrain.data_collate import load_tokenizer
from mimotrain.mimo_models import (
    BuildOptions,
    Export,
    ModelDescription,
    ModelError,
    ModelSettings,
    build_module,
    language_parameters,
    starting_weights,
)
from mimotrain.mimo_models.families.base.language import LanguageFamily
from mimotrain.mimo_models.sublayers.attention import Attention
from mimotrain.mimo_models.sublayers.mlp import MLP
from mimotrain.pgroups.testing import run_ranks

MANUAL = Path(__file__).parents[2] / "docs/adding-a-model.md"
LENGTHS = [9, 2, 13]


def define_families():
    """Called on ranks alone, so that other tests do not see these."""
    example = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    exec(example, {"__package__": "mimotrain.mimo_models.families", "__name__": "example"})

    class GatedGelu(LanguageFamily):
        name, model_types, activation = "gated_gelu", ("llama",), "gelu_pytorch_tanh"

    class PlainGelu(LanguageFamily):
        name, model_types, activation = "plain_gelu", ("arcee",), "gelu"

        def mlp(self, block):
            return MLP(self.settings, gated=False)

    class BiasedGate(LanguageFamily):
        name, model_types, activation = "biased_gate", ("seed_oss",), "gelu"

        def mixer(self, block):
            return Attention(self.settings, qkv_bias=True, output_bias=True)

        def mlp(self, block):
            return MLP(self.settings, bias=True)

        @classmethod
        def read(cls, config):
            config.attention_bias = config.mlp_bias = False  # Or the base class would refuse them.
            return super().read(config)

        def config_values(self):
            return super().config_values() | {"mlp_bias": True, "attention_out_bias": True}


MODELS = {
    "starcoder2": {"norm_epsilon": 1e-3, "sliding_window": 5},
    "llama": {"hidden_act": "gelu_pytorch_tanh"},
    "arcee": {"hidden_act": "gelu"},
    "seed_oss": {"hidden_act": "gelu", "head_dim": 8, "mlp_bias": True, "attention_out_bias": True},
}


def described(folder, **more):
    settings = ModelSettings(language={"from_pretrained": str(folder), **more})
    return ModelDescription.of(settings, tokenizer_size=TEXT["vocab_size"], seq_length=32)


def whole_weights(model):
    """Every logical parameter, from the pieces of all ranks."""
    own = [(piece, model.get_parameter(key).data[piece.rows]) for key in model.pieces for piece in model.pieces[key]]
    shares, weights = [None] * dist.get_world_size(), {}
    dist.all_gather_object(shares, [(piece, values.tolist()) for piece, values in own])
    for piece, values in (pair for share in shares for pair in share):
        weights.setdefault(piece.name, torch.zeros(piece.shape))[piece.box] = torch.tensor(values)
    return weights


def compare_on_two_ranks(folder):
    define_families()
    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(2), tp=2))
    pgroups.seed_rngs(groups, 0)
    tokens, labels = torch.randint(TEXT["vocab_size"], (2, 1, sum(LENGTHS)), generator=torch.Generator().manual_seed(0))
    row = tokens, torch.cat([torch.arange(length) for length in LENGTHS])[None], torch.tensor([0, *LENGTHS]).cumsum(0)

    def their_logits(model):
        return torch.cat([model(sample).logits for sample in tokens.split(LENGTHS, dim=1)], dim=1)

    for kind, options in MODELS.items():
        own = folder / kind
        theirs = stored(causal(kind, **options), own / "in")
        dist.barrier()  # transformers saves on rank 0 alone.
        description = described(own / "in")
        [ours] = build_module(description, "language", groups, device=world.device)
        assert sum(language_parameters(description, 2, 1, 1, 1, 0)) == sum(map(torch.numel, ours.parameters()))
        logits = their_logits(theirs)
        torch.testing.assert_close(ours(*row), logits, rtol=1e-4, atol=1e-4)

        F.cross_entropy(logits[0], labels[0]).backward()
        ours(*row, labels).mean().backward()
        for parameter in theirs.parameters():  # Saved as weights, their gradients come in under our names.
            parameter.data = parameter.grad
        theirs.save_pretrained(own / "gradients")
        dist.barrier()
        gradients = starting_weights(described(own / "gradients"), "language")
        for key, pieces in ours.pieces.items():
            for piece in pieces:
                found = ours.get_parameter(key).grad[piece.rows]
                torch.testing.assert_close(found, gradients(piece), rtol=1e-4, atol=1e-5)

        description, split = described(own / "in", lora={"rank": 2}), BuildOptions(sequence_parallel=True)
        [adapted] = build_module(description, "language", groups, device=world.device, options=split)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.add_(0.05)
        weights = whole_weights(adapted)
        if world.rank == 0:
            Export(description, list(weights), weights.__getitem__, load_tokenizer("bytes"), [0]).write(own / "out")
        dist.barrier()
        merged = their_logits(transformers.AutoModelForCausalLM.from_pretrained(own / "out"))
        assert (merged - logits).abs().max() > 0.01
        torch.testing.assert_close(adapted(*row), merged, rtol=1e-4, atol=1e-4)


def test_a_family_s_choices_give_transformers_numbers_under_tp_and_with_lora(tmp_path):
    run_ranks(compare_on_two_ranks, 2, tmp_path)


def build_what_is_not_declared():
    class Mismatched(LanguageFamily):
        name = "mismatched"

        def mlp(self, block):
            return MLP(self.settings, bias=True)  # Attention then gets biases too.

    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(1)))
    pgroups.seed_rngs(groups, 0)
    language = {"architecture": "mismatched", "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    description = ModelDescription.of(ModelSettings(language=language), tokenizer_size=9, seq_length=8)
    build_module(description, "language", groups, device=world.device)


def test_a_tensor_that_no_sublayer_declares_is_refused():
    with pytest.raises(ModelError, match=r"linear_proj\.bias is built with the shape \(8,\), but declared with none"):
        run_ranks(build_what_is_not_declared, 1)
