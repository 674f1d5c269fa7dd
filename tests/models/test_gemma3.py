"""Gemma 3 against transformers, with samples and images that are longer than its window."""

import functools
import json

import peft
import pytest
import torch
import transformers
from commands import call
from harness import assert_bitwise, assert_same, configured, joined, long, parallel, reference, train
from test_qwen_whole_models import ONE_ROW, loaded, printed, saving_logits
from whole_models import assert_gradients, our_ids, ragged_job, store_gemma, store_qwen, their_inputs, their_losses

from mimotrain.mimo_models import ModelDescription, ModelError, ModelSettings, encoder_parameters, language_parameters
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError

BITWISE = "numerics=bitwise bitwise.max_cp=2 bitwise.max_tp=2 bitwise.unit_tokens=100"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma3")
    store_gemma(folder / "model")
    path = ragged_job(folder, "model", videos=False)
    # The reference gets typed parts, of which the template trims each. A single text it trims only at its ends.
    (folder / "train.json").write_text((folder / "train.json").read_text().replace("See <", "See:<"))
    return path


def test_ids_logits_loss_and_gradients_are_transformers(job, tmp_path):
    theirs, processor = loaded(job.parent / "model")
    records = json.loads((job.parent / "train.json").read_text())
    inputs = [their_inputs(processor, record, job.parent)[0] for record in records]
    assert our_ids(configured(job)) == [each["input_ids"][0].tolist() for each in inputs]
    outcome = train(job, ONE_ROW, forward_step=functools.partial(saving_logits, tmp_path))
    expected = {number: theirs(**each).logits[0] for number, each in enumerate(inputs)}
    torch.testing.assert_close(torch.load(tmp_path / "logits"), expected, atol=1e-4, rtol=1e-4)
    loss = their_losses(theirs, processor, job).mean()
    assert outcome.steps[0].loss == pytest.approx(loss.item(), 1e-5)
    loss.backward()
    assert_gradients(outcome.grads[0], outcome.weights, theirs)


@pytest.mark.parametrize(
    ("nproc", "layout"),
    [
        (4, "cp=2 pp=2 full; image colocated tp=2"),
        long(4, "tp=4 sp"),
        long(3, "cp=3 selective"),
        long(2, "pp=2 vpp=2"),
        long(4, "pp=2; image separate pp=2"),
        long(2, "fsdp2"),
        long(2, "mfsdp"),
    ],
)
def test_the_promise_holds(job, nproc, layout):
    assert_same(train(job, parallel(layout), nproc), reference(job))


@pytest.mark.parametrize(
    ("nproc", "layout", "more"),
    [
        (4, "tp=2 sp cp=2", "precision=bf16"),
        long(4, "pp=2 zero; image colocated tp=2", "model.language.attention_dropout=0.1"),
        long(3, "cp=2 full; image separate", "model.language.lora.rank=2"),
    ],
)
def test_every_layout_has_the_same_bits(job, nproc, layout, more):
    assert_bitwise(train(job, f"{BITWISE} {more} {parallel(layout)}", nproc), reference(job, f"{BITWISE} {more}"))


def test_a_run_resumes_in_another_layout_and_exports_to_its_class(job, tmp_path):
    first = train(job, f"train.exit_interval=1 {parallel('tp=2')}", 2, output=tmp_path)
    assert_same(joined(first, train(job, parallel("pp=2"), 2, output=tmp_path)), reference(job))
    assert call("export", tmp_path, tmp_path / "out")[0] == 0
    model, processor = loaded(tmp_path / "out")
    assert type(model) is transformers.Gemma3ForConditionalGeneration
    loss = their_losses(model, processor, job).mean().item()
    assert json.loads(call("eval", tmp_path)[1])["valid_loss"] == pytest.approx(loss, 1e-5)

    record = json.loads((job.parent / "train.json").read_text())[2]
    inputs, start = their_inputs(processor, record, job.parent)
    prompt = {key: x[:, :start] if x.shape == inputs["input_ids"].shape else x for key, x in inputs.items()}
    answer = processor.decode(model.generate(**prompt, max_new_tokens=12)[0, start:], skip_special_tokens=True)
    question = ["--prompt", record["conversations"][0]["value"], "--image", job.parent / record["image"][0]]
    assert call("generate", tmp_path, *question, "--max-new-tokens", 12)[1].rstrip("\n") == printed(answer)


def generated_logits(run, job, records):
    """Runs `generate` on all questions in one batch, and returns the logits of each of its steps."""
    from mimotrain.mimo_models.modules.language import LanguageModel
    from mimotrain.pretrain.cli import main

    found, last_logits = [], LanguageModel.last_logits
    LanguageModel.last_logits = lambda *args: found.append(last_logits(*args)) or found[-1]
    prompts = [{"prompt": each["conversations"][0]["value"], "image": each.get("image")} for each in records]
    (path := job.parent / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    assert main(["generate", str(run), "--prompts", str(path), "--max-new-tokens", "8"]) == 0
    return torch.stack(found, dim=1)


def test_generation_in_a_batch_has_the_logits_of_transformers(job, tmp_path):
    train(job, "optimizer.lr=0 train.train_iters=1 data.valid=null", output=tmp_path)
    (model, processor), records = loaded(job.parent / "model"), json.loads((job.parent / "train.json").read_text())
    [found] = run_ranks(generated_logits, 1, tmp_path, job, records)
    for ours, record in zip(found, records, strict=True):
        inputs, start = their_inputs(processor, record, job.parent)
        prompt = {key: x[:, :start] if x.shape == inputs["input_ids"].shape else x for key, x in inputs.items()}
        steps = model.generate(**prompt, max_new_tokens=8, output_logits=True, return_dict_in_generate=True).logits
        torch.testing.assert_close(ours, torch.cat(steps), atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize(("frozen_tower", "frozen"), [(True, True), (True, False), (False, False)])
def test_peft_loads_its_adapter(job, tmp_path, frozen_tower, frozen):
    options = f"model.language.lora.rank=2 model.encoders.image.frozen={frozen_tower} optimizer.lr=0.02"
    outcome = train(job, f"{options} model.encoders.image.projector.frozen={frozen}", output=tmp_path)
    assert call("export", tmp_path, tmp_path / "out", "--adapter")[0] == 0
    base = peft.PeftConfig.from_pretrained(tmp_path / "out").base_model_name_or_path
    assert base == str(job.parent / "model")
    model, processor = loaded(base)
    loss = their_losses(peft.PeftModel.from_pretrained(model, tmp_path / "out"), processor, job).mean().item()
    assert outcome.evaluations[-1].valid_loss == pytest.approx(loss, 1e-5)
    again = train(job, f"model.from_pretrained={tmp_path}/out optimizer.lr=0 train.train_iters=1")
    assert again.evaluations[-1].valid_loss == pytest.approx(loss, 1e-5)


def test_the_parameters_of_the_4b_model_are_counted_as_transformers_has_them(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        theirs = transformers.Gemma3ForConditionalGeneration(config).num_parameters()
    settings = ModelSettings(from_pretrained=str(tmp_path), language={"make_vocab_size_divisible_by": 64})
    description = ModelDescription.of(settings, tokenizer_size=262_145, seq_length=4096, own_output_layer=False)
    ours = sum(language_parameters(description, 1, 1, 1, 1, 0)) + sum(encoder_parameters(description, "image", 1))
    assert theirs == 4_300_079_472
    assert ours == theirs - 1152  # The estimate leaves out a projector's norm.
    assert (settings.language.window_attn_skip_freq, settings.encoders["image"].image_tokens) == (6, 256)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.language.num_experts=4", "has no experts"),
        ("model.language.window_attn_skip_freq=[1,0]", "lists 2 blocks, but num_layers is 4"),
        ("model.language.sliding_window=5", "sliding_window is 5, but .* has 6"),
        ("model.encoders.image.projector.pool=4", "pool 4 does not divide the 6 patches"),
        ("model.encoders.image.projector.bias=true", "has no bias"),
        ("model.encoders.image.processor.do_pan_and_scan=true", "pan and scan is not implemented"),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, override, message):
    with pytest.raises((ConfigError, ModelError), match=message):
        train(job, override)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_the_second_tier_refuses_a_whole_model_whose_images_it_would_take_as_text(tmp_path, kind):
    store_gemma(tmp_path) if kind == "gemma3" else store_qwen(tmp_path, kind)
    language = {"from_pretrained": str(tmp_path), "architecture": "transformers"}
    with pytest.raises(ValueError, match=f"the encoder image .* architecture {kind}"):
        ModelSettings(from_pretrained=str(tmp_path), language=language)
    clip = {"type": "clip", "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    assert ModelSettings(language=language, encoders={"image": clip}).language.family.whole_because
