"""Windows and runs that see ahead, against attention under a mask of the whole row."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import assert_bitwise, assert_same, long, make_job, parallel, reference, train
from torch.nn.attention import varlen

from mimotrain.mimo_models import ModelSettings, training_flops
from mimotrain.mimo_models.layers import kernels
from mimotrain.mimo_models.layers.attention import core
from mimotrain.mimo_models.layers.attention.context_parallel import own_part
from mimotrain.mimo_models.layers.attention.masks import AttentionOptions
from mimotrain.mimo_models.layers.tiling.base import Axis

WINDOWED = "model.language.architecture=mistral model.language.sliding_window=7"


def masked(query, key, value, bounds, window, runs=(), scale=None):
    """Every score, under a mask that is written out token by token."""
    seen = torch.zeros(len(query), len(query), dtype=torch.bool)
    for start, end in pairwise(bounds):
        for token in range(start, end):
            last = next((stop for first, stop in runs if first <= token < stop), token + 1)
            seen[token, max(start, token - window + 1) if window else start : last] = True
    heads = (x.transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads, attn_mask=seen, scale=scale, enable_gqa=True).transpose(0, 1)


def ours(query, key, value, bounds, window, runs=(), scale=None, blocks=1):
    if blocks == 1:
        config = SimpleNamespace(attention_dropout=0.0, tiling=SimpleNamespace(blocks=Axis(1)))
        return core.FusedAttention(config, scale=scale, window=window)(query, key, value, torch.tensor(bounds), runs)
    options, row = AttentionOptions(0.0, scale, window), torch.cat([key, value], dim=-1)
    order = own_part(torch.arange(len(query)), Axis(blocks))
    parts = enumerate(query[order].chunk(blocks))
    outputs = [core._attend_block(own, row, options, bounds, runs, block, blocks) for block, own in parts]
    return torch.cat(outputs)[order.argsort()]


def inputs(tokens, value_size=8):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, 4, 8), (tokens, 2, 8), (tokens, 2, value_size)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("blocks", [1, 2, 3])
@pytest.mark.parametrize("window", [None, 1, 5, 300, 700])
@pytest.mark.parametrize(("runs", "value_size"), [((), 12), (((1, 3), (30, 420), (421, 430), (706, 720)), 6)])
def test_outputs_and_gradients_are_those_of_the_whole_mask(window, runs, value_size, blocks):
    bounds, parts = tuple(accumulate([0, 4, 1, 700, 15])), inputs(720, value_size)
    found, expected = ours(*parts, bounds, window, runs, 0.2, blocks), masked(*parts, bounds, window, runs, 0.2)
    torch.testing.assert_close(found, expected)
    grads = (torch.autograd.grad(x.sin().sum(), parts) for x in (found, expected))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def saved_bytes(tokens, blocks):
    storages, runs = {}, tuple((start, start + 64) for start in range(100, tokens, 512))

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        ours(*inputs(tokens), (0, tokens), 300, runs, blocks=blocks)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("blocks", [1, 2])
def test_memory_is_linear_in_the_row(blocks):
    short, middle, longest = (saved_bytes(tokens, blocks) for tokens in (4096, 8192, 12288))
    assert longest - middle == pytest.approx(middle - short, rel=0.01)
    assert (longest - middle) / 4096 < 1000  # A copy of the mask in each call would take 2,200 for each token.


@pytest.mark.parametrize("off_by", [0, 1])
def test_the_ragged_kernel_gets_the_window_only_if_it_counts_it_rightly(monkeypatch, off_by):
    calls = []

    def flash(query, key, value, bounds, *unused, window_size, enable_gqa, scale=None):
        calls.append((window_size, scale))
        return masked(query, key, value, bounds.tolist(), window_size[0] + 1 + off_by, scale=scale)

    monkeypatch.setattr(varlen, "varlen_attn", flash)
    monkeypatch.setattr(core, "varlen_attention", kernels.probed_varlen)
    arguments = *inputs(40), (0, 30, 40), 9, (), 0.2
    torch.testing.assert_close(ours(*arguments), masked(*arguments))
    assert (((8, 0), 0.2) in calls) == (not off_by)


def test_flops_count_the_pairs_within_the_window():
    sizes = {"architecture": "qwen3", "num_layers": 3, "hidden_size": 8, "num_attention_heads": 2}
    full, windowed = (
        training_flops(ModelSettings(language=sizes | more), 10)
        for more in ({}, {"sliding_window": 3, "window_attn_skip_freq": 3})
    )
    assert windowed.language(3, 1) == full.language(3, 1)
    # Of five tokens, the fourth misses one and the fifth two, in two blocks of three.
    assert full.language(5, 1) - windowed.language(5, 1) == 3 * full.per_pair * 2 / 3


SIX_BLOCKS = {"num_layers": 6, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 10}


@pytest.mark.parametrize(
    ("architecture", "window", "frequency"),
    [
        ("gemma3", None, 1),
        ("gemma3", None, None),
        ("gemma3", 3, 7),
        ("qwen2", 3, (0, 0, 1, 1, 1, 1)),
        ("qwen3", 3, None),
    ],
)
def test_an_export_s_config_gives_the_same_windows_again(tmp_path, architecture, window, frequency):
    keys = {"architecture": architecture, "sliding_window": window, "window_attn_skip_freq": frequency}
    ours = ModelSettings(language=SIX_BLOCKS | keys).language.native
    ours.config().save_pretrained(tmp_path)
    again = ModelSettings(from_pretrained=str(tmp_path))
    again.check_pretrained()
    assert [*map(again.language.native.window, range(6))] == [*map(ours.window, range(6))]


@pytest.mark.parametrize(("architecture", "frequency"), [("qwen3", 1), ("gemma3", (0,) * 6)])
def test_a_window_that_no_block_has_is_refused(architecture, frequency):
    keys = {"architecture": architecture, "sliding_window": 3, "window_attn_skip_freq": frequency}
    with pytest.raises(ValueError, match="sliding_window does nothing"):
        ModelSettings(language=SIX_BLOCKS | keys)


@pytest.mark.parametrize(("nproc", "layout"), [(2, "cp=2"), long(4, "tp=2 sp cp=2 selective")])
def test_the_promise_holds(tmp_path, nproc, layout):
    job = make_job(tmp_path)
    assert_same(train(job, f"{WINDOWED} {parallel(layout)}", nproc), reference(job, WINDOWED))


@pytest.mark.long
def test_every_layout_has_the_same_bits(tmp_path):
    job, options = make_job(tmp_path), f"{WINDOWED} numerics=bitwise bitwise.max_cp=2 precision=bf16"
    assert_bitwise(train(job, f"{options} {parallel('tp=2 cp=2')}", 4), reference(job, options))
