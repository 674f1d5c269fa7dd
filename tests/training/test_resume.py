"""A run that is stopped and resumed follows the unbroken one, under any layout."""

import argparse
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import (
    assert_identical,
    assert_same,
    configured,
    joined,
    long,
    make_job,
    metric,
    parallel,
    reference,
    train,
)

from mimotrain.batchsize import BatchSizeError
from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.checkpoints import starting_point, store
from mimotrain.pretrain.commands import inspect
from mimotrain.pretrain.config import overridden

SIX = "train.train_iters=6 optimizer.lr_decay_style=cosine optimizer.lr_warmup_iters=1"
TEXT = "model.encoders.image=null data.train={0}/text.txt data.valid=null data.seq_length=8 model.language.num_layers=1"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    (folder / "text.txt").write_text("eighty bytes of text, which make ten samples of eight tokens with the last one.")
    return make_job(folder)


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("", [(1, ""), (4, "tp=2 pp=2 sp"), (3, "zero; image separate")]),
        long("", [(2, "fsdp2"), (4, "tp=2 mfsdp"), (2, "pp=2 vpp=2; image colocated")]),
        long("", [(4, "; image separate pp=2"), (4, "zero 2_instances"), (2, "cp=2 fsdp2")]),
        long("model.language.num_experts=4", [(4, "ep=2 pp=2 zero"), (2, "ep=2 mfsdp"), (4, "pp=2 dp_last")]),
        long(
            "model.language.frozen=true model.encoders.image.frozen=true", [(4, "pp=2 zero"), (2, "mfsdp"), (2, "tp=2")]
        ),
    ],
)
def test_two_steps_under_each_of_three_layouts(job, tmp_path, model, layouts):
    overrides = f"{SIX} {model}"
    parts = [train(job, f"{overrides} train.exit_interval=2 {parallel(x)}", n, output=tmp_path) for n, x in layouts]
    assert_same(joined(*parts), reference(job, overrides))
    assert metric(tmp_path, "step") == [1, 2, 3, 4, 5, 6, 6]


@pytest.mark.parametrize(
    ("nproc", "layout", "precision"),
    [
        long(4, "tp=2 sp; image separate dp=2", "fp32"),
        (2, "zero; image colocated", "bf16"),
        long(2, "mfsdp", "bf16"),
        long(2, "fsdp2", "bf16"),
    ],
)
def test_the_same_layout_resumes_bit_for_bit_with_dropout(job, tmp_path, nproc, layout, precision):
    dropout = " ".join(
        f"model.{m}.{kind}_dropout=0.1" for m in ("language", "encoders.image") for kind in ("hidden", "attention")
    )
    overrides = f"{SIX} {dropout} precision={precision} batch.micro_batch_size=2 {parallel(layout)}"
    parts = [train(job, f"{overrides} train.exit_interval=3", nproc, output=tmp_path) for _ in range(2)]
    assert_identical(parts[-1], train(job, overrides, nproc))


def test_lengths_in_iterations_mean_what_they_say_under_a_schedule(job):
    batch = ["batch.step_batch_size_schedule=0:8 160:16", "batch.schedule_unit=samples", "batch.micro_batch_size=8"]
    rates = "optimizer.lr=1e-3 optimizer.min_lr=1e-4 optimizer.lr_warmup_iters=10 optimizer.lr_decay_iters=100"
    decay = "optimizer.lr_decay_style=WSD optimizer.lr_wsd_decay_iters=20 optimizer.lr_wsd_decay_style=linear"
    steps = train(job, [*batch, *f"{TEXT.format(job.parent)} {rates} {decay} train.train_iters=101".split()]).steps
    assert steps[99].consumed_samples == 1440
    rates = [step.lr for step in steps]
    assert rates[9] < rates[10] == pytest.approx(1e-3) and rates[80] == 1e-3 > rates[81]
    assert rates[99] > rates[100] == pytest.approx(1e-4)


def test_stopping_around_every_threshold_and_resuming_on_more_ranks(job, tmp_path):
    batch = "batch.step_batch_size_schedule=0:2,8:4,24:8 batch.schedule_unit=samples"
    overrides = f"{batch} train.train_iters=11 optimizer.lr_decay_style=cosine optimizer.lr_warmup_iters=5"
    stops = [(3, 1, ""), (4, 3, "; image separate"), (5, 1, ""), (7, 1, ""), (8, 1, ""), (9, 1, ""), (11, 4, "")]
    parts = []
    for step, nproc, layout in stops:
        parts.append(train(job, f"{overrides} train.exit_interval={step} {parallel(layout)}", nproc, output=tmp_path))
        if step == 3:
            with pytest.raises(BatchSizeError, match="the size 2 "):
                train(job, overrides, 4, output=tmp_path)
    resumed = joined(*parts)
    assert [step.global_batch_size for step in resumed.steps] == [2] * 4 + [4] * 4 + [8] * 3
    assert_same(resumed, train(job, overrides))


@pytest.mark.parametrize("workers", [long(0), 2])
def test_the_order_continues_in_the_middle_of_an_epoch(tmp_path, workers):
    job, overrides = make_job(tmp_path, [1] * 10), "batch.global_batch_size=4 train.train_iters=7"
    stopping = f"{overrides} data.num_workers={workers} train.exit_interval=4"
    resumed, unbroken = joined(*(train(job, stopping, output="run") for _ in range(2))), train(job, overrides)
    assert [step.sample_ids for step in resumed.steps] == [step.sample_ids for step in unbroken.steps]
    assert_identical(resumed, unbroken)


@pytest.fixture(scope="module")
def finished(job):
    """Four steps, with a checkpoint at 2 and at 4."""
    return job.parent / "finished", train(job, "checkpoint.save_interval=2", 2, output="finished")


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


def test_changes_are_applied_in_full_and_logged(job, copy):
    outcome = train(job, "optimizer.lr=1e-4 train.train_iters=6 batch.global_batch_size=3", output=copy)
    assert [(s.step, s.lr, s.consumed_samples) for s in outcome.steps] == [(5, 1e-4, 35), (6, 1e-4, 38)]
    assert {"changed optimizer.lr=0.0001 (was 0.003)", "changed train.train_iters=6 (was 4)"} <= set(outcome.summary)
    assert "lr: 0.0001" in (copy / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.language.hidden_size=64", r"model.language.hidden_size=64 \(was 32\)"),
        ("model.language.frozen=true", "model.language.frozen"),
        ("seed=1", "seed=1"),
        ("train.train_iters=3", "has reached step 4"),
        (
            "train.train_iters=6 data.train={0}/valid.json",
            "does not give the samples.*valid.json, in place of .* has 11 samples.*\n.*allow_other_data",
        ),
    ],
)
def test_other_changes_are_refused_by_name_and_lose_nothing(job, copy, overrides, message):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=message):
        train(job, overrides.format(job.parent), output=copy)
    assert {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()} == before


YARN = "model.language.rope_scaling={rope_type: yarn, factor: 4, original_max_position_embeddings: %d}"


def resumed_changes(folder, job, stored, overrides):
    """The lines of a resume with `overrides`, from the finished run's checkpoint as if it had the `stored` ones."""
    checkpoint = store.newest(folder)
    checkpoint.manifest.config = configured(job, stored, folder)
    return starting_point.resumed_changes(checkpoint, configured(job, overrides, folder))


def encoders(*names):
    sizes = "num_layers: 1, hidden_size: 8, num_attention_heads: 1"
    return [f"model.encoders={{{', '.join(f'{name}: {{type: {name}, {sizes}}}' for name in names)}}}"]


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        ([YARN % 16], [YARN % 32], r"rope_scaling.original_max_position_embeddings=32 \(was 16\)"),
        (encoders("clip", "siglip"), encoders("siglip", "clip"), r"encoders=\[siglip, clip\] \(was \[clip, siglip\]\)"),
        ("", "model.language.rotary_base=7", "rotary_base"),
        ("", "model.encoders.image.pad_to_square=true", "pad_to_square"),
        ("", "model.language.init_method_std=1", "init_method_std"),
        ("", "data.seq_length=64", "seq_length"),
        ("", "tokenizer=other", "tokenizer"),
        ("checkpoint.pretrained_checkpoint=stage1", "", "pretrained_checkpoint"),
    ],
)
def test_a_resume_refuses_what_changes_the_model_or_its_start(job, finished, stored, overrides, message):
    with pytest.raises(ConfigError, match=f"cannot be resumed with .*{message}"):
        resumed_changes(finished[0], job, stored, overrides)


OWN_ENCODER = "model.encoders.image={type: %s.py:Own, options: {hidden_dropout: %s}}"


@pytest.mark.parametrize(
    ("stored", "overrides", "logged"),
    [
        (encoders("clip", "whisper"), encoders("whisper", "clip"), 0),
        ([OWN_ENCODER % ("here", 0)], [OWN_ENCODER % ("moved", 0.1)], 1),
        ("", "model.language.max_position_embeddings=999 model.language.make_vocab_size_divisible_by=8", 2),
        ("", "model.encoders.image.hidden_dropout=0.1 numerics=bitwise data.truncate=true data.num_workers=1", 4),
    ],
)
def test_a_resume_allows_what_is_harmless(job, finished, stored, overrides, logged):
    assert len(resumed_changes(finished[0], job, stored, overrides)) == logged


def test_other_data_may_be_allowed_and_gets_the_warnings_that_inspect_gives(job, copy, tmp_path, capsys):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": ""}]
    (tmp_path / "other.jsonl").write_text(json.dumps({"messages": turns, "origin": "web"}))
    other = f"data.train={tmp_path}/other.jsonl"
    outcome = train(job, f"{other} train.train_iters=5 checkpoint.allow_other_data=true", output=copy)
    assert [step.step for step in outcome.steps] == [5]
    *warnings, resumed = (line for line in outcome.summary if re.match("warning: (data.train|.*other.jsonl)", line))
    assert "gives other samples" in resumed
    inspect.run(argparse.Namespace(config=str(job), overrides=[other], samples=0))
    assert re.findall("warning: .*", capsys.readouterr().out)[:3] == warnings
    assert "'origin' is ignored" in warnings[0] and "empty answer" in warnings[1] and "no media" in warnings[2]


def test_a_finished_run_says_so(job, copy):
    outcome = train(job, output=copy)
    assert not outcome.steps and "already finished" in outcome.summary[-1]
    assert metric(copy, "step") == [1, 2, 3, 4, 4]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", Path.unlink),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("__0_0.distcp", flip_a_bit),
        (".metadata", Path.unlink),
        ("checkpoint.json", Path.unlink),
        ("checkpoint.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(job, finished, copy, name, damage):
    damage(copy / "checkpoints/step-0000004" / name)
    outcome = train(job, "checkpoint.keep_last=1", 2, output=copy)
    assert [step.step for step in outcome.steps] == [3, 4]
    assert any(line.startswith("warning") and name in line for line in outcome.summary)
    assert_identical(outcome, finished[1])
    assert saved(copy) == ["step-0000004", "step-0000004.damaged"] and metric(copy, "step") == [1, 2, 3, 4, 4]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_afresh(job, copy):
    for path in copy.glob("checkpoints/*/.metadata"):
        path.unlink()
    with pytest.raises(ConfigError, match="no checkpoint is whole"):
        train(job, output=copy)


def test_another_run_s_weights_start_a_new_run(job, finished):
    source = f"checkpoint.pretrained_checkpoint={finished[0]} optimizer.lr=0 seed=5 train.train_iters=1"
    outcome = train(job, f"{source} model.language.frozen=true {parallel('tp=2')}", 2)
    assert outcome.steps[0].step == 1
    torch.testing.assert_close(outcome.weights, finished[1].weights, rtol=0, atol=0)
    partly = train(job, f"{source} checkpoint.pretrained_modules=[language]").weights
    assert all(torch.equal(partly[n], w) == n.startswith("language") for n, w in finished[1].weights.items())


def test_a_new_stage_may_change_the_function_and_says_so(job, finished):
    source = (
        f"checkpoint.pretrained_checkpoint={finished[0]} optimizer.lr=0 train.train_iters=1 data.valid=null".split()
    )
    outcome = train(job, [*source, YARN % 16, "model.language.rotary_base=500", "model.language.init_method_std=1"])
    torch.testing.assert_close(outcome.weights, finished[1].weights, rtol=0, atol=0)
    query = "language.layers.0.attention.query.weight"
    assert not torch.allclose(outcome.grads[0][query], train(job, source).grads[0][query], atol=1e-3)
    assert [line.removeprefix("changed model.language.") for line in outcome.summary if line.startswith("changed")] == [
        "rotary_base=500.0 (was 10000.0)",
        "rope_scaling.rope_type=yarn (was None)",
        "rope_scaling.factor=4.0 (was None)",
        "rope_scaling.original_max_position_embeddings=16 (was None)",
    ]


def test_spelling_out_a_default_changes_nothing(finished):
    checkpoint = store.newest(finished[0])
    config = checkpoint.manifest.config
    language = config.model.language
    size = language.hidden_size // language.num_attention_heads
    spelled = [f"model.language.kv_channels={size}", "model.encoders.image.activation=quick_gelu"]
    assert overridden(config, spelled) != config
    assert starting_point.resumed_changes(checkpoint, overridden(config, spelled)) == ()
    with pytest.raises(ConfigError, match="kv_channels"):
        starting_point.resumed_changes(checkpoint, overridden(config, [f"model.language.kv_channels={2 * size}"]))


SECOND_ENCODER = "model.encoders.more={type: siglip, num_layers: 1, hidden_size: 8, num_attention_heads: 1}"


@pytest.mark.parametrize(
    ("path", "more", "message"),
    [
        ("finishde", [], "is not a folder"),
        (".", [], "holds no checkpoint"),
        ("finished", [SECOND_ENCODER], "has no module more"),
        ("finished", ["model.language.num_layers=2"], "does not fit model.language.num_layers"),
        ("finished", ["tokenizer=other"], "does not fit tokenizer"),
    ],
)
def test_weights_that_are_not_there_are_an_error(job, finished, path, more, message):
    with pytest.raises(ConfigError, match=message):
        train(job, [f"checkpoint.pretrained_checkpoint={job.parent / path}", *more])


def test_a_blend_read_by_workers_keeps_its_shares_and_resumes_exactly(tmp_path):
    job = make_job(tmp_path)
    sources = f"[{{path: {tmp_path}/train.json, weight: 1}}, {{path: {tmp_path}/valid.json, weight: 3}}]"
    blend = [f"data.train={sources}", "data.num_workers=2"]
    whole = train(job, blend)
    drawn = [sample for step in whole.steps for sample in step.sample_ids]
    assert (len(drawn), sum(sample < 18 for sample in drawn)) == (32, 8)
    first = train(job, [*blend, "train.exit_interval=2"], output="run")
    assert_identical(joined(first, train(job, blend, output="run")), whole)
