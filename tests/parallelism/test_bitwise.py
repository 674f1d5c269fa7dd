"""Under `numerics: bitwise`, a run's bytes are those of one process, whatever its layout and micro-batch size."""

import functools
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from commands import call, run
from harness import (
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
from whole_models import ragged_job, store_qwen, store_smolvlm

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError, RunError, default_forward_step, get_batch, masked_loss

BITWISE = "numerics=bitwise bitwise.max_cp=2 bitwise.unit_tokens=64 batch.global_batch_size=6"
SHORT = f"{BITWISE} train.train_iters=3 model.language.num_layers=2 model.encoders.image.num_layers=1"
TWELVE = f"{BITWISE} train.train_iters=12"
DROPOUT = " ".join(
    f"model.{module}.{kind}_dropout=0.1"
    for module in ("language", "encoders.image")
    for kind in ("hidden", "attention")
)
EXPERTS = "model.language.num_experts=4 model.language.moe_aux_loss_coeff=0.1"
HYBRID = f"{EXPERTS} model.language.architecture=qwen3_5_moe model.language.linear_attention_freq=2"
MODELS = {
    "fp32": DROPOUT,
    "bf16": f"precision=bf16 {DROPOUT}",
    "experts": EXPERTS,
    "hybrid": f"precision=bf16 {HYBRID}",
    "lora": f"{HYBRID} model.language.lora.rank=3 model.language.hidden_dropout=0.1",
    # No slice of this one is a whole number of a CPU's vectors.
    "six heads": "model.language.hidden_size=36 model.language.num_attention_heads=6 model.language.architecture=qwen3 "
    "model.language.num_query_groups=3 model.language.ffn_hidden_size=66 model.encoders.image.hidden_size=18 "
    "model.encoders.image.num_attention_heads=6 model.encoders.image.projector.type=linear bitwise.max_cp=3",
    "twelve heads": "model.language.hidden_size=48 model.language.num_attention_heads=12 "
    "model.language.num_query_groups=12 model.encoders.image.frozen=true",
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("bitwise"))


def alone(job, overrides):
    return reference(job, overrides, configured(job, overrides).batch.micro_batch_size)


@pytest.mark.parametrize(
    ("model", "nproc", "layout", "batch"),
    [
        ("bf16", 2, "tp=2 sp", "micro_batch_size=3"),
        ("bf16", 2, "cp=2 selective zero", "micro_batch_tokens=40"),
        ("bf16", 1, "", "micro_batch_size=6"),
        ("lora", 2, "cp=2 ep=2 full", "micro_batch_size=2"),
        ("experts", 2, "ep=2 zero", "micro_batch_size=1"),
        long("fp32", 4, "tp=4; image colocated tp=2", "micro_batch_size=2"),
        long("fp32", 5, "tp=2 cp=2 sp full; image separate", "micro_batch_size=2"),
        long("hybrid", 8, "tp=2 cp=2 ep=4 sp selective", "micro_batch_size=1"),
        long("hybrid", 4, "tp=2 ep=2 sp dp_last", "micro_batch_size=1"),
        long("lora", 4, "tp=4 sp full", "micro_batch_size=1"),
        long("six heads", 2, "tp=1 zero; image colocated tp=2", "micro_batch_size=1"),
        long("six heads", 3, "tp=3 sp", "micro_batch_size=1"),
        long("six heads", 3, "cp=3 zero", "micro_batch_size=1"),
        long("six heads", 6, "tp=6", "micro_batch_size=1"),
        long("twelve heads", 3, "tp=3; image colocated", "micro_batch_size=1"),
        long("twelve heads", 4, "tp=4", "micro_batch_size=1"),
    ],
)
def test_tp_cp_ep_and_the_micro_batch_size_change_no_bit(job, model, nproc, layout, batch):
    overrides = f"{SHORT} {MODELS[model]}"
    assert_bitwise(train(job, f"{overrides} {parallel(layout)} batch.{batch}", nproc), alone(job, overrides))


@pytest.mark.parametrize(
    ("model", "nproc", "layout"),
    [
        long("bf16", 3, "zero"),
        long("fp32", 2, "pp=2 vpp=2 full; image colocated"),
        long("bf16", 3, "selective; image separate pp=2"),
        long("experts", 2, "pp=2 vpp=2"),  # Some steps end with a row of padding.
        long("fp32", 3, "zero no_overlap"),
        long("fp32", 4, "pp=2; image separate dp=2"),
        long("bf16", 6, "pp=2 dp_last zero full"),
        long("hybrid", 4, "pp=2 ep=2 full zero"),
        long("hybrid", 4, "dp=2 zero 2_instances; image separate dp=2"),
    ],
)
def test_replicas_stages_and_placements_change_no_bit(job, model, nproc, layout):
    overrides = f"{TWELVE} {MODELS[model]}"
    assert_bitwise(train(job, f"{overrides} {parallel(layout)}", nproc), alone(job, overrides))


@pytest.mark.parametrize("model", ["hybrid", long("six heads"), long("lora")])
def test_tiles_compute_what_fast_does(job, model):
    same = "precision=fp32 model.language.hidden_dropout=0 model.language.moe_aux_loss_coeff=0"
    overrides = f"{SHORT} {MODELS[model]} {same} train.train_iters=2 data.valid=null"
    assert_same(train(job, overrides), train(job, f"{overrides} numerics=fast"))


@pytest.mark.long
def test_sixteen_shards_of_the_optimizer(job):
    overrides = f"{SHORT} batch.global_batch_size=16 model.language.hidden_size=40"
    assert_bitwise(train(job, f"{overrides} {parallel('zero')}", 16), alone(job, overrides))


@pytest.mark.parametrize("kind", [long("smolvlm"), "qwen3_vl", long("qwen2_5_vl"), long("qwen3_5_moe")])
def test_whole_models_on_media_of_any_size(tmp_path, kind):
    (store_smolvlm if kind == "smolvlm" else store_qwen)(tmp_path / "model", kind)
    job, overrides = ragged_job(tmp_path, "model"), "numerics=bitwise bitwise.max_cp=2 train.train_iters=3"
    layouts = ["pp=2 full; image colocated", "tp=2 sp", "cp=2"]
    parts = [train(job, f"{overrides} train.exit_interval=1 {parallel(each)}", 2, output="run") for each in layouts]
    assert_bitwise(joined(*parts), train(job, overrides))


def test_stops_with_a_schedule_audio_a_bad_record_the_feature_cache_and_workers(tmp_path):
    job = make_job(tmp_path, clips=[1, 0, 2])
    (tmp_path / "train-1-0.png").write_bytes((tmp_path / "train-1-0.png").read_bytes()[:100])
    overrides = (
        "numerics=bitwise precision=bf16 train.train_iters=6 batch.global_batch_size=6 "
        "batch.rampup_batch_size=[2,2,6] model.language.num_layers=2 "
        "data.on_bad_record=skip model.encoders.image.frozen=true model.language.hidden_dropout=0.1"
    )
    cache = f"performance.feature_cache={tmp_path}/features"
    train(job, f"{overrides} {cache} numerics=fast train.train_iters=2 batch.micro_batch_size=2")  # Not to be used.
    stages = [
        (2, f"{cache} {parallel('tp=2')}"),
        (1, f"{cache} data.num_workers=1"),
        (3, parallel("pp=2; audio separate")),
    ]
    parts = [train(job, f"{overrides} train.exit_interval=2 {more}", nproc, output="run") for nproc, more in stages]
    assert_bitwise(joined(*parts), train(job, overrides))
    assert not any("last bits" in line for part in parts for line in part.summary)
    assert json.loads(call("eval", tmp_path / "run")[1])["valid_loss"] == parts[-1].evaluations[-1].valid_loss


@pytest.mark.long
def test_the_feature_cache_keeps_apart_what_other_slices_encoded(job, tmp_path):
    """The projector's width decides how the encoder is sliced, and both language models allow tp 4."""
    overrides = (
        f"{SHORT} train.train_iters=1 data.valid=null bitwise.max_tp=4 model.encoders.image.frozen=true "
        "model.encoders.image.hidden_size=24 model.encoders.image.num_attention_heads=12"
    )
    cache, wider = f"performance.feature_cache={tmp_path}", "model.language.hidden_size=48"
    train(job, f"{overrides} {cache}")
    assert_bitwise(train(job, f"{overrides} {wider} {cache}"), train(job, f"{overrides} {wider}"))


@pytest.mark.long
def test_eval_keeps_the_keys_that_a_run_raised_and_takes_others(job, tmp_path):
    overrides = f"{SHORT} precision=bf16 bitwise.max_cp=null train.train_iters=1 {parallel('cp=2')}"
    logged = train(job, overrides, 2, output=tmp_path / "run").evaluations[-1].valid_loss
    assert json.loads(call("eval", tmp_path / "run")[1])["valid_loss"] == logged
    other = json.loads(call("eval", tmp_path / "run", "bitwise.max_tp=1")[1])["valid_loss"]
    assert other != logged and other == pytest.approx(logged, rel=1e-2)
    raising = run("eval", "run", "bitwise.max_cp=1", *parallel("cp=2").split(), "--nproc=2", cwd=tmp_path)
    assert raising.stderr.count("raises bitwise.max_cp from 1 to 2") == 1
    assert json.loads(raising.stdout)["valid_loss"] == logged
    for numerics, key in (("fast", "bitwise.max_tp"), ("bitwise", "batch.micro_batch_size")):
        warned = run("eval", "run", f"numerics={numerics}", f"{key}=3", cwd=tmp_path).stderr
        assert f"numerics is {numerics}, which makes no use of {key}." in warned


@pytest.mark.long
def test_megatron_core_does_not_warn_of_what_is_done_without_it(job, tmp_path):
    overrides = f"{SHORT} {EXPERTS} {parallel('tp=2 ep=2 sp selective')} train.train_iters=1 data.valid=null"
    done = run("train", job, *overrides.split(), f"output_dir={tmp_path}/run", "--nproc=4", cwd=tmp_path)
    assert "Warning" not in done.stderr, done.stderr


def with_threads(config, threads):
    torch.set_num_threads(threads)
    outcome = train_on_rank(config)
    assert torch.get_num_threads() == threads
    return outcome


def test_threads_change_nothing(job):
    overrides = f"{SHORT} model.language.num_layers=1 model.language.ffn_hidden_size=2000 data.valid=null"
    assert_bitwise(merged(run_ranks(with_threads, 1, configured(job, overrides), 3)), train(job, overrides))


def test_it_follows_fast_and_a_run_may_switch(job, tmp_path):
    overrides = "train.train_iters=3 train.exit_interval=1"
    kinds = ["numerics=bitwise", "numerics=fast bitwise.max_tp=2", "numerics=bitwise bitwise.max_tp=2"]
    parts = [train(job, f"{overrides} {kind}", output=tmp_path) for kind in kinds]
    assert_same(joined(*parts), reference(job, "train.train_iters=3"))
    assert [bool(part.steps[-1].weights_hash) for part in parts] == [True, False, True]
    promise = "bitwise in any layout with max_tp 4, max_cp 1, unit_tokens 128"
    assert any(promise in line for line in parts[0].summary) and promise in call("plan", job, "numerics=bitwise")[1]
    assert any("bitwise.unit_tokens, in place of batch.micro_batch_size" in line for line in parts[0].summary)
    assert "warning: numerics is fast, which makes no use of bitwise.max_tp." in parts[1].summary
    changed = train(job, "train.train_iters=4 numerics=bitwise", output=tmp_path)
    assert any(line.startswith("warning: with max_tp 4 (was 2), the last") for line in changed.summary)


def test_a_layout_that_needs_more_runs_and_says_how_to_keep_the_bits(job):
    overrides = f"{SHORT} {MODELS['bf16']} bitwise.max_cp=null"
    raised = train(job, f"{overrides} {parallel('cp=2')} train.exit_interval=1", 2)
    [warning] = [line for line in raised.summary if "raises" in line]
    assert "bitwise.max_cp from 1 to 2" in warning and "give bitwise.max_cp=2 to every run" in warning
    kept = alone(job, f"{SHORT} {MODELS['bf16']}")
    assert (raised.steps[0].loss, raised.steps[0].grad_norm) == (kept.steps[0].loss, kept.steps[0].grad_norm)


@pytest.mark.parametrize(
    ("overrides", "terms", "slices", "needs"),
    [
        ("", (4, 1, 128), (4, 4), {}),
        (f"{MODELS['twelve heads']} {parallel('tp=4')}", (6, 1, 128), (12, 4), {}),
        (f"{MODELS['twelve heads']} bitwise.max_tp=2 {parallel('tp=3')}", (3, 1, 128), (6, 2), {"max_tp": 3}),
        (f"bitwise.max_tp=1 {parallel('; image separate tp=2')}", (2, 1, 128), (2, 2), {"max_tp": 2}),
        ("data.seq_length=8192", (4, 1, 8192), (4, 4), {}),
        (f"data.seq_length=8193 {parallel('cp=3')}", (4, 6, 8193), (4, 4), {"max_cp": 6}),
        ("data.seq_length=20000 bitwise.unit_tokens=100", (4, 4, 100), (4, 4), {}),
    ],
)
def test_the_keys_and_their_defaults(job, overrides, terms, slices, needs):
    config = configured(job, f"numerics=bitwise {overrides}")
    found = config.virtual_layout
    assert (found.max_tp, found.max_cp, found.unit_tokens) == terms and tuple(found.slices.values()) == slices
    assert config.asked_virtual_layout.needs(config.parallel) == needs


def noting_sums(config):
    """Returns the outcome, and the types of all that collectives added up."""
    added = set()

    def noting(collective, place):
        def call(*args, op=dist.ReduceOp.SUM, **more):
            is_sum = (args[1] if place == 0 and len(args) > 1 else op) == dist.ReduceOp.SUM
            if is_sum and dist.get_world_size(more.get("group")) > 1 and args[place].any():
                added.add(args[place].dtype)
            return collective(*args, **more) if len(args) > place + 1 else collective(*args, op=op, **more)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", noting(dist.all_reduce, 0))
        patch.setattr(dist, "reduce_scatter_tensor", noting(dist.reduce_scatter_tensor, 1))
        train_on_rank(config)
    return added


@pytest.mark.long
def test_collectives_add_only_whole_numbers_and_multiples_of_the_quantum(job):
    overrides = f"{SHORT} {MODELS['lora']} train.train_iters=1 {parallel('tp=2 cp=2 ep=2 sp')}"
    for numerics, exact in (("bitwise", True), ("fast", False)):
        added = set().union(*run_ranks(noting_sums, 4, configured(job, f"{overrides} numerics={numerics}")))
        assert (added <= {torch.uint8, torch.int64, torch.float64}) == exact, added


def on_logits(batches, model):
    batch = get_batch(batches)
    logits = model(**{**batch, "labels": None})
    losses = F.cross_entropy(logits[0], batch["labels"][0], reduction="none")[None]
    return losses, functools.partial(masked_loss, batch["loss_mask"])


@pytest.mark.long
def test_a_forward_step_that_takes_logits(job):
    overrides = f"{SHORT} {EXPERTS} data.valid=null"
    ours = train(job, overrides, forward_step=on_logits)
    assert_bitwise(train(job, f"{overrides} {parallel('tp=2 cp=2 ep=2 sp')}", 4, on_logits), ours)
    assert_same(ours, train(job, overrides))


def scaled(factor, batches, model):
    output, loss_function = default_forward_step(batches, model)
    return output * factor, loss_function


def test_a_gradient_too_large_for_the_exact_sum_is_a_bad_step(job):
    step = functools.partial(scaled, 1e5)
    assert not train(job, "train.train_iters=1", forward_step=step).steps[0].skipped
    with pytest.raises(RunError, match=r"step 1: the gradient of language .* too large for the exact sum"):
        train(job, "numerics=bitwise", forward_step=step)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        (parallel("fsdp2"), "torch_fsdp2"),
        (parallel("mfsdp"), "megatron_fsdp"),
        ("batch.decrease_batch_size_if_needed=true", "decrease_batch_size_if_needed"),
        ("performance.compile=true", "performance.compile"),
        ("performance.transformer_engine=true", "transformer_engine"),
        (f"{EXPERTS} {parallel('tp=2 ep=2 sp')} parallel.order=ep-tp-dp", "tp and ep in the order ep-tp-dp"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(job, overrides, name):
    with pytest.raises(ConfigError, match=f"bitwise does not work with .*{name}"):
        configured(job, f"numerics=bitwise {overrides}")


def test_an_epsilon_near_the_grid_is_warned_of(job):
    from mimotrain.pretrain.config.plan import LEAST_BITWISE_EPS
    from mimotrain.schedules.bitwise.gradients import FixedPoint

    per_token = FixedPoint.for_step(tokens=1024).quantum / 1024
    assert per_token / 2 == pytest.approx(1e-13, rel=0.2, abs=0) and 100 * per_token < LEAST_BITWISE_EPS
    small = "optimizer.adam_eps=1e-15"
    for overrides, warns in [(f"numerics=bitwise {small}", True), ("numerics=bitwise", False), (small, False)]:
        assert ("adam_eps" in call("plan", job, *overrides.split())[1]) == warns
    summary = train(job, f"numerics=bitwise {small} train.train_iters=1 data.valid=null").summary
    assert any("warning: optimizer.adam_eps 1e-15" in line for line in summary)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp=2 sp", "cp=2", "pp=2 full", "ep=2 selective"])
def test_the_logged_balancing_loss_is_that_of_whole_rows(job, tmp_path, layout):
    """Rows of text are full, so no layout pads them. Frozen layers are never recomputed."""
    (tmp_path / "train.txt").write_text(" ".join(str(n * n) for n in range(200)))
    overrides = (
        f"{MODELS['experts']} model.language.frozen=true data.train={tmp_path}/train.txt data.valid=null "
        "data.seq_length=16 train.train_iters=2 batch.global_batch_size=4"
    )
    ours, theirs = (
        [step.metrics["load_balancing_loss"] for step in outcome.steps]
        for outcome in (train(job, f"{overrides} {parallel(layout)}", 2), alone(job, overrides))
    )
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_the_balancing_loss_and_its_gradient_are_those_of_fast(job, tmp_path):
    """Rows of text are full, so both numerics take it over the same tokens."""
    (tmp_path / "train.txt").write_text(" ".join(str(n * n) for n in range(200)))
    overrides = f"{SHORT} {EXPERTS} data.train={tmp_path}/train.txt data.valid=null data.seq_length=16"
    overrides += " bitwise.unit_tokens=null train.train_iters=2 batch.global_batch_size=2"
    ours, theirs = train(job, overrides), train(job, f"{overrides} numerics=fast")
    assert_same(ours, theirs)
    logged = [[step.metrics["load_balancing_loss"] for step in outcome.steps] for outcome in (ours, theirs)]
    assert logged[0] == pytest.approx(logged[1], rel=1e-5)
