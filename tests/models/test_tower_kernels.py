"""Towers and attention take the kernels that are fast and repeatable on a GPU, and give transformers' results."""

import functools
import importlib.util
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same, configured, long, parallel, reference, train
from pretrained import SIZES
from torch.nn.attention import varlen
from traffic import Traffic
from whole_models import ragged_job, store_smolvlm, their_losses

from mimotrain.mimo_models import EncoderSettings, Kernels, LanguageSettings
from mimotrain.mimo_models.layers import kernels
from mimotrain.mimo_models.layers.attention import core
from mimotrain.mimo_models.sublayers.delta_net import kernels as rules
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import pretrain

TOWER = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "patch_size": 4}
GRIDS = torch.tensor([[1, 4, 6], [2, 10, 2], [1, 2, 2], [1, 6, 4], [1, 12, 10], [1, 2, 10]])
PLAIN = F.scaled_dot_product_attention


def towers(device="cpu", **settings):
    """Returns the family, the tower that we train, and transformers' own with the same weights."""
    family = EncoderSettings(**TOWER | settings).family
    torch.manual_seed(0)
    ours, theirs = family.build_tower(), family.build_exported()
    for parameter in theirs.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    ours.load_state_dict(theirs.state_dict())
    return family, ours.to(device), theirs.to(device)


def results(tower, forward):
    """Returns the output and every gradient, and the names of the operations that ran."""
    with Traffic() as traffic:
        output = forward(tower)
        output.sin().mean().backward()
    found = {"output": output} | {key: parameter.grad for key, parameter in tower.named_parameters()}
    return found, " ".join(name for name, _ in traffic.seen)


def patches(device="cpu"):
    pixels = torch.randn(int(GRIDS.prod(1).sum()), 96, generator=torch.Generator().manual_seed(1))
    return {"pixel_values": pixels.to(device), "grid_thw": GRIDS}


def flash(query, key, value, bounds, key_bounds, longest, longest_key, *, window_size, enable_gqa=True):
    """Stands in for torch's `varlen_attn`."""
    assert longest == bounds.diff().max()
    items = [[x[a:b].transpose(0, 1) for x in (query, key, value)] for a, b in pairwise(bounds.tolist())]
    return torch.cat([PLAIN(*qkv, is_causal=window_size == (-1, 0), enable_gqa=True).transpose(0, 1) for qkv in items])


@pytest.mark.parametrize("ragged_kernel", [False, True])
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_qwen_s_tower_has_no_convolution_and_one_attention_call_in_a_block(kind, ragged_kernel, monkeypatch):
    family, ours, theirs = towers(type=kind)
    expected, _ = results(theirs, lambda tower: family.encode(tower, patches(), []))
    calls = []

    def probed(*args):
        kernel = kernels.probed_varlen(*args)
        return lambda *inputs: calls.append(len(inputs[0])) or kernel(*inputs)

    if ragged_kernel:
        monkeypatch.setattr(varlen, "varlen_attn", flash)
        monkeypatch.setattr(core, "varlen_attention", probed)
    found, operations = results(ours, lambda tower: family.encode(tower, patches(), []))
    torch.testing.assert_close(found, expected)
    assert "convolution" not in operations
    assert calls == [GRIDS.prod(1).sum()] * TOWER["num_layers"] * ragged_kernel


def test_the_ragged_kernel_may_be_probed_inside_a_recomputed_block(monkeypatch):
    family, ours, theirs = towers(type="qwen3_vl")
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    monkeypatch.setattr(varlen, "varlen_attn", flash)
    monkeypatch.setattr(core, "varlen_attention", probe := functools.cache(kernels.probed_varlen))
    found, expected = (results(x.train(), lambda x: family.encode(x, patches(), []))[0] for x in (ours, theirs))
    torch.testing.assert_close(found, expected)
    assert probe.cache_info().misses == 1 and probe(torch.device("cpu"), torch.float32, 16, False)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_qwen_s_tower_is_as_accurate_as_transformers_in_bf16(kind, gpu_backend):
    device = torch.device("cuda" if gpu_backend == "nccl" else "cpu")
    family, ours, theirs = towers(device, type=kind, hidden_size=144)  # Heads of 72, as in the published models.

    def flat(tower, dtype):
        tower.zero_grad()
        for parameter in tower.parameters():
            parameter.data = parameter.data.to(dtype)
        inputs = patches(device)
        inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
        output, *grads = results(tower, lambda tower: family.encode(tower, inputs, []))[0].values()
        return output.float(), torch.cat([grad.flatten().float() for grad in grads])

    exact, their_bf16, our_bf16 = flat(theirs, torch.float32), flat(theirs, torch.bfloat16), flat(ours, torch.bfloat16)
    for wanted, their_values, our_values in zip(exact, their_bf16, our_bf16, strict=True):
        assert (our_values - wanted).norm() < 1.5 * (their_values - wanted).norm()
    assert device.type == "cpu" or kernels.varlen_attention(device, torch.bfloat16, 72, causal=False)


def cudnn_in_a_run(config):
    """Returns whether cuDNN was allowed in each attention call of transformers' tower."""
    allowed = []

    def noted(query, *args, **options):
        if query.size(-1) == 4:  # The language model's heads are larger.
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return PLAIN(query, *args, **options)

    with patch.object(F, "scaled_dot_product_attention", noted):
        pretrain(config)
    return allowed


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    store_smolvlm(folder / "model", "smolvlm")
    return ragged_job(folder, "model")


def test_a_tower_keeps_off_cudnn_when_it_is_recomputed_too(smolvlm):
    config = configured(smolvlm, f"train.train_iters=1 data.valid=null batch.micro_batch_size=4 {parallel('full')}")
    assert run_ranks(cudnn_in_a_run, 1, config) == [[False] * 2 * SIZES["num_hidden_layers"]]


@pytest.mark.parametrize(
    ("on_gpu", "dtype", "key_heads"), [(True, torch.float32, 6), (True, torch.bfloat16, 2), (False, torch.float32, 2)]
)
def test_keys_are_repeated_only_for_fp32_on_a_gpu(on_gpu, dtype, key_heads):
    query, key, value = torch.randn(2, 9, 10, 8, dtype=dtype).split([6, 2, 2], dim=2)
    expected = PLAIN(*(x.transpose(1, 2) for x in (query, key, value)), is_causal=True, enable_gqa=True)
    with (
        patch.object(torch.Tensor, "is_cuda", on_gpu),
        patch.object(F, "scaled_dot_product_attention", wraps=PLAIN) as kernel,
    ):
        found = core.attend(query, key, value, core.AttentionOptions(), is_causal=True)
    torch.testing.assert_close(found.transpose(1, 2), expected)
    assert (kernel.call_args.args[1].size(1), kernel.call_args.kwargs["enable_gqa"]) == (key_heads, key_heads == 2)


@pytest.mark.parametrize("sides", [(24, 24), (12, 12), (8, 40), (36, 4)])
def test_dinov2_s_positions_are_resized_by_products(sides):
    _, ours, theirs = towers(type="dinov2", image_size=24)
    pixels = torch.randn(2, 3, *sides)
    (found, operations), (expected, _) = (results(x, lambda tower: tower(pixels)[0]) for x in (ours, theirs))
    torch.testing.assert_close(found, expected)
    assert "2d_backward" not in operations


def test_siglip2_s_positions_are_resized_by_products():
    family, ours, theirs = towers(type="siglip2", image_size=24)
    # None is one patch wide, where the interpolation of torch 2.11 is wrong on a CPU.
    shapes = torch.tensor([[6, 6], [2, 17], [1, 9], [2, 17], [4, 5]])
    mask = torch.arange(36) < shapes.prod(1, keepdim=True)
    inputs = {"pixel_values": torch.randn(5, 36, 48), "spatial_shapes": shapes, "pixel_attention_mask": mask}
    (found, operations), (expected, _) = (results(x, lambda x: family.encode(x, inputs, [])) for x in (ours, theirs))
    torch.testing.assert_close(found, expected)
    assert "upsample_bilinear2d_aa_backward" not in operations


@pytest.mark.parametrize(
    ("device", "architecture", "fla", "cause"),
    [
        ("cuda", "qwen3_5", "absent", "Install the extra mimotrain[fla]"),
        ("cuda", "qwen3_5", "wrong", "failed a check on this GPU"),
        ("cuda", "qwen3_5", "right", None),
        ("cuda", "qwen3", "absent", None),
        ("cpu", "qwen3_5", "absent", None),
    ],
)
def test_a_delta_net_without_fla_warns_on_a_gpu(device, architecture, fla, cause, monkeypatch):
    language = LanguageSettings(architecture=architecture, num_layers=4, hidden_size=64, num_attention_heads=2)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: fla != "absent" if name == "fla" else find(name))
    monkeypatch.setattr(rules, "fla_agrees", lambda *unused: fla == "right")
    monkeypatch.setattr(rules, "_fla_works", rules._fla_works.__wrapped__)
    lines = Kernels().warnings(torch.device(device), torch.bfloat16, language)
    assert [cause in line for line in lines] == [True] if cause else not lines


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_smolvlm_s_frozen_blocks_hold_few_tiles_at_a_time(kind, monkeypatch):
    monkeypatch.setattr("mimotrain.mimo_models.families.smolvlm.modeling._TOKENS", 40)  # Two tiles.
    family, ours, theirs = towers(type=kind, image_size=16, frozen=True, ffn_hidden_size=48)
    pixels = 3 * torch.randn(3, 3, 16, 16)
    with Traffic() as traffic:
        found = family.encode(ours.requires_grad_(False).eval(), {"pixel_values": pixels}, [])
    torch.testing.assert_close(found, theirs(pixels).last_hidden_state.flatten(0, 1))
    products = {shape for (name, shape) in traffic.seen if name.startswith("addmm")}
    assert products == {(32, 32), (32, 48), (16, 32), (16, 48)}


FROZEN = "model.encoders.image.frozen=true"


def test_a_frozen_smolvlm_gives_transformers_loss(smolvlm):
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm.parent / "model")
    losses = their_losses(model, transformers.AutoProcessor.from_pretrained(smolvlm.parent / "model"), smolvlm)
    assert reference(smolvlm, FROZEN).steps[0].loss == pytest.approx(losses.mean().item(), 1e-5)


@pytest.mark.parametrize("layout", [long("fsdp2"), long("mfsdp"), long("tp=2 sp full"), long("pp=2; image colocated")])
def test_a_frozen_smolvlm_keeps_the_promise(smolvlm, layout):
    assert_same(train(smolvlm, f"{FROZEN} {parallel(layout)}", 2), reference(smolvlm, FROZEN))
