"""Pretrained models in, under any layout, and folders out that transformers agrees with."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from commands import call
from harness import assert_same, conversation, long, make_job, parallel, train
from PIL import Image
from pretrained import LLAMA3, TEXT, answer_losses, causal, prompted, store_llava, stored, their_logits
from safetensors.torch import load_file
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from mimotrain import pgroups
from mimotrain.mimo_models import BuildOptions, ModelDescription, ModelError, ModelSettings, Preprocessor, build_module
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError, load_config, pretrain
from mimotrain.pretrain.terminal import printable

SMOL, SIGLIP, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/siglip-base-patch16-224", "openai/whisper-tiny"


def ours(settings, name):
    """One module, split over all the ranks."""
    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(world.size), tp=world.size))
    description = ModelDescription.of(ModelSettings(**settings), tokenizer_size=263, seq_length=64)
    return build_module(description, name, groups, device=world.device, options=BuildOptions())[0].eval()


@torch.no_grad()
def our_logits(source):
    tokens = torch.arange(5, 45)[None]
    return ours({"language": {"from_pretrained": source}}, "language")(tokens, tokens - 5, torch.tensor([0, 40]))


@pytest.mark.parametrize(
    ("kind", "more", "tp"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}, 1),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}}, 2),
        ("mistral", {"sliding_window": 64, "head_dim": 6}, 1),
        ("mistral", {"sliding_window": 7}, 2),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}, 1),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}, 1),
        ("llama", {"sliding_window": 7}, 1),  # That class never reads it.
        ("qwen2", {"tie_word_embeddings": True}, 2),
        ("qwen3", {"head_dim": 16}, 4),
    ],
)
def test_a_language_family_goes_in_and_comes_out(tmp_path, kind, more, tp):
    theirs = stored(causal(kind, **more), tmp_path / "in", max_shard_size="20KB")
    torch.testing.assert_close(
        run_ranks(our_logits, tp, str(tmp_path / "in"), reuse=True)[0], their_logits(theirs), atol=1e-4, rtol=0
    )

    job = make_job(tmp_path, [0] * 6)
    source = f"model.language.from_pretrained={tmp_path}/in tokenizer=bytes"
    overrides = f"model.encoders.image=null {source} data.seq_length=64"
    train(job, f"{overrides} optimizer.lr=0 train.train_iters=1", output="run")
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(exported) is type(theirs)
    torch.testing.assert_close(their_logits(exported), their_logits(theirs), atol=1e-6, rtol=0)


def test_weights_in_a_pickle_file(tmp_path):
    theirs = stored(causal("llama"), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(
        run_ranks(our_logits, 1, str(tmp_path), reuse=True)[0], their_logits(theirs), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("gemma", {}, "model_type gemma"),
        ("llama", {"attention_bias": True}, "attention_bias True"),
        ("llama", {"hidden_act": "relu"}, "hidden_act relu"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "rope_type dynamic"),
    ],
)
def test_what_no_native_family_implements_takes_the_second_tier_or_is_refused_by_name(tmp_path, kind, more, message):
    transformers.AutoConfig.for_model(kind, **TEXT | more).save_pretrained(tmp_path)
    source = f"model.language.from_pretrained={tmp_path}"
    language = load_config("text", [source]).model.language
    assert language.architecture == "transformers" and message in language.family.tier[0]
    with pytest.raises(ConfigError, match=f"{message}, which is not implemented"):
        load_config("text", [source, "model.language.architecture=llama"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.seq_length=65", "sliding_window of 64"),
        ("data.seq_length=64 model.language.num_layers=1", "num_layers is 1"),
    ],
)
def test_settings_that_the_weights_contradict_are_refused(tmp_path, overrides, message):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    stored(causal("qwen3_moe", use_sliding_window=True, sliding_window=64, **experts), tmp_path / "in")
    with pytest.raises(ModelError, match=message):
        train(make_job(tmp_path, [0] * 6), f"model.language.from_pretrained={tmp_path}/in {overrides}")


def their_loss(folder, path):
    """transformers' loss per target token on conversations of one question and one answer, and its first answer."""
    model = transformers.LlavaForConditionalGeneration.from_pretrained(folder)
    processor, records = transformers.AutoProcessor.from_pretrained(folder), json.loads(path.read_text())
    with torch.no_grad():
        losses = [answer_losses(model, processor, record, path.parent) for record in records]
    asked = prompted(processor, records[0], path.parent)
    answer = model.generate(**asked, max_new_tokens=6)[0, asked["input_ids"].size(1) :]
    return float(torch.cat(losses).mean()), processor.decode(answer, skip_special_tokens=True)


def assert_export_equals_eval(folder):
    status, output = call("eval", folder / "run")
    assert status == 0, output
    assert call("export", folder / "run", folder / "out")[0] == 0
    loss, answer = their_loss(folder / "out", folder / "valid.json")
    assert json.loads(output.splitlines()[-1])["valid_loss"] == pytest.approx(loss, rel=1e-5)
    return loss, answer


@pytest.mark.parametrize(
    ("vision", "strategy", "nproc", "layout"),
    [
        ("clip", "default", 4, "tp=2; image separate pp=2"),
        long("clip", "full", 2, "fsdp2"),
        long("siglip", "full", 2, "mfsdp"),
    ],
)
def test_a_whole_llava_is_trained_and_exported(tmp_path, vision, strategy, nproc, layout):
    store_llava(tmp_path / "in", vision, strategy)
    job, source = make_job(tmp_path, [1, 0, 2, 1, 0, 1]), f"model.from_pretrained={tmp_path}/in"

    untouched = train(job, f"{source} optimizer.lr=0 train.train_iters=1").evaluations[0].valid_loss
    assert untouched == pytest.approx(their_loss(tmp_path / "in", tmp_path / "valid.json")[0], rel=1e-5)
    assert_same(train(job, f"{source} {parallel(layout)}", nproc, output="run"), train(job, source))
    _, answer = assert_export_equals_eval(tmp_path)
    question = json.loads((tmp_path / "valid.json").read_text())[0]["conversations"][0]["value"]
    options = ["--prompt", question, "--image", tmp_path / "valid-0-0.png", "--max-new-tokens", 6]
    assert call("generate", tmp_path / "run", *options) == (0, printable(answer) + "\n")


@pytest.mark.parametrize("model", ["model.encoders.image.pad_to_square=true", long("model.language.num_experts=3")])
def test_a_model_from_scratch_is_exported_without_its_padding(tmp_path, model):
    job = make_job(tmp_path)
    Image.new("RGB", (20, 5), "red").save(tmp_path / "valid-1-0.png")
    outcome = train(job, f"{model} {parallel('tp=2 sp')}", 2, output="run")
    assert assert_export_equals_eval(tmp_path)[0] == pytest.approx(outcome.evaluations[0].valid_loss, rel=1e-5)
    assert json.loads((tmp_path / "out/config.json").read_text())["text_config"]["vocab_size"] == 263
    status, output = call("eval", tmp_path / "run", *parallel("pp=2; image separate").split())
    assert status == 2 and "--nproc 3" in output
    for name, *arguments, override in [
        ("eval", "data.train=other.json"),
        ("generate", "--prompt=A", "parallel.language.tp=2"),
        ("export", tmp_path / "half", "precision=bf16"),
    ]:
        status, output = call(name, tmp_path / "run", *arguments, override)
        assert status == 2 and f"does nothing in {name}" in output


def test_modules_without_a_common_class_have_a_folder_each(tmp_path):
    weights = train(make_job(tmp_path, clips=[1]), output="run").weights
    status, output = call("export", tmp_path / "run", tmp_path / "out")
    assert status == 0 and "trust_remote_code=True" in output
    audio = WhisperEncoder.from_pretrained(tmp_path / "out/audio")
    image = transformers.AutoModel.from_pretrained(tmp_path / "out/image")
    assert torch.equal(audio.layers[1].fc2.weight, weights["audio.layers.1.mlp.down.weight"])
    assert torch.equal(image.get_input_embeddings().weight, weights["image.patch_embedding.weight"])
    assert torch.equal(
        load_file(tmp_path / "out/audio/projector.safetensors")["up.bias"], weights["audio.projector.up.bias"]
    )
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 2


def media_item(source):
    rng = np.random.default_rng(0)
    if source == WHISPER:
        return rng.uniform(-0.5, 0.5, 16_000).astype(np.float32)
    return Image.fromarray(rng.integers(0, 256, (90, 70, 3), dtype=np.uint8))


@torch.no_grad()
def our_features(source):
    language = {"num_layers": 1, "hidden_size": 24, "num_attention_heads": 2}
    encoder = ours({"language": language, "encoders": {"media": {"from_pretrained": source}}}, "media")
    encoder.projector, encoder.width = torch.nn.Identity(), encoder.settings.hidden_size
    preprocessor = Preprocessor(encoder.settings)
    inputs = {key: tensor[None] for key, tensor in preprocessor.prepare(media_item(source)).items()}
    return encoder(inputs, [preprocessor.count(16_000)])


@pytest.mark.download
@pytest.mark.parametrize("source", [SMOL, long(SIGLIP), long(WHISPER)])
@torch.no_grad()
def test_real_models_match_whole_and_split(source):
    if source == SMOL:
        expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    elif source == SIGLIP:
        pixels = transformers.SiglipImageProcessorPil.from_pretrained(SIGLIP)(media_item(source), return_tensors="pt")
        tower = transformers.SiglipVisionModel.from_pretrained(SIGLIP)
        expected = tower(**pixels, output_hidden_states=True).hidden_states[-1][0]
    else:
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
        clip = extractor(media_item(source), sampling_rate=16_000, return_tensors="pt")
        expected = transformers.WhisperModel.from_pretrained(WHISPER).encoder(**clip).last_hidden_state[0, :50]
    for tp in (1, 3):
        actual = run_ranks(our_logits if source == SMOL else our_features, tp, source, timeout=600)[0]
        assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.download
@pytest.mark.long
def test_the_laptop_recipe_trains_heterogeneous_and_exports(tmp_path):
    Image.new("RGB", (30, 20), "red").save(tmp_path / "red.png")
    records = [conversation("<image>\nColour?", "Red.", image=["red.png"]), conversation("1+1?", "Two.", image=[])]
    (tmp_path / "valid.json").write_text(json.dumps(records))
    data = f"data.train={tmp_path}/valid.json data.valid={tmp_path}/valid.json"
    short = "batch.micro_batch_size=1 batch.global_batch_size=2 train.train_iters=3"
    llava = "model.encoders.image.projector.type=mlp model.encoders.image.projector.pool=1"
    overrides = f"output_dir={tmp_path}/run {data} {short} {llava} {parallel('; image separate')}".split()
    run_ranks(pretrain, 2, load_config("smol-llava", overrides), timeout=600)
    assert_export_equals_eval(tmp_path)
    shutil.rmtree(tmp_path)
