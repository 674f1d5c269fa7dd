"""LoRA on encoders: against peft, in every placement, and through stages and exports."""

import json
import math

import peft
import pytest
import torch
import transformers
from commands import call
from harness import assert_same, configured, joined, long, make_job, parallel, reference, train
from own_classes import write_own_classes
from whole_models import ragged_job, store_gemma, store_qwen, store_smolvlm, their_losses

from mimotrain.mimo_models import ModelDescription, encoder_parameters
from mimotrain.mimo_models.estimates.parameters import encoder_matrices
from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint

IMAGE = "model.encoders.image.lora.rank=3 model.encoders.image.lora.alpha=12"
AUDIO = "model.encoders.audio.lora.rank=2 model.encoders.audio.lora.targets=[k_proj,fc2]"
LANGUAGE, FROZEN = "model.language.lora.rank=4", "model.language.frozen=true"
DINO, QWEN = "model.encoders.image.type=dinov2", "model.encoders.image.type=qwen3_vl"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("encoders"), clips=[1, 0, 2])


def export(run, folder, *flags):
    status, said = call("export", run, folder, *flags)
    assert status == 0, said
    return said


def whole_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def with_adapter(folder, **options):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(whole_model(base), folder, **options)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gemma3", f"{LANGUAGE} model.encoders.image.projector.frozen=true"),
        long("gemma3", f"{FROZEN} model.encoders.image.lora.targets=[v_proj,fc2]"),
        long("smolvlm", FROZEN),
        long("qwen2_5_vl", LANGUAGE),
        long("qwen3_vl", f"{FROZEN} model.encoders.image.lora.targets=[qkv]"),
    ],
    ids=lambda value: value[:30],
)
def test_steps_match_peft_s_from_the_same_start_and_both_exports_load(tmp_path, kind, more):
    if kind == "gemma3":
        store_gemma(tmp_path / "model")
    else:
        (store_smolvlm if kind == "smolvlm" else store_qwen)(tmp_path / "model", kind)
    job = ragged_job(tmp_path, "model", videos=kind != "gemma3")
    records = tmp_path / "train.json"  # Gemma's template would trim this space from peft's typed parts alone.
    records.write_text(records.read_text().replace("See <", "See:<"))
    own = f"{IMAGE} {more} optimizer.weight_decay=0 optimizer.clip_grad=0 optimizer.adam_eps=1e-3 optimizer.lr=3e-3"
    train(job, f"{own} optimizer.lr=0 train.train_iters=1 data.valid=null", output="start")
    outcome = train(job, f"{own} train.train_iters=3", output="run")
    export(tmp_path / "start", tmp_path / "first", "--adapter")
    assert "skip the encoder's" in export(tmp_path / "run", tmp_path / "last", "--adapter")
    export(tmp_path / "run", tmp_path / "merged")

    theirs = with_adapter(tmp_path / "first", is_trainable=True)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    assert sum(map(torch.numel, trained)) == sum(map(torch.numel, outcome.grads[0].values()))
    if "targets" not in more:
        linear = (torch.nn.Linear, peft.tuners.lora.LoraLayer)
        blocks = [each for each in theirs.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
        layers = [layer for part in blocks[0].children() for layer in part.children() if isinstance(layer, linear)]
        assert layers and all(layer.r["default"] == 3 for layer in layers)  # The tower's blocks come first.
    optimizer, final = torch.optim.AdamW(trained, 3e-3, eps=1e-3, weight_decay=0), outcome.evaluations[-1].valid_loss
    for step in outcome.steps:
        optimizer.zero_grad()
        (loss := their_losses(theirs, processor, job).mean()).backward()
        optimizer.step()
        assert step.loss == pytest.approx(loss.item(), 1e-5)
    last = with_adapter(tmp_path / "last")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (last, theirs)), atol=1e-5, rtol=1e-4)
    for model in (last, whole_model(tmp_path / "merged")):
        assert their_losses(model, processor, job).mean().item() == pytest.approx(final, 1e-5)
    again = train(job, f"model.from_pretrained={tmp_path}/last train.train_iters=1 data.valid=null")
    assert again.steps[0].loss == pytest.approx(final, 1e-5)


@pytest.mark.long
def test_a_language_model_that_trained_whole_goes_into_the_adapter_s_base(tmp_path):
    store_smolvlm(tmp_path / "model", "smolvlm")
    job = ragged_job(tmp_path, "model")
    final = train(job, IMAGE, output="run").evaluations[-1].valid_loss
    assert "so they are in base" in export(tmp_path / "run", tmp_path / "out", "--adapter")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    assert their_losses(with_adapter(tmp_path / "out"), processor, job).mean().item() == pytest.approx(final, 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["clip", "dinov2"])
def test_an_adapter_of_a_llava_loads_and_imports_again(tmp_path, kind):
    """Their files have other keys than their modules. The second block follows the feature layer."""
    job, tower = make_job(tmp_path), f"model.encoders.image.type={kind} model.encoders.image.feature_layer=-2"
    train(job, f"{tower} train.train_iters=1", output="first")
    export(tmp_path / "first", tmp_path / "llava")
    final = train(job, f"model.from_pretrained={tmp_path}/llava {IMAGE} {FROZEN}", output="run").evaluations[-1]
    export(tmp_path / "run", tmp_path / "adapter", "--adapter")
    export(tmp_path / "run", tmp_path / "merged")
    assert not (tmp_path / "adapter/base").exists()
    theirs = with_adapter(tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(theirs.state_dict(), whole_model(tmp_path / "merged").state_dict())
    again = train(job, f"model.from_pretrained={tmp_path}/adapter optimizer.lr=0 train.train_iters=1")
    assert again.evaluations[-1].valid_loss == pytest.approx(final.valid_loss, 1e-6)


@pytest.mark.parametrize(
    ("model", "nproc", "layout"),
    [
        long("", 2, "tp=2 sp full"),
        long(FROZEN, 4, "full; image separate pp=2; audio separate"),
        long(f"{FROZEN} model.encoders.image.projector.frozen=true", 3, "; image separate tp=2"),
        long(LANGUAGE, 4, "pp=2 zero selective; image colocated tp=2; audio colocated"),
        long("optimizer.type=muon", 2, "tp=2"),
        long(LANGUAGE, 2, "cp=2 fsdp2 full"),
        long("", 2, "mfsdp"),
        long(f"{DINO} {FROZEN}", 2, "tp=2 full"),
        long(DINO, 2, "mfsdp full"),
        long(QWEN, 2, "fsdp2 full"),
        long(f"{QWEN} {FROZEN}", 3, "zero; image separate"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_the_promise_holds(job, model, nproc, layout):
    own = f"{IMAGE} {AUDIO} {model} train.train_iters=2 data.valid=null"
    if QWEN in model:
        own += " model.encoders.image.processor.min_pixels=64"
    outcome = train(job, f"{own} {parallel(layout)}", nproc)
    assert_same(outcome, reference(job, own))
    towers = {name: x for name, x in outcome.grads[-1].items() if not name.startswith("language.")}
    assert all(".projector." in name or (".lora_" in name and x.any()) for name, x in towers.items())


@pytest.fixture(scope="module")
def trained(job):
    return train(job, f"{IMAGE} {AUDIO} train.train_iters=2 optimizer.type=muon", output="trained")


def test_the_counts_are_those_of_the_built_model(job, trained):
    description = ModelDescription.of(configured(job, f"{IMAGE} {AUDIO}").model, tokenizer_size=263, seq_length=128)
    for name in ("image", "audio"):
        weights, learning, with_muon = (
            sum(x.numel() for key, x in tensors.items() if key.startswith(prefix + name))
            for tensors, prefix in ((trained.weights, ""), (trained.grads[0], ""), (trained.moments, "momentum/"))
        )
        assert encoder_parameters(description, name, 1) == (weights - learning, learning, 0)
        assert encoder_matrices(description, name, 1).trainable == with_muon
    assert "momentum/image.layers.1.attention.key.lora_b" in trained.moments


@pytest.mark.parametrize(
    ("overrides", "nproc", "merges"),
    [
        (f"{AUDIO} model.encoders.image.frozen=true", 1, True),
        long(f"{IMAGE} {AUDIO} {LANGUAGE} {parallel('tp=2')}", 2, False),
        long(f"{IMAGE} {AUDIO} model.encoders.image.lora.rank=2 {parallel('; image separate pp=2')}", 3, True),
        long(f"{AUDIO} {parallel('fsdp2')}", 2, True),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_new_stage_merges_adapters_that_do_not_go_on(job, trained, overrides, nproc, merges):
    start = f"checkpoint.pretrained_checkpoint={job.parent}/trained optimizer.lr=0 train.train_iters=1"
    stage = train(job, f"{start} {overrides}", nproc)
    assert stage.evaluations[-1].valid_loss == pytest.approx(trained.evaluations[-1].valid_loss, 1e-6)
    assert [line.split()[1] for line in stage.summary if "are merged" in line] == ["image's"] * merges
    learnt = {name.split(".")[0] for name, values in stage.weights.items() if "lora_b" in name and values.any()}
    assert learnt == ({"audio"} if merges else {"audio", "image"})


@pytest.mark.long
def test_eval_generate_and_a_student_use_the_adapters(job, trained, tmp_path):
    run = job.parent / "trained"
    status, said = call("eval", run)
    assert status == 0, said
    assert json.loads(said.splitlines()[-1])["valid_loss"] == pytest.approx(trained.evaluations[-1].valid_loss, 1e-6)
    status, said = call("generate", run, "--prompt=What?", f"--image={job.parent}/train-1-0.png", "--max-new-tokens=3")
    assert status == 0, said
    own = f"checkpoint.pretrained_checkpoint={run} objective.type=distill objective.teacher={run} train.train_iters=1"
    student = train(job, f"{own} model.encoders.image.frozen=true")
    assert student.steps[0].loss == pytest.approx(0, abs=1e-6)


@pytest.mark.long
def test_it_resumes_in_another_layout_and_keeps_its_features_out_of_the_cache(job, tmp_path):
    own = f"{IMAGE} model.encoders.audio.frozen=true"
    cached = f"{own} performance.feature_cache={tmp_path}/cache train.exit_interval=2"
    parts = [train(job, f"{cached} {parallel(layout)}", 2, output=tmp_path / "run") for layout in ("zero", "pp=2")]
    assert_same(joined(*parts), reference(job, own))
    assert len(list((tmp_path / "cache").iterdir())) == 1
    with pytest.raises(ConfigError, match=r"cannot be resumed with model.encoders.image.lora.rank=4 \(was 3\)"):
        StartingPoint.of(configured(job, f"{own} model.encoders.image.lora.rank=4", output=tmp_path / "run"))


@pytest.mark.long
def test_dpo_s_reference_has_the_tower_s_first_adapters(tmp_path):
    job = make_job(tmp_path, [1] * 4)
    records = json.loads((tmp_path / "train.json").read_text())
    for record in records:
        record |= {"chosen": record["conversations"].pop(), "rejected": {"from": "gpt", "value": "No!"}}
    (tmp_path / "train.json").write_text(json.dumps(records))
    own = f"{IMAGE} {FROZEN} model.encoders.image.projector.frozen=true objective.type=dpo objective.beta=1"
    first, *_, last = train(job, f"{own} data.valid=null batch.global_batch_size=4").steps
    assert first.loss == pytest.approx(math.log(2)) and last.loss < 0.99 * first.loss


def test_an_override_thaws_a_recipe_s_frozen_tower(job, tmp_path):
    (tmp_path / "job.yaml").write_text(job.read_text().replace("{type: clip,", "{type: clip, frozen: true,"))
    assert configured(tmp_path / "job.yaml").model.encoders["image"].frozen
    assert configured(tmp_path / "job.yaml", IMAGE).model == configured(job, IMAGE).model


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.encoders.image.lora.targets=[o_proj]", "o_proj, which is none of this model's fc1, fc2, k_proj, out_"),
        ("model.encoders.image.frozen=true", "Remove frozen"),
        ("performance.feature_cache=cache", "does nothing without a frozen encoder"),
    ],
)
def test_mistakes_are_named(job, override, message):
    with pytest.raises(ConfigError, match=message):
        configured(job, f"{IMAGE} {override}")


def test_a_class_of_the_user_s_is_refused(job, tmp_path):
    own = write_own_classes(tmp_path / "classes")["patches"] | {"lora": {"rank": 2}}
    with pytest.raises(ConfigError, match="lora does not work with your own class"):
        configured(job, [f"model.encoders.image={json.dumps(own)}"])
