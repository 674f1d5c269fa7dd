"""Encoders with layouts of their own give one process's numbers, raw gradients included."""

import time

import pytest
import torch
from communication import Call, Recorder, assert_safe_on_nccl
from harness import RAGGED, assert_same, configured, long, make_job, merged, parallel, reference, train, train_on_rank

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError, default_forward_step

BATCH = "batch.global_batch_size=12 train.train_iters=3"
MODELS = {
    "all": "",
    "projectors": "model.language.frozen=true model.encoders.image.frozen=true model.encoders.audio.frozen=true",
    "frozen image": "model.encoders.image.frozen=true model.encoders.image.projector.frozen=true",
    "moe": "model.language.num_experts=4 model.language.num_layers=2",
}
LAYOUTS = [
    ("all", 4, "; image separate dp=3"),
    ("all", 3, "; image separate"),
    long("all", 5, "; image separate dp=3"),
    ("all", 4, "tp=2 sp; image separate tp=2"),
    ("all", 4, "cp=2 zero; audio separate dp=2; image colocated"),
    ("all", 4, "; image separate pp=2; audio separate"),
    long("all", 4, "pp=2; audio separate pp=2"),
    ("moe", 3, "ep=2; image separate"),
    ("all", 2, "tp=2; image colocated; audio colocated"),
    long("all", 4, "zero; image colocated tp=2; audio colocated tp=4"),
    ("all", 4, "pp=2 dp_last; image colocated"),
    long("all", 4, "tp=2 pp=2 vpp=2 full; image colocated; audio colocated tp=2"),
    ("projectors", 4, "pp=2 zero; image separate pp=2; audio colocated"),
    long("frozen image", 3, "; image separate pp=2"),
    ("frozen image", 2, "pp=2; image colocated"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("placements"), RAGGED * 3, clips=[1, 0, 0, 2, 0])


@pytest.mark.parametrize(("model", "nproc", "layout"), LAYOUTS)
def test_placement(job, model, nproc, layout):
    overrides = f"{BATCH} {MODELS[model]}"
    assert_same(train(job, f"{overrides} {parallel(layout)}", nproc), reference(job, overrides))


@pytest.mark.parametrize(
    ("nproc", "layout"),
    [(2, ""), (2, "; image colocated tp=2; audio colocated"), (4, "; image separate; audio separate")],
)
def test_an_image_on_one_rank_and_audio_on_the_other_or_nothing_at_all(tmp_path, nproc, layout):
    job, overrides = (
        make_job(tmp_path, [1, 0, 0, 0], clips=[0, 1, 0, 0]),
        "batch.global_batch_size=2 train.train_iters=8",
    )
    expected = reference(job, overrides, 1)
    assert {(0, 1), (2, 3)} <= {tuple(sorted(step.sample_ids)) for step in expected.steps}
    assert_same(train(job, f"{overrides} {parallel(layout)}", nproc), expected)


def test_only_the_projectors_move(job):
    overrides = f"{BATCH} {MODELS['projectors']} optimizer.weight_decay=0.5"
    trained = train(job, f"{overrides} {parallel('pp=2; image separate pp=2')}", 4).weights
    for name, initial in reference(job, f"{BATCH} optimizer.lr=0").weights.items():
        assert torch.equal(trained[name], initial) == (".projector." not in name), name


def test_a_damaged_image_found_by_the_encoder_s_rank_is_skipped_by_all(tmp_path):
    job, skip = make_job(tmp_path), "data.on_bad_record=skip"
    (tmp_path / "train-3-1.png").write_bytes((tmp_path / "train-3-1.png").read_bytes()[:100])
    assert_same(train(job, f"{skip} {parallel('; image separate dp=2')}", 3), train(job, skip))


def looking_at_pixels(batches, model):
    batch = next(batches)
    output, loss_function = default_forward_step(iter([batch]), model)
    pixels = batch["modality_inputs"]["image"]["inputs"].get("pixel_values", torch.zeros(1))
    return output, lambda output: (*loss_function(output)[:2], {"pixels": pixels.abs().sum()})


def test_the_forward_step_sees_the_same_micro_batch(job):
    here, there = (
        [step.metrics["pixels"] for step in train(job, parallel(layout), nproc, looking_at_pixels).steps]
        for nproc, layout in [(1, ""), (3, "pp=2; image separate")]
    )
    assert there == pytest.approx(here) and all(here)


def replacing_pixels(batches, model):
    batch = next(batches)
    media = batch["modality_inputs"]["image"]
    media["inputs"] = {key: -tensor for key, tensor in media["inputs"].items()}
    return default_forward_step(iter([batch]), model)


def editing_pixels(batches, model):
    batch = next(batches)
    for tensor in batch["modality_inputs"]["image"]["inputs"].values():
        tensor.neg_()
    return default_forward_step(iter([batch]), model)


def copying_pixels_and_calling_twice(batches, model):
    batch = next(batches)
    media = batch["modality_inputs"]["image"]
    media["inputs"] = {key: tensor.clone() for key, tensor in media["inputs"].items()}
    model(**batch)
    return default_forward_step(iter([batch]), model)


def test_features_stay_with_their_micro_batch(job):
    assert_same(train(job, parallel("; image colocated"), 1, copying_pixels_and_calling_twice), reference(job))


@pytest.mark.parametrize("forward_step", [replacing_pixels, editing_pixels])
def test_changing_the_inputs_of_an_encoder_elsewhere_is_refused(job, forward_step):
    with pytest.raises(ValueError, match="already been encoded"):
        train(job, parallel("; image colocated"), 1, forward_step)


@pytest.mark.parametrize(("nproc", "layout"), [(3, "zero; image separate dp=2; audio colocated")])
def test_bf16(job, nproc, layout):
    losses = [step.loss for step in train(job, f"{BATCH} precision=bf16 {parallel(layout)}", nproc).steps]
    assert losses == pytest.approx([step.loss for step in reference(job, f"{BATCH} ").steps], rel=1e-2)


def test_each_module_has_its_own_rate_norm_and_times(job):
    rates = "optimizer.modules.image.lr=1e-3 optimizer.modules.image.projector_lr=2e-3 optimizer.modules.audio.lr=0"
    one_step = "train.train_iters=1 optimizer.weight_decay=0 optimizer.clip_grad=0"
    outcome = train(job, f"{rates} {one_step} {parallel('; image separate')}", 2)
    metrics, initial = outcome.steps[0].metrics, reference(job, f"{BATCH} optimizer.lr=0").weights
    for key, name, rate in [
        ("language/lr", "language.final_norm.weight", 3e-3),
        ("image/lr", "image.class_token", 1e-3),
        ("image/projector_lr", "image.projector.down.bias", 2e-3),
        ("audio/lr", "audio.conv1.weight", 0),
    ]:
        # Adam's first step moves a weight by the rate.
        assert (
            metrics[key] == rate == pytest.approx(float((outcome.weights[name] - initial[name]).abs().max()), rel=1e-3)
        )
    for module in ("language", "image", "audio"):
        grads = [grad.flatten() for name, grad in outcome.grads[0].items() if name.startswith(module)]
        assert metrics[f"{module}/grad_norm"] == pytest.approx(float(torch.cat(grads).norm()), rel=1e-5)
        assert metrics[f"{module}/compute_time_s"] > 0 and metrics[f"{module}/wait_time_s"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.encoders.imgae.placement=separate", "Did you mean image"),
        ("optimizer.modules.langauge.lr=1", "Did you mean language"),
        ("optimizer.modules.language.lr=1 model.language.frozen=true", "language is frozen"),
        ("model.encoders.audio.patch_size=4", "does nothing for type whisper"),
    ],
)
def test_settings_for_nothing_are_refused(job, overrides, message):
    with pytest.raises(ConfigError, match=message):
        configured(job, overrides)


def recorded(config):
    recorder = Recorder()
    return recorder.watch(train_on_rank, config), recorder.created, recorder.calls


@pytest.mark.parametrize(
    ("model", "nproc", "layout"),
    [
        long("all", 5, "; image separate dp=2; audio separate"),
        ("all", 5, "pp=2; image separate pp=2; audio separate"),
        ("all", 4, "cp=2 pp=2 vpp=2 zero; image colocated tp=2"),
        ("projectors", 4, "tp=2; image separate pp=2; audio colocated"),
        long("frozen image", 4, "pp=2; image separate pp=2"),
    ],
)
def test_the_order_of_communication_is_safe_on_nccl(job, model, nproc, layout):
    config = configured(job, f"{MODELS[model]} train.train_iters=1 {parallel(layout)}")
    outcomes, created, calls = zip(*run_ranks(recorded, nproc, config), strict=True)
    assert merged(outcomes).steps and any(call.op == "send" for call in calls[0])
    assert created[0] and all(theirs == created[0] for theirs in created)
    assert_safe_on_nccl(calls)


def test_the_order_check_finds_what_gloo_forgives():
    def calls(rank, *batches):
        ops = [(op, 1 + batch) for batch, ops in enumerate(batches) for op in ops]
        first = Call("allreduce", "g", (0, 1), 1, torch.float32, None, 0)
        return [first, *(first._replace(op=op, peer=1 - rank, batch=batch) for op, batch in ops)]

    assert_safe_on_nccl([calls(rank, ["send", "recv"]) for rank in (0, 1)])
    with pytest.raises(AssertionError, match="deadlock"):
        assert_safe_on_nccl([calls(rank, ["send"], ["recv"]) for rank in (0, 1)])


def step_with_a_slow_backward_pass(batches, model):
    losses, loss_function = default_forward_step(batches, model)
    losses.register_hook(lambda grad: time.sleep(0.2))
    return losses * 1, loss_function


def test_a_backward_pass_beside_a_separate_encoder_counts_as_computing(tmp_path):
    overrides = f"train.train_iters=1 batch.global_batch_size=1 data.valid=null {parallel('; image separate')}"
    [step] = train(make_job(tmp_path), overrides, 2, step_with_a_slow_backward_pass).steps
    assert step.metrics["language/compute_time_s"] >= 0.2
