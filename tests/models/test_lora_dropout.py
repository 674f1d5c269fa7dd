"""Dropout on the adapters' inputs: peft's with the same masks, and the same masks wherever they must be."""

import itertools
import json

import peft
import pytest
import torch
from commands import call
from decoders import loaded, mean_loss, plain_loop, store_decoder, text_job, weight_deviations
from harness import (
    TOLERANCE,
    assert_bitwise,
    assert_same,
    configured,
    joined,
    long,
    make_job,
    parallel,
    train,
    train_on_rank,
)
from pretrained import causal, stored

from mimotrain.mimo_models.lora import dropout, modeling, plain
from mimotrain.pgroups.testing import run_ranks

RATE = 0.25
LORA = f"model.language.lora.rank=4 model.language.lora.dropout={RATE}"
BOTH = f"{LORA} model.encoders.image.lora.rank=3 model.encoders.image.lora.dropout=0.1"
LATENT = " ".join(
    f"model.language.{key}"
    for key in """architecture=deepseek_v3 num_query_groups=null q_lora_rank=8 kv_lora_rank=8 qk_head_dim=8 v_head_dim=8
    qk_pos_emb_head_dim=8 num_experts=4""".split()  # noqa: SIM905
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("dropout"))


def train_and_note_masks(config):
    """Returns a rank's outcome, and the masks that it drew: [adapters, tokens, inputs] for each call of a layer."""
    drawn = []

    def noted(*args):
        assert torch.is_grad_enabled(), "dropout outside training"
        masks = dropout.draw_masks(*args)
        drawn.append(masks.flatten(1, -2))
        return masks

    with pytest.MonkeyPatch.context() as patch:
        for module in (modeling, plain):
            patch.setattr(module, "draw_masks", noted)
        return train_on_rank(config), drawn


def with_adapter(run, folder):
    status, notes = call("export", run, folder, "--adapter")
    assert status == 0, notes
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(loaded(base), folder, is_trainable=True)


class GivenMasks(torch.nn.Module):
    """Stands for one of peft's dropouts. Our row has one more token, and our last block computes only the targets."""

    def __init__(self, masks, rate):
        super().__init__()
        self.masks, self.rate = masks, rate

    def forward(self, x):
        mask, whole = next(self.masks)[: x.size(1)], torch.ones_like(x)
        whole[0, -len(mask) :] = mask
        return x * whole / (1 - self.rate)


@pytest.mark.parametrize("kind", ["qwen2", long("gpt2"), long("falcon")])
def test_steps_are_peft_s_under_the_same_masks(tmp_path, kind):
    if kind == "qwen2":
        stored(causal(kind), tmp_path / "in")
    else:
        store_decoder(kind, tmp_path / "in", vocab_size=263)
    job, own = text_job(tmp_path, tmp_path / "in")
    own = f"{own} {LORA} optimizer.weight_decay=0 batch.micro_batch_size=1 batch.global_batch_size=1"
    train(job, f"{own} optimizer.lr=0 train.train_iters=1", output="start")
    config = configured(job, f"{own} train.train_iters=4 data.valid={tmp_path}/valid.json", output="run")
    [(outcome, drawn)] = run_ranks(train_and_note_masks, 1, config)

    theirs, masks = with_adapter(tmp_path / "start", tmp_path / "first"), itertools.chain(*drawn)
    for layer in [each for each in theirs.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]:
        layer.lora_dropout["default"] = GivenMasks(masks, layer.lora_dropout["default"].p)
    losses, _ = plain_loop(theirs, job, outcome.steps)
    assert next(masks, None) is None
    assert [step.loss for step in outcome.steps] == pytest.approx(losses, rel=1e-5)
    ours = with_adapter(tmp_path / "run", tmp_path / "last")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (ours, theirs)), atol=1e-5, rtol=1e-4)
    valid = json.loads((tmp_path / "valid.json").read_text())
    assert outcome.evaluations[-1].valid_loss == pytest.approx(mean_loss(ours, valid), rel=1e-5)
    assert max(weight_deviations(ours.merge_and_unload(), theirs.merge_and_unload()).values()) < TOLERANCE


def assert_share(events, expected):
    """Allows five standard deviations."""
    values = torch.cat([each.flatten() for each in events]).float()
    assert values.mean().item() == pytest.approx(expected, abs=5 * (expected * (1 - expected) / len(values)) ** 0.5)


@pytest.mark.parametrize("more", ["", long("numerics=bitwise bitwise.max_tp=2")])
def test_masks_are_independent_but_for_an_input_that_ranks_share(job, more):
    config = configured(job, f"{LORA} {parallel('tp=2')} train.train_iters=1 model.encoders.image.frozen=true {more}")
    (_, first), (_, second) = run_ranks(train_and_note_masks, 2, config)
    both_dropped = RATE**2
    assert_share(first, 1 - RATE)
    assert {len(masks) for masks in first} == {1, 2, 3}
    assert_share([~(masks[0] | masks[-1]) for masks in first if len(masks) > 1], both_dropped)
    assert_share([~(masks[:, 1::2] | masks[:, :-1:2]) for masks in first], both_dropped)
    fused = [masks for masks in first if len(masks) == 3]  # One for each of four blocks, row after row.
    assert_share([~(one | other) for one, other in zip(fused[::4], fused[1::4], strict=True)], both_dropped)
    pairs = list(zip(first, second, strict=True))
    assert all(one.equal(other) for one, other in pairs if len(one) > 1)
    assert_share([~(one | other) for one, other in pairs if len(one) == 1], both_dropped)


@pytest.mark.parametrize(
    ("model", "nproc", "layout"),
    [
        long("", 1, ""),
        long("", 4, "tp=2 sp pp=2"),
        long("", 2, "tp=2"),
        long("", 2, "cp=2 fsdp2"),
        long(LATENT, 2, "tp=2 sp"),
        long("model.encoders.image.type=dinov2", 2, "; image separate"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_recomputation_draws_the_same_masks(job, model, nproc, layout):
    own = f"{BOTH} {model} {parallel(layout)} train.train_iters=2 data.valid=null"
    assert_same(train(job, f"{own} {parallel('full')}", nproc), train(job, own, nproc))


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("", [(2, "tp=2 sp full"), (2, "pp=2; image colocated")]),
        long("precision=bf16", [(3, "; image separate pp=2"), (4, "cp=2 zero; image colocated tp=2")]),
        long(LATENT, [(4, "tp=2 sp cp=2 selective"), (2, "ep=2 full")]),
        long("model.encoders.image.type=dinov2 optimizer.type=muon", [(2, "tp=2 full"), (3, "zero; image separate")]),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_it_is_bitwise_across_a_resume_in_other_layouts(job, tmp_path, model, layouts):
    own = f"{BOTH} {model} numerics=bitwise bitwise.max_tp=2 bitwise.max_cp=2 batch.global_batch_size=4 data.valid=null"
    parts = [
        train(job, f"{own} train.exit_interval=2 {parallel(layout)}", nproc, output=tmp_path)
        for nproc, layout in layouts
    ]
    assert_bitwise(joined(*parts), train(job, own))


@pytest.mark.long
def test_a_decoder_of_transformers_is_bitwise_under_recomputation(tmp_path):
    job, own = text_job(tmp_path, store_decoder("gpt2", tmp_path / "in"))
    own = f"{own} {LORA} numerics=bitwise bitwise.unit_tokens=64"
    assert_bitwise(train(job, f"{own} {parallel('zero full')}", 2), train(job, own))


@pytest.mark.long
def test_dpo_s_reference_runs_without_it(tmp_path):
    job = make_job(tmp_path)
    records = json.loads((tmp_path / "train.json").read_text())
    for record in records:
        record |= {"chosen": record["conversations"].pop(), "rejected": {"from": "gpt", "value": "No!"}}
    (tmp_path / "train.json").write_text(json.dumps(records))
    [(outcome, drawn)] = run_ranks(
        train_and_note_masks, 1, configured(job, f"{BOTH} objective.type=dpo data.valid=null")
    )
    assert drawn and outcome.grads[-1]["image.layers.0.attention.query.lora_a"].any()


@pytest.mark.long
def test_the_rate_may_change_at_a_resume_and_in_a_new_stage(job, tmp_path):
    other = f"{BOTH} model.language.lora.dropout=0.5 model.encoders.image.lora.dropout=0"
    train(job, f"{BOTH} train.exit_interval=2", output=tmp_path)
    resumed = train(job, other, output=tmp_path)
    assert "model.language.lora.dropout=0.5 (was 0.25)" in " ".join(resumed.summary)
    stage = train(job, f"{BOTH} checkpoint.pretrained_checkpoint={tmp_path} optimizer.lr=0 train.train_iters=1")
    torch.testing.assert_close(stage.weights, resumed.weights, rtol=0, atol=0)
    assert stage.evaluations[-1].valid_loss == resumed.evaluations[-1].valid_loss
    status, notes = call("export", tmp_path, tmp_path / "out", "--adapter")
    assert status == 0 and "peft has one lora_dropout for all adapters, which is language's 0.5" in notes
