"""Muon against torch's, and in every layout."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from commands import call
from communication import Recorder, assert_safe_on_nccl
from exports import WHISPER, tower
from harness import (
    TOLERANCE,
    assert_bitwise,
    assert_same,
    configured,
    joined,
    long,
    make_job,
    merged,
    parallel,
    reference,
    train,
    train_on_rank,
)
from pretrained import answer_losses, causal, store_llava, stored
from torch.optim import _muon
from whole_models import ragged_job, store_qwen

from mimotrain import pgroups
from mimotrain.mimo_models import BuildOptions, ModelDescription, ModelSettings, build_module
from mimotrain.mimo_models.any_decoder.anatomy import Decoder
from mimotrain.mimo_models.estimates.parameters import encoder_matrices
from mimotrain.mimo_models.families.base.encoder import EncoderFamily
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.runtime import muon, whole_matrices
from mimotrain.pretrain.runtime.muon import orthogonalised
from mimotrain.pretrain.runtime.whole_matrices import Matrix, Part, _with_owners

MUON = "optimizer.type=muon optimizer.weight_decay=0.1"
BITWISE = f"{MUON} numerics=bitwise bitwise.max_cp=2 bitwise.max_tp=2"
EXPERTS = "model.language.num_experts=4"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("muon"), clips=[1, 0, 0])


@pytest.fixture
def torch_in_fp32(monkeypatch):
    """torch's Muon iterates in bf16, whatever the weights are."""
    monkeypatch.setattr(_muon, "torch", SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32}))


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (1, 5)])
def test_in_bf16_the_iteration_is_torch_s_to_the_bit(shape):
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    lr = 1 / max(1, shape[0] / shape[1]) ** 0.5
    torch.optim.Muon([weight], lr, weight_decay=0, momentum=0).step()
    assert orthogonalised(weight.grad.bfloat16()).equal(-weight.detach().bfloat16())


def test_steps_end_on_the_weights_of_torch_s_muon_and_adamw(tmp_path, torch_in_fp32):
    store_llava(tmp_path / "in", vision_feature_layer=-1)
    job = make_job(tmp_path, [1, 0, 2, 1, 1, 1])
    options = f"{MUON} optimizer.muon_momentum=0.8 optimizer.adam_eps=1e-5 optimizer.clip_grad=0.5"
    options += " optimizer.modules.image.lr=1e-3 optimizer.modules.image.weight_decay=0.5"
    options += f" model.from_pretrained={tmp_path}/in train.train_iters=5 batch.global_batch_size=2"
    steps = train(job, options, output="run").steps
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    ours = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "out").state_dict()

    model = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "in").train()
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "in")
    records, optimizers = json.loads((tmp_path / "train.json").read_text()), []
    hidden = {layer.weight for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)}
    for name, weight in model.named_parameters():
        lr, decay = (1e-3, 0.5) if "vision_tower" in name or "projector" in name else (3e-3, 0.1)
        if weight in hidden:
            optimizers.append(torch.optim.Muon([weight], lr, decay, 0.8, adjust_lr_fn="match_rms_adamw"))
        else:
            optimizers.append(torch.optim.AdamW([weight], lr, eps=1e-5, weight_decay=decay * (weight.dim() > 1)))
    for step in steps:
        model.zero_grad()
        loss = torch.cat([answer_losses(model, processor, records[n], tmp_path) for n in step.sample_ids]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        assert step.loss == pytest.approx(loss.item(), rel=TOLERANCE)
    for name, weight in model.named_parameters():
        assert weight.grad is None or (ours[name] - weight).norm() <= TOLERANCE * weight.norm(), name


def assert_first_step_is_torch_s(job, options, matrices_in):
    """`matrices_in` gives the rows of each matrix in a logical parameter, and none for one of AdamW's."""
    options += " train.train_iters=1 data.valid=null"
    before, after = train(job, f"{MUON} {options} optimizer.lr=0"), train(job, f"{MUON} {options}")
    for name, grad in after.grads[0].items():
        rows = matrices_in(name, grad)
        assert (f"momentum/{name}" in after.moments, f"exp_avg/{name}" in after.moments) == (bool(rows), not rows)
        parts = (each.flatten(0, -2).split(rows) for each in (before.weights[name], grad, after.weights[name]))
        for start, own_grad, end in zip(*parts, strict=True) if rows else ():
            weight = start.clone().requires_grad_()
            weight.grad = own_grad
            torch.optim.Muon([weight], after.steps[0].lr, 0.1, adjust_lr_fn="match_rms_adamw").step()
            assert (end - weight).norm() <= 1e-3 * (weight - start).norm(), name


def hidden(name, values):
    others = "embed", "position", "language.output", "router", "expert_gate"
    return [len(values)] if values.dim() == 2 and not any(word in name for word in others) else []


@pytest.mark.parametrize("more", [EXPERTS, long("model.language.lora.rank=2"), long("model.language.frozen=true")])
def test_each_logical_matrix_is_orthogonalised_apart(job, more, torch_in_fp32):
    assert_first_step_is_torch_s(job, more, hidden)


@pytest.mark.long
def test_the_fused_queries_keys_and_values_of_a_tower_and_a_delta_net_are_taken_apart(tmp_path, torch_in_fp32):
    store_qwen(tmp_path / "model", "qwen3_5_moe")

    def matrices_in(name, x):
        if not name.endswith("qkv.weight"):
            return hidden(name, x)
        return [16, 16, 32] if name.startswith("language") else [len(x) // 3] * 3

    assert_first_step_is_torch_s(ragged_job(tmp_path, "model"), "", matrices_in)


@pytest.mark.long
def test_the_second_tier_s_experts_are_taken_apart(job, tmp_path, torch_in_fp32):
    stored(causal("olmoe", num_experts=4, num_experts_per_tok=2, pad_token_id=None), tmp_path / "model")

    def matrices_in(name, x):
        if ".experts." in name:
            return [x.shape[1]] * len(x)
        return [] if name.endswith("mlp.gate.weight") else hidden(name, x)

    assert_first_step_is_torch_s(job, f"model.language.from_pretrained={tmp_path}/model tokenizer=bytes", matrices_in)


@pytest.mark.parametrize(
    ("kind", "sizes", "expected"),
    [
        ("jetmoe", {"num_local_experts": 3}, 4),
        ("dbrx", {"d_model": 32, "attn_config": {"rope_theta": 1e4}, "ffn_config": {"moe_num_experts": 3}}, 3),
    ],
)
def test_experts_that_are_stored_otherwise_are_found_without_their_routers(kind, sizes, expected):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **sizes)
    matrices = Decoder(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, torch.float32).hidden_matrices
    assert list(matrices.values()).count(3) == expected
    assert not any("router" in key for key in matrices)


OWN_ENCODER = """
import numpy as np
import torch


class Encoder(torch.nn.Module):
    modality, width = "image", 8

    def __init__(self):
        super().__init__()
        self.embedding, self.unused = torch.nn.Linear(24, 8), torch.nn.Linear(8, 8)
        self.block = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def count(self, height, width):
        return 8

    def prepare(self, image):
        return {"rows": torch.tensor(np.array(image.resize((8, 8)))).view(1, 8, 24) / 255}

    def forward(self, inputs, counts):
        return self.block(self.embedding(inputs["rows"])).flatten(0, 1)
"""


@pytest.fixture
def own_encoder(tmp_path):
    (tmp_path / "own.py").write_text(OWN_ENCODER)
    return f"model.encoders.image={json.dumps({'type': f'{tmp_path}/own.py:Encoder'}, separators=(',', ':'))}"


def test_torch_s_own_attention_is_three_matrices(job, own_encoder, torch_in_fp32):
    assert_first_step_is_torch_s(
        job, own_encoder, lambda name, x: [8] * 3 if name.endswith("in_proj_weight") else hidden(name, x)
    )


@pytest.mark.long
@pytest.mark.parametrize("more", ["", "optimizer.type=adamw"])
def test_a_weight_that_no_step_uses_has_a_zero_gradient_under_fsdp2_too(job, own_encoder, more):
    options = f"{MUON} {more} {own_encoder} train.train_iters=2 data.valid=null"
    assert_same(train(job, f"{options} {parallel('fsdp2')}", 2), train(job, options))


def counted_and_built(kinds):
    """For each kind of encoder, the weights that `plan` takes for Muon's, and those that are."""
    groups, found = pgroups.create_groups(pgroups.start(), pgroups.Grid([0])), {}
    pgroups.seed_rngs(groups, 0)
    for kind in kinds:
        language = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4}
        settings = ModelSettings(language=language, encoders={"image": WHISPER} if kind == "whisper" else tower(kind))
        description = ModelDescription.of(settings, tokenizer_size=9, seq_length=64)
        [encoder] = build_module(description, "image", groups, device=torch.device("cpu"), options=BuildOptions())
        shapes = {piece.name: piece.shape for own in encoder.pieces.values() for piece in own if piece.matrix_rows}
        found[kind] = encoder_matrices(description, "image", 1).trainable, sum(map(math.prod, shapes.values()))
    return found


def test_every_tower_and_projector_has_the_matrices_that_plan_counts():
    [found] = run_ranks(counted_and_built, 1, [kind for kind in EncoderFamily.registry if ":" not in kind])
    assert not {kind: counts for kind, counts in found.items() if counts[0] != counts[1]}


@pytest.mark.parametrize(
    ("nproc", "layout", "more"),
    [
        (4, "tp=2 sp ep=2 zero; image colocated", EXPERTS),
        long(3, "zero", "batch.global_batch_size=12"),
        long(3, "no_overlap", "batch.global_batch_size=12"),
        long(3, "fsdp2", "batch.global_batch_size=12"),
        long(2, "mfsdp", ""),
        long(4, "tp=4", "model.language.lora.rank=2"),
        long(4, "pp=2 vpp=2 cp=2 zero", ""),
        long(4, "zero 2_instances", EXPERTS),
        long(5, "zero; image separate tp=2 pp=2", ""),
        long(2, "tp=2", "model.language.architecture=qwen3_5 model.language.linear_attention_freq=2"),
    ],
)
def test_the_promise_holds(job, nproc, layout, more):
    assert_same(train(job, f"{MUON} {more} {parallel(layout)}", nproc), reference(job, f"{MUON} {more}"))


@pytest.mark.parametrize(
    ("first", "second", "more"),
    [
        ((2, "tp=2"), (3, "zero"), "precision=bf16"),
        long((2, "ep=2 zero"), (4, "tp=2 sp pp=2"), EXPERTS),
        long((2, "cp=2 zero"), (3, "tp=2; image separate"), "model.language.lora.rank=2"),
    ],
)
def test_a_resume_in_another_layout_keeps_the_bits(job, tmp_path, first, second, more):
    options = f"{BITWISE} {more}"
    before = train(job, f"{options} train.exit_interval=2 {parallel(first[1])}", first[0], output=tmp_path)
    after = train(job, f"{options} {parallel(second[1])}", second[0], output=tmp_path)
    assert_bitwise(joined(before, after), reference(job, options))
    with pytest.raises(ConfigError, match=r"cannot be resumed with optimizer.type=adamw \(was muon\)"):
        train(job, f"{options} optimizer.type=adamw train.train_iters=5", output=tmp_path)


def in_short_rounds(config):
    """Returns a rank's outcome, how many matrices it has orthogonalised, and its communication."""
    shapes, recorder = [], Recorder()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole_matrices, "_ELEMENTS_AT_ONCE", 2000)
        patch.setattr(muon, "orthogonalised", lambda x: shapes.append(x.shape) or orthogonalised(x))
        return recorder.watch(train_on_rank, config), len(shapes), recorder.calls


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "more"), [("tp=2", ""), ("pp=2 ep=2 zero; image colocated tp=2; audio colocated", EXPERTS)]
)
def test_one_rank_orthogonalises_each_matrix_in_rounds_that_are_safe_on_nccl(job, layout, more):
    config = configured(job, f"{MUON} {more} {parallel(layout)}")
    outcomes, counts, calls = zip(*run_ranks(in_short_rounds, 4, config), strict=True)
    expected = reference(job, f"{MUON} {more}")
    assert_same(merged(outcomes), expected)
    assert sum(counts) == 4 * sum(name.startswith("momentum/") for name in expected.moments) and min(counts) > 0
    assert_safe_on_nccl(calls)


def test_owners_share_the_work_and_keep_what_they_hold():
    parts = [Part(Matrix(f"m{n}", (8, 8), (8,)), ((0, 8), (0, 8)), 0, 64) for n in range(8)]
    assert sorted(task.owner for task in _with_owners([parts, [], [], []])) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert [task.owner for task in _with_owners([parts[n::4] for n in range(4)])] == [0, 1, 2, 3] * 2


def test_its_momentum_is_refused_under_adamw(job):
    with pytest.raises(ConfigError, match="muon_momentum does nothing for type adamw"):
        train(job, "optimizer.muon_momentum=0.9")
