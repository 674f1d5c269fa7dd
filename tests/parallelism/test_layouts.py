"""Every homogeneous layout gives one process's numbers, on samples of uneven length with ragged images."""

from functools import partial

import pytest
import torch
from communication import Recorder
from harness import (
    TOLERANCE,
    assert_same,
    configured,
    long,
    make_job,
    merged,
    parallel,
    reference,
    train,
    train_on_rank,
)

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import default_forward_step

MODELS = {
    "mimo": "",
    "text": "model.encoders.image=null data.train={folder}/train.txt data.valid={folder}/valid.txt data.seq_length=25",
    "moe": "model.language.num_experts=4 model.language.num_layers=2",
    "untied": "model.language.share_embeddings_and_output_weights=false model.encoders.image.projector.type=linear",
    "projector": "model.language.frozen=true model.encoders.image.frozen=true optimizer.weight_decay=0.1",
    "frozen encoder": "model.encoders.image.frozen=true model.encoders.image.projector.frozen=true",
    "frozen moe": "model.language.num_experts=4 model.language.num_layers=2 model.language.frozen=true",
    "3 heads": "model.language.num_attention_heads=3 model.language.num_query_groups=1 model.language.kv_channels=8",
    "ten steps": "train.train_iters=10",
}
LAYOUTS = [
    ("ten steps", 2, ""),
    ("mimo", 2, "no_overlap"),
    ("mimo", 2, "tp=2"),
    long("mimo", 4, "tp=4 sp"),  # More ranks than key heads, and one rank holds only vocabulary padding.
    ("mimo", 2, "pp=2"),
    ("mimo", 3, "pp=3"),
    ("mimo", 2, "cp=2"),
    ("3 heads", 4, "cp=4"),
    long("mimo", 4, "tp=2 cp=2 sp"),
    ("ten steps", 4, "tp=2 pp=2 sp"),
    ("mimo", 4, "pp=2 vpp=2"),
    ("untied", 4, "tp=2 pp=2"),
    long("text", 4, "tp=2 pp=2 sp"),
    long("text", 4, "cp=2 pp=2 vpp=2"),
    ("moe", 2, "ep=2"),
    long("moe", 4, "ep=2 pp=2"),
    long("moe", 4, "tp=2 sp cp=2 ep=2"),
    long("moe", 4, "ep=2 zero 2_instances"),
    long("mimo", 4, "pp=2 zero"),
    long("mimo", 4, "pp=2 vpp=2 zero dp_last"),
    ("mimo", 4, "zero 2_instances"),
    ("mimo", 2, "fsdp2"),
    long("mimo", 4, "cp=2 fsdp2 full"),
    long("mimo", 4, "tp=2 sp fsdp2"),
    long("moe", 2, "fsdp2"),
    ("mimo", 2, "mfsdp ag"),
    long("mimo", 4, "tp=2 sp mfsdp full"),
    long("moe", 4, "ep=2 mfsdp ag"),
    ("mimo", 1, "selective"),
    ("moe", 2, "pp=2 full"),
    ("projector", 4, "pp=2"),
    long("projector", 4, "pp=2 zero full"),
    ("frozen moe", 2, "ep=2"),
    long("projector", 2, "fsdp2"),
    long("projector", 2, "mfsdp"),
    long("frozen encoder", 2, "fsdp2"),
    long("frozen encoder", 2, "mfsdp"),
    long("mimo", 8, "tp=2 pp=2"),
    ("mimo", 8, "tp=2 pp=2 dp_last"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    (folder / "train.txt").write_text(" ".join(str(n * n) for n in range(200)))
    (folder / "valid.txt").write_text(" ".join(str(n**3) for n in range(50)))
    return make_job(folder)


@pytest.mark.parametrize(("model", "nproc", "layout"), LAYOUTS)
def test_layout(job, model, nproc, layout):
    overrides = MODELS[model].format(folder=job.parent)
    # Rows of two samples, wherever that leaves a rank several micro-batches and no pipeline to fill.
    pairs = "pp=" not in layout and (nproc <= 2 or "tp=" in layout or "cp=" in layout)
    outcome = train(job, f"{overrides} {parallel(layout)} batch.micro_batch_size={2 if pairs else 1}", nproc)
    assert_same(outcome, reference(job, overrides))


@pytest.mark.parametrize("layout", ["", "zero", "fsdp2", "mfsdp"])
def test_a_rank_or_a_step_without_images_under_every_wrapper(tmp_path, layout):
    job, overrides = make_job(tmp_path, [1, 0, 0, 0, 0, 2]), "batch.global_batch_size=2 train.train_iters=6"
    assert_same(train(job, f"{overrides} {parallel(layout)}", 2), reference(job, overrides, 1))


@pytest.mark.parametrize(("pp", "samples"), [(2, 2), (2, 3), long(3, 3), long(4, 4)])
def test_the_interleaved_schedule_takes_any_number_of_micro_batches(job, pp, samples):
    overrides = f"batch.global_batch_size={samples} model.language.num_layers={2 * pp} train.train_iters=2"
    assert_same(train(job, f"{overrides} {parallel(f'pp={pp} vpp=2')}", pp), train(job, overrides))


def tied_copy(config):
    """The outcome, and this rank's copy of the embedding if it has one."""
    copies = []

    def forward_step(batches, model):
        copies[:] = [model.module.module.shared_embedding_or_output_weight()]
        return default_forward_step(batches, model)

    return train_on_rank(config, forward_step), copies[0]


@pytest.mark.parametrize("pp", [2, 3])
def test_both_copies_of_a_tied_embedding_stay_equal(job, pp):
    outcomes, copies = zip(*run_ranks(tied_copy, 2 * pp, configured(job, parallel(f"pp={pp}"))), strict=True)
    assert_same(merged(outcomes), reference(job, ""))
    assert all(torch.equal(copy, copies[0]) for copy in (copies[1], copies[-2], copies[-1]))


def test_the_norms_are_those_of_the_logical_parameters(job):
    outcome = train(job, f"optimizer.clip_grad=0 {parallel('tp=2 pp=2')}", 4)
    for logged, tensors in [
        (outcome.steps[-1].params_norm, outcome.weights),
        (outcome.steps[-1].grad_norm, outcome.grads[-1]),
    ]:
        assert logged == pytest.approx(float(torch.cat([t.flatten() for t in tensors.values()]).norm()), rel=1e-5)


def test_initial_weights_and_loss_do_not_depend_on_the_split_or_the_padding(job):
    overrides = f"{MODELS['moe']} optimizer.lr=0 train.train_iters=1"
    split, whole = train(job, f"{overrides} {parallel('tp=2 sp ep=2')}", 4), train(job, overrides)
    torch.testing.assert_close(split.weights, whole.weights, rtol=0, atol=0)
    assert_same(train(job, f"{overrides} model.language.make_vocab_size_divisible_by=1"), whole)


@pytest.mark.parametrize(("nproc", "layout"), [long(4, "tp=2 pp=2 sp"), (2, "zero"), (2, "fsdp2"), long(2, "mfsdp")])
def test_bf16_keeps_fp32_master_weights(job, nproc, layout):
    outcome = train(job, f"precision=bf16 {parallel(layout)}", nproc)
    assert [s.loss for s in outcome.steps] == pytest.approx([s.loss for s in reference(job, "").steps], rel=1e-2)
    assert all(not torch.equal(weight, weight.bfloat16().float()) for weight in outcome.weights.values())


def test_recomputation_draws_the_same_dropout(job):
    dropout = f"model.language.hidden_dropout=0.2 model.language.attention_dropout=0.2 {parallel('tp=2 sp')}"
    dropout += " batch.micro_batch_size=4"
    plain = train(job, dropout, 2)
    assert_same(train(job, f"{dropout} {parallel('full')}", 2), plain)
    assert plain.steps[0].loss != pytest.approx(reference(job, "").steps[0].loss, rel=TOLERANCE)


def gathers_and_reductions(config):
    """The names of the groups on which training gathered weights and reduced gradients, and of the separate ones."""
    separate, recorder = set(), Recorder()

    def forward_step(state, batches, model):
        if not separate:
            recorder.calls.clear()
            separate.update(group.group_name for group in (state.groups.dp_cp_ag, state.groups.expt_dp_ag))
        return default_forward_step(batches, model)

    with recorder:
        train_on_rank(config, forward_step)
    calls = [call for call in recorder.calls if call.dtype == torch.float32]
    used = ({call.group for call in calls if call.op.startswith(op)} for op in ("allgather_into", "reduce_sc"))
    return *used, separate


def test_megatron_fsdp_gathers_on_the_all_gather_groups(job):
    config = configured(job, f"{MODELS['moe']} train.train_iters=1 {parallel('mfsdp ag')}")
    for gathers, reductions, separate in run_ranks(gathers_and_reductions, 2, config):
        assert gathers == separate and len(separate) == 2
        assert reductions and reductions.isdisjoint(separate)


def doubling(in_place, batches, model):
    output, loss_function = default_forward_step(batches, model)
    return output.mul_(2) if in_place else output * 2, loss_function


def test_a_forward_step_may_edit_the_losses_in_place_under_fsdp2(job):
    short = "train.train_iters=2 batch.micro_batch_size=4"
    edited = train(job, f"{short} {parallel('fsdp2')}", 2, partial(doubling, True))
    assert_same(edited, train(job, short, 1, partial(doubling, False)))
