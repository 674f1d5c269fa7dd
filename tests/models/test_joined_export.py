"""A model of freely joined parts loads in transformers as one, and is the model that was trained."""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from commands import call
from decoders import store_decoder
from exports import WHISPER, model, tower
from harness import configured, long, train
from own_classes import NESTED, write_own_classes
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model_state_dict
from PIL import Image
from pretrained import VISION, causal, stored
from read_exports import card_code, load
from timed_videos import SCREEN, write_timed_video
from whole_models import QWEN_TOKENS, store_smolvlm, write_video

from mimotrain.data_collate import load_tokenizer
from mimotrain.data_collate.modalities import video
from mimotrain.data_collate.modalities.files import MediaFile
from mimotrain.mimo_models.huggingface.saved_folder import add_to_config
from mimotrain.mimo_models.standalone.decoding import VideoFile
from mimotrain.pretrain import ConfigError, load_config
from mimotrain.pretrain.data.inputs import media_encoders, tokenizer_of
from mimotrain.pretrain.data.loader import open_source

_AUDIO = WHISPER | {"max_source_positions": 8, "init_method_std": 0.2}
_SOME_FRAMES = {"video_processor": {"fps": 2, "num_frames": 3}}
_WINDOWS = {"sliding_window": 5, "window_attn_skip_freq": 2}


def _tiles(kind, folder):
    store_smolvlm(folder, kind)
    encoder = {"from_pretrained": str(folder), "projector": {"type": "mlp", "bias": True}, **_SOME_FRAMES}
    return {"language": {"from_pretrained": str(folder)}, "encoders": {"tiles": encoder}}


def _idefics3(folder):
    store_smolvlm(folder, "idefics3")
    return {"from_pretrained": str(folder)}


def _with_qwen_tokens(architecture, kind, folder, **language):
    """The tower's own tokens and M-RoPE apply, but a second encoder leaves transformers without a class."""
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return model(architecture, tower(kind, **_SOME_FRAMES) | {"audio": _AUDIO}, **language) | {"tokenizer": str(folder)}


def _with_lora(folder):
    stored(causal("llama", vocab_size=261), folder)  # So LoRA trains the rows of new tokens too.
    return {"language": {"from_pretrained": str(folder), "lora": {"rank": 2}}, "encoders": {"audio": _AUDIO}}


def _any_decoder(kind, encoders, folder, lora=None, **more):
    store_decoder(kind, folder, max_position_embeddings=1024, **more)
    return {"language": {"from_pretrained": str(folder), "lora": lora}, "encoders": encoders}


def _with_nested_model(folder):
    transformers.AutoModel.from_config(transformers.CLIPVisionConfig(**VISION)).save_pretrained(folder / "tower")
    (folder / "nested.py").write_text(NESTED)
    return model(encoders={"image": {"type": f"{folder}/nested.py:Nested", "options": {"path": str(folder / "tower")}}})


CASES = {
    "three encoders": model(
        encoders={
            "square": tower("clip", keep_class_token=True, **_SOME_FRAMES)["image"],
            "audio": _AUDIO | {"projector": {"pool": 3}},
            "train": tower("dinov2", projector={"type": "linear", "pool": 2})["image"],
        },
        num_experts=3,
    ),
    "own classes": lambda folder: model(encoders=write_own_classes(folder), share_embeddings_and_output_weights=False),
    "a nested model": _with_nested_model,
    "deepstack and m-rope": functools.partial(_with_qwen_tokens, "qwen3_vl", "qwen3_vl"),
    "m-rope in time": functools.partial(_with_qwen_tokens, "qwen2_5_vl", "qwen2_5_vl"),
    "delta net": functools.partial(
        _with_qwen_tokens, "qwen3_5_moe", "qwen3_5", num_experts=4, kv_channels=32, num_layers=4
    ),
    "deepstack alone": model("qwen3_moe", tower("qwen3_vl"), num_experts=3),
    "no merger": model("qwen2", tower("qwen2_5_vl", projector={"type": "mlp"}), num_experts=3),
    "early layers": model(
        encoders=tower("siglip2", feature_layer=-2, projector={"pool": 2}) | {"audio": _AUDIO | {"feature_layer": 1}}
    ),
    "pooled siglip": model(encoders=tower("siglip", pad_to_square=True, projector={"pool": 2, "bias": False})),
    "tiles": functools.partial(_tiles, "idefics3"),
    "timestamps": functools.partial(_tiles, "smolvlm"),
    "lora": _with_lora,
    "llava": model(encoders=tower("siglip", **_SOME_FRAMES)),
    "llava with dinov2": model(encoders=tower("dinov2", feature_layer=-2, projector={"bias": False})),
    "idefics3": _idefics3,
    "gemma3": model("gemma3", tower("gemma3", **_SOME_FRAMES), **_WINDOWS),
    "images that see ahead": model("gemma3", tower("gemma3", **_SOME_FRAMES) | {"audio": _AUDIO}, **_WINDOWS),
    "an averaging projector": model(encoders=tower("gemma3", image_size=16, projector={"pool": 2}, **_SOME_FRAMES)),
    "gpt2": functools.partial(_any_decoder, "gpt2", tower("clip") | {"audio": _AUDIO}),
    "capped logits and deepstack": functools.partial(_any_decoder, "gemma2", tower("qwen3_vl")),
    "converted experts": functools.partial(_any_decoder, "glm4_moe", tower("siglip")),
    "a second embedding": functools.partial(_any_decoder, "gemma4_text", tower("siglip")),
    "convolutions and lora": functools.partial(
        _any_decoder, "lfm2", {"audio": _AUDIO}, lora={"rank": 2}, vocab_size=261
    ),
}
OF_TRANSFORMERS = {"llava", "llava with dinov2", "idefics3", "gemma3"}
BY_DEFAULT = {"three encoders", "own classes", "deepstack and m-rope", "gpt2"}
every_case = pytest.mark.parametrize("case", [case if case in BY_DEFAULT else long(case) for case in CASES])


def write_conversations(folder, images, audio):
    """Returns conversations whose parts name their files, which are as cameras and recorders save them."""
    noise = np.random.default_rng(0)
    (turned := Image.Exif())[274] = 6
    Image.fromarray(noise.integers(256, size=(20, 33, 3), dtype=np.uint8)).save(folder / "turned.jpg", exif=turned)
    Image.fromarray(noise.integers(256, size=(17, 9, 4), dtype=np.uint8)).save(folder / "clear.png")
    Image.fromarray(noise.integers(2**16, size=(17, 9), dtype=np.uint16)).save(folder / "deep.png")
    soundfile.write(folder / "long.wav", noise.uniform(-1, 1, (9000, 2)), 22_050)  # Two windows and a half.
    soundfile.write(folder / "short.flac", noise.uniform(-1, 1, 700), 16_000)
    write_video(folder / "even.mp4", (24, 16), frames=32)
    write_timed_video(folder / "uneven.mkv", SCREEN, reordered=2)
    frames = {"type": "video", "video": [str(folder / name) for name in ("clear.png", "deep.png") * 2], "fps": 0.5}

    def part(kind, name):
        return [{"type": kind, kind: str(folder / name)}] if (audio if kind == "audio" else images) else []

    def text(words):
        return [{"type": "text", "text": words}]

    questions = [
        [*part("audio", "long.wav"), *part("image", "turned.jpg"), *text("Or"), *part("audio", "short.flac")],
        text("No media?"),
        [*part("video", "even.mp4"), *part("image", "clear.png"), *text("What moves?")],
        [*text("And "), *part("video", "uneven.mkv"), *part("audio", "short.flac"), *[frames] * images, *text("?")],
    ]
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": text("A cat." * number)}]
        for number, question in enumerate(questions, start=1)
    ]


def write_job(folder, name, settings):
    settings, data = dict(settings), {"train": "data.json", "valid": "data.json", "seq_length": 1024}
    job = {"precision": "fp32", "tokenizer": settings.pop("tokenizer", None), "model": settings, "data": data}
    job |= {
        "batch": {"global_batch_size": 4, "micro_batch_size": 2},
        "train": {"train_iters": 1},
        "optimizer": {"lr": 0.02},
    }
    (folder / name).write_text(json.dumps(job | {"output_dir": str(folder / "unused"), "seed": 5}))
    return folder / name


@functools.cache
def _exported(case, root):
    (folder := root / f"joined-{list(CASES).index(case)}").mkdir()
    settings = CASES[case](folder / "in") if callable(CASES[case]) else CASES[case]
    names = set(settings.get("encoders", ["image"]))
    conversations = write_conversations(folder, images=names != {"audio"}, audio=bool(names & {"audio", "frames"}))
    (folder / "data.json").write_text(json.dumps([{"messages": each} for each in conversations]))
    outcome = train(write_job(folder, "job.yaml", settings), output="run")
    status, notes = call("export", folder / "run", folder / "out", "--trust-code")
    assert status == 0 and "departs from training" not in notes and "not checked" not in notes, notes
    return folder, conversations, outcome.evaluations[-1].valid_loss


@pytest.fixture
def exported(tmp_path_factory):
    """Returns a case's folder with its `run` and its export `out`, the conversations, and the run's loss on them."""
    return lambda case: _exported(case, tmp_path_factory.getbasetemp())


def loaded(folder, case="", **options):
    kind = transformers.AutoModelForImageTextToText if case in OF_TRANSFORMERS else transformers.AutoModelForCausalLM
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    return load(kind, folder, trust_remote_code=case not in OF_TRANSFORMERS, **options), processor


def tensors(processor, conversations, **options):
    return processor.apply_chat_template(conversations, tokenize=True, return_dict=True, return_tensors="pt", **options)


def samples_of(folder):
    config = configured(folder / "job.yaml")
    tokenizer = tokenizer_of(config)
    corpus = open_source(config.data.valid, config, tokenizer, media_encoders(config, tokenizer))
    return [corpus.sample(number) for number in range(len(corpus))]


def loss_of(model, processor, conversations, samples, side="left"):
    """Returns the model's own loss on one padded batch, with the targets of training."""
    inputs = tensors(processor, conversations, padding=True, padding_side=side)
    is_target = torch.tensor(np.concatenate([[False, *each.targets[:-1]] for each in samples]))
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[inputs["attention_mask"].bool()] = inputs["input_ids"][inputs["attention_mask"].bool()].where(
        is_target, -100
    )
    return model(**inputs, labels=labels).loss


@pytest.mark.long
def test_a_process_tells_apart_two_exports_of_one_name_with_the_same_tower(exported):
    models = [loaded(exported(case)[0] / "out")[0] for case in ("deepstack alone", "capped logits and deepstack")]
    assert [type(each).__name__ for each in models] == ["JoinedForCausalLM", "JoinedDecoderForCausalLM"]


@every_case
def test_the_loss_is_that_of_eval(case, exported):
    folder, conversations, loss = exported(case)
    (model, processor), samples = loaded(folder / "out", case), samples_of(folder)
    if case not in OF_TRANSFORMERS:  # Those have a token for placeholders.
        for conversation, sample in zip(conversations, samples, strict=True):
            assert tensors(processor, conversation)["input_ids"][0].tolist() == sample.tokens[:-1].tolist()
    for side in ("left", "right"):
        assert loss_of(model, processor, conversations, samples, side).item() == pytest.approx(loss, abs=1e-5)


@every_case
@torch.no_grad()
def test_generation_with_a_cache_and_padding_is_that_of_whole_passes(case, exported):
    folder, conversations, _ = exported(case)
    (model, processor), prompts = loaded(folder / "out", case), [each[:1] for each in conversations]
    batch = tensors(processor, prompts, add_generation_prompt=True, padding=True, padding_side="left")
    steps = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    together = model.generate(**batch, **steps)
    for number, prompt in enumerate(prompts):
        alone, answer = tensors(processor, prompt, add_generation_prompt=True), together.sequences[number, None, -4:]
        whole = {"input_ids": torch.cat([alone["input_ids"], answer], 1), "attention_mask": None}
        expected = model(**{**alone, **whole}).logits[0, -5:-1]
        torch.testing.assert_close(torch.stack(together.logits)[:, number], expected, atol=2e-4, rtol=0)
    # The same for a loop of the user's own, which passes nothing but the cache on.
    cache = model(**alone, use_cache=True).past_key_values
    torch.testing.assert_close(model(answer[:, :1], past_key_values=cache).logits[0, 0], expected[1], atol=2e-4, rtol=0)
    if case != "llava" and case != "llava with dinov2":  # transformers' own mixes up the images of a batch's beams.
        beams = {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
        assert model.generate(**batch, **beams)[-1, -3:].equal(model.generate(**alone, **beams)[0, -3:])


@every_case
def test_it_can_be_saved_again(case, exported, tmp_path):
    folder, conversations, loss = exported(case)
    for each in loaded(folder / "out", case):
        each.save_pretrained(tmp_path)
    assert loss_of(*loaded(tmp_path, case), conversations, samples_of(folder)).item() == pytest.approx(loss, abs=1e-5)


@every_case
def test_it_imports_again_with_the_same_loss(case, exported):
    folder, _, loss = exported(case)
    job = write_job(folder, "again.yaml", {"from_pretrained": "out"})
    status, output = call("eval", job, "seed=6", "--trust-code")
    assert status == 0, output
    assert json.loads(output.splitlines()[-1])["valid_loss"] == pytest.approx(loss, abs=1e-5)


def run_card(folder, then=""):
    """Runs the card's code in a copy of the export, where neither mimotrain nor megatron-core can be imported."""
    blocked = "import sys; sys.modules.update(dict.fromkeys(['mimotrain', 'megatron', 'my_helpers']))\n"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    code = blocked + card_code(folder) + then
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("case", ["own classes", long("three encoders"), long("timestamps"), long("llava")])
def test_the_card_runs_without_mimotrain(case, exported, tmp_path):
    shutil.copytree(exported(case)[0] / "out", tmp_path / "moved")
    assert run_card(tmp_path / "moved", "print(tokens.size(1) > inputs['input_ids'].size(1))").endswith("True\n")


def test_it_trains_on_in_bf16_with_recomputation(exported):
    folder, conversations, loss = exported("deepstack and m-rope")
    model, processor = loaded(folder / "out", dtype=torch.bfloat16)
    model.train().gradient_checkpointing_enable()
    (found := loss_of(model, processor, conversations, samples_of(folder))).backward()
    assert found.item() == pytest.approx(loss, rel=0.02)
    assert {(each.dtype, each.grad is None) for each in model.parameters() if each.requires_grad} == {
        (torch.bfloat16, False)
    }


@pytest.mark.long
def test_an_adapter_loads_and_imports_again(exported, tmp_path):
    folder, conversations, loss = exported("lora")
    status, notes = call("export", folder / "run", tmp_path / "adapter", "--adapter")
    assert status == 0 and "vLLM" not in notes
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", trust_remote_code=True)
    assert model.peft_config["default"].trainable_token_indices
    out = (tmp_path / "adapter").rename(tmp_path / "moved")
    exec(card_code(out, str(out)), card := {})
    samples = samples_of(folder)
    for each in (card["model"], model):
        assert loss_of(each, card["processor"], conversations, samples).item() == pytest.approx(loss, abs=1e-5)
    with card["model"].disable_adapter():
        assert loss_of(card["model"], card["processor"], conversations, samples).item() != pytest.approx(loss, abs=1e-3)
    status, output = call("eval", write_job(folder, "adapter.yaml", {"from_pretrained": str(out)}))
    assert status == 0 and json.loads(output.splitlines()[-1])["valid_loss"] == pytest.approx(loss, abs=1e-5)


def _adapted_towers(folder):
    """Each projector is frozen, so that the adapters are all that peft has to train."""
    own = write_own_classes(folder)["patches"]["projector"]
    towers = {kind: tower(kind)["image"] for kind in ("dinov2", "siglip2", "clip", "qwen3_vl")} | {"audio": _AUDIO}
    for rank, (name, values) in enumerate(towers.items(), start=2):
        projector = own if name == "clip" else {}
        towers[name] = values | {"lora": {"rank": rank, "alpha": 8}, "projector": projector | {"frozen": True}}
    return towers


@pytest.mark.long
@pytest.mark.parametrize("language", [{"frozen": True}, {"lora": {"rank": 2}}], ids=["frozen", "lora"])
def test_encoders_adapters_train_as_peft_s_and_import_again(tmp_path, language):
    conversations = write_conversations(tmp_path, images=True, audio=True)
    (tmp_path / "data.json").write_text(json.dumps([{"messages": each} for each in conversations]))
    job = write_job(tmp_path, "job.yaml", model(encoders=_adapted_towers(tmp_path / "in"), **language))
    own = "optimizer.weight_decay=0 optimizer.clip_grad=0 optimizer.adam_eps=1e-3 optimizer.lr_decay_style=constant"
    train(job, f"{own} optimizer.lr=0", output="start")
    outcome = train(job, f"{own} optimizer.lr=3e-3 train.train_iters=3", output="run")
    for run, name, *flags in (("start", "first", "--adapter"), ("run", "last", "--adapter"), ("run", "merged")):
        status, notes = call("export", tmp_path / run, tmp_path / name, "--trust-code", *flags)
        assert status == 0, notes

    (merged, processor), samples = loaded(tmp_path / "merged"), samples_of(tmp_path)
    theirs, last = (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / name, trust_remote_code=True, is_trainable=True)
        for name in ("first", "last")
    )
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    optimizer, final = torch.optim.AdamW(trained, 3e-3, eps=1e-3, weight_decay=0), outcome.evaluations[-1].valid_loss
    for step in outcome.steps:
        optimizer.zero_grad()
        (loss := loss_of(theirs, processor, conversations, samples)).backward()
        optimizer.step()
        assert step.loss == pytest.approx(loss.item(), 1e-5)
    torch.testing.assert_close(*map(get_peft_model_state_dict, (last, theirs)), atol=1e-5, rtol=1e-4)
    for each in (last, merged):
        assert loss_of(each, processor, conversations, samples).item() == pytest.approx(final, abs=1e-5)
    moved = (tmp_path / "last").rename(tmp_path / "moved")
    status, output = call("eval", write_job(tmp_path, "again.yaml", {"from_pretrained": str(moved)}), "--trust-code")
    assert status == 0, output
    assert json.loads(output.splitlines()[-1])["valid_loss"] == pytest.approx(final, abs=1e-5)


def test_an_export_s_code_is_not_run_unasked(exported):
    folder, _, _ = exported("own classes")
    job = write_job(folder, "unasked.yaml", {"from_pretrained": "out"})
    with pytest.raises(
        ConfigError, match=r"add --trust-code, or name it: model.encoders.patches.type=.*own_my_classes"
    ):
        load_config(job)
    mine = f"{folder}/in/my classes.py"
    named = {"patches.type": "Patches", "patches.projector.type": "Gated", "frames.type": "Frames"}
    encoders = load_config(job, [f"model.encoders.{key}={mine}:{name}" for key, name in named.items()]).model.encoders
    assert (encoders["patches"].options, encoders["patches"].projector.options) == ({"width": 8}, {"factor": 3})


def test_an_override_gives_every_module_of_the_export(exported):
    out = exported("three encoders")[0] / "out"
    config = load_config(
        write_job(out.parent, "other.yaml", model(encoders={"audio": WHISPER})), [f"model.from_pretrained={out}"]
    )
    assert {name: each.from_pretrained for name, each in config.model.encoders.items()} == {
        name: str(out / name) for name in ("square", "audio", "train")
    }
    assert list(config.model.encoders) == ["square", "audio", "train"] and config.tokenizer == str(out / "language")
    fewer = load_config(out.parent / "other.yaml", [f"model.from_pretrained={out}", "model.encoders.square=null"])
    assert list(fewer.model.encoders) == ["audio", "train"]


def test_removing_the_encoder_image_leaves_the_others(exported, tmp_path):
    out = shutil.copytree(exported("three encoders")[0] / "out", tmp_path / "adapter/base")
    (out / "square").rename(out / "image")
    add_to_config(out, mimotrain_encoders=["image", "audio", "train"])
    LoraConfig(base_model_name_or_path=str(out), target_modules=["q_proj"]).save_pretrained(out.parent)
    for source in (out, out.parent):
        fewer = load_config("text", [f"model.from_pretrained={source}", "model.encoders.image=null"])
        assert list(fewer.model.encoders) == ["audio", "train"]


@pytest.mark.long
def test_a_llava_with_the_modules_folders_can_lose_its_tower(exported):
    out = exported("llava with dinov2")[0] / "out"
    assert not load_config("text", [f"model.from_pretrained={out}", "model.encoders.image=null"]).model.encoders


def test_a_recipe_s_tower_goes_with_the_model_that_gave_its_weights(exported, tmp_path):
    out = exported("three encoders")[0] / "out"
    assert list(load_config("qwen3-vl", [f"model.from_pretrained={out}"]).model.encoders) == [
        "square",
        "audio",
        "train",
    ]
    text = f"model.from_pretrained={out}/language"
    assert not load_config("smolvlm", [text]).model.encoders
    other = load_config("smolvlm", [text, f"model.encoders.image.from_pretrained={out}/train"]).model.encoders["image"]
    assert (other.type, other.frozen) == ("dinov2", True)
    # These towers never had pretrained weights.
    job = write_job(tmp_path, "job.yaml", {"from_pretrained": str(out / "language"), "encoders": tower("clip")})
    assert [list(load_config(each, [text]).model.encoders) for each in (job, "digits")] == [["image"]] * 2


def test_own_classes_import_and_export_again_from_the_hub_s_cache(exported, tmp_path):
    """Each file there is a link to one that is named by its hash."""
    folder, conversations, loss = exported("own classes")

    def link(source, target):
        os.symlink(shutil.copy(source, tmp_path / hashlib.sha1(source.encode()).hexdigest()), target)

    shutil.copytree(folder / "out", tmp_path / "snapshot", copy_function=link)
    job = write_job(folder, "linked.yaml", {"from_pretrained": str(tmp_path / "snapshot")})
    for command in (
        ["train", job, "optimizer.lr=0", f"output_dir={tmp_path}/run"],
        ["export", tmp_path / "run", tmp_path / "out"],
    ):
        status, output = call(*command, "--trust-code")
        assert status == 0, output
    assert {path.name for path in tmp_path.glob("out/*.py")} == {path.name for path in folder.glob("out/*.py")}
    assert loss_of(*loaded(tmp_path / "out"), conversations, samples_of(folder)).item() == pytest.approx(loss, abs=1e-5)


@pytest.mark.long
def test_an_adapter_says_that_its_language_model_has_no_encoder(exported, tmp_path):
    folder = exported("lora")[0]
    settings = {"from_pretrained": "out", "language": {"lora": {"rank": 2}}}
    train(write_job(folder, "more.yaml", settings), output="more")
    status, notes = call("export", folder / "more", tmp_path / "adapter", "--adapter")
    assert status == 0 and "language is not named as the base: it does not hold the encoder audio." in notes


@pytest.mark.long
def test_a_run_from_an_export_resumes_after_that_has_gone(exported):
    folder, _, _ = exported("three encoders")
    shutil.copytree(folder / "out", folder / "start")
    # The export's order of encoders, which is that of an image's tokens, holds whichever the config mentions.
    job = write_job(folder, "stage.yaml", {"from_pretrained": "start", "encoders": {"train": {"frozen": True}}})
    constant = ["numerics=bitwise", "optimizer.lr_decay_style=constant"]
    unbroken = train(job, [*constant, "train.train_iters=2"])
    train(job, constant, output="stage")
    shutil.rmtree(folder / "start")
    resumed = train(job, [*constant, "train.train_iters=2"], output="stage")
    assert resumed.steps[-1].weights_hash == unbroken.steps[-1].weights_hash
    assert call("export", folder / "stage", folder / "stage-out")[0] == 0 and loaded(folder / "stage-out")


def test_what_would_go_wrong_in_silence_is_refused(exported, tmp_path):
    folder, conversations, _ = exported("three encoders")
    model, processor = loaded(folder / "out")
    inputs = tensors(processor, conversations[0])
    with pytest.raises(ValueError, match=r"has \d+ placeholders of the encoder square, but its inputs fill 0"):
        model(inputs["input_ids"], media_ids=inputs["media_ids"])
    with pytest.raises(ValueError, match="without media_ids"):
        model.generate(**{key: x for key, x in inputs.items() if key != "media_ids"})
    with pytest.raises(ValueError, match="has 1 <image> marker"):
        processor(text="<image>")
    with pytest.raises(ValueError, match="has the key 'video_start'"):
        tensors(processor, [{"role": "user", "content": [{"type": "video", "video": "a.mp4", "video_start": 1}]}])
    with pytest.warns(UserWarning, match="num_frames has no effect"):
        tensors(processor, conversations[1], num_frames=2)
    model.save_pretrained(shutil.copytree(folder / "out", tmp_path / "tuned"))
    with pytest.raises(ConfigError, match="saved again by transformers"):
        load_config(write_job(tmp_path, "job.yaml", {"from_pretrained": "tuned"}))


def test_media_in_memory_give_what_their_files_do(exported):
    folder, _, _ = exported("three encoders")
    _, processor = loaded(folder / "out")
    samples, rate = soundfile.read(folder / "long.wav", dtype="float32")
    files = [{"type": "image", "path": folder / "turned.jpg"}, {"type": "audio", "url": (folder / "long.wav").as_uri()}]
    objects = [
        {"type": "image", "image": Image.open(folder / "turned.jpg")},
        {"type": "audio", "audio": {"array": samples, "sampling_rate": rate}},
    ]
    first, second = (tensors(processor, [{"role": "user", "content": parts}]) for parts in (files, objects))
    torch.testing.assert_close(dict(first), dict(second), atol=0, rtol=0)
    assert len(first["audio.input_features"]) == 3


def test_a_pretrained_model_s_files_cannot_name_code_for_the_export(tmp_path):
    stored(causal("llama"), text := tmp_path / "text")
    config = json.loads((text / "tokenizer_config.json").read_text())
    (text / "tokenizer_config.json").write_text(json.dumps(config | {"auto_map": {"AutoTokenizer": [None, "a.B"]}}))
    transformers.AutoModel.from_config(transformers.SiglipVisionConfig(**VISION)).save_pretrained(tmp_path / "tower")
    code = {"call": "os:mkdir", "values": {"path": str(tmp_path / "ran")}, "parts": {}}
    transformers.SiglipImageProcessorPil(size=(8, 8), extra=code, parts={"a": code}).save_pretrained(tmp_path / "tower")
    (tmp_path / "data.json").write_text(json.dumps([{"messages": write_conversations(tmp_path, True, False)[0]}] * 4))
    encoder = {"from_pretrained": "tower", "projector": {"type": "linear"}}
    train(
        write_job(tmp_path, "job.yaml", {"language": {"from_pretrained": "text"}, "encoders": {"a": encoder}}),
        output="run",
    )
    status, notes = call("export", tmp_path / "run", tmp_path / "out")
    assert status == 0 and "departs" not in notes and not (tmp_path / "ran").exists()
    assert "auto_map" not in json.loads((tmp_path / "out/tokenizer_config.json").read_text())


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".avi", ".mov"])
@pytest.mark.parametrize(
    ("times", "last_seconds", "reordered"),
    [(SCREEN, 1, 0), ([n / 30 for n in range(20)], 1 / 30, 2), ([n / 30 for n in range(20)], 5, 2)],
    ids=["uneven", "even", "held"],
)
def test_a_video_has_the_times_that_the_data_loader_finds(tmp_path, suffix, times, last_seconds, reordered):
    write_timed_video(path := tmp_path / f"a{suffix}", times, last_seconds, reordered=reordered)
    ours = video._measure(MediaFile(str(path)))
    theirs = VideoFile(str(path)).size(None)
    assert theirs == (*ours, ours.times, ours.list_fps)
    numbers = [0, 7, 7, len(times) - 1]
    frames = VideoFile(str(path)).content(None, SimpleNamespace(frames=numbers))
    assert frames == [video._read_frames(MediaFile(str(path)), ours, numbers)[number] for number in numbers]
