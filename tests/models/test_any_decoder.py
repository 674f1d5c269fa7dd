"""`architecture: transformers` trains what a plain transformers loop trains, or refuses the model by name."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from commands import call
from decoders import assert_as_plain_loop, loaded, mean_loss, plain_loop, store_decoder, text_job
from harness import TOLERANCE, configured, long, metric, train
from remote_decoder import store_remote

from mimotrain.mimo_models import ModelDescription, ModelError, ModelSettings
from mimotrain.mimo_models.any_decoder.probe import probe
from mimotrain.pretrain import ConfigError, load_config

PACKED, PADDED = "on packed rows", "on padded batches"
FUSED, OWN_LOGITS = "fused with the loss;", "logits of targets only;"


@pytest.mark.parametrize(
    ("kind", "rows", "logits"),
    [
        ("gpt2", PACKED, FUSED),  # Learnt positions, fewer than a row has tokens, and Conv1D.
        ("bloom", PADDED, FUSED),  # ALiBi.
        ("lfm2", PADDED, FUSED),  # This and the next two mix tokens in ways that ignore positions.
        ("mamba", PADDED, FUSED),
        ("nemotron_h", PADDED, FUSED),
        ("gemma2", PACKED, OWN_LOGITS),  # Capped logits, windows, and attention without a fused kernel.
        ("cohere", PACKED, OWN_LOGITS),  # Scaled logits.
        ("granite", PACKED, OWN_LOGITS),
        ("phi", PACKED, OWN_LOGITS),  # An output layer with a bias.
        ("gpt_oss", PACKED, FUSED),  # Experts, and sinks.
        ("glm4_moe", PACKED, FUSED),  # Experts with a stored bias, whose files have other tensors than the module.
        ("gemma3n_text", PACKED, OWN_LOGITS),  # Shared keys and values, and a second embedding.
        ("llama4_text", PADDED, FUSED),  # It scales its queries by their place in the row, from 8,192 on.
        long("roberta", PADDED, OWN_LOGITS),  # Its positions do not start at 0.
        long("zamba2", PADDED, FUSED),  # Blocks that share weights.
        long("gemma4_text", PADDED, FUSED),
    ],
)
def test_two_steps_on_packed_rows_are_those_of_a_plain_loop(tmp_path, kind, rows, logits):
    summary = assert_as_plain_loop(store_decoder(kind, tmp_path / "in"), tmp_path)
    assert rows in summary and logits in summary
    assert f"tier    transformers, without tp, cp, ep or pp: no native family has the model_type {kind}" in summary


def test_the_run_says_why_a_llama_is_not_native(tmp_path):
    summary = assert_as_plain_loop(store_decoder("llama", tmp_path / "in", attention_bias=True), tmp_path)
    assert "for its native family, it has attention_bias True" in summary


def test_a_model_with_a_native_family_may_take_either_tier_and_keeps_it(tmp_path):
    job, own = text_job(tmp_path, store_decoder("llama", tmp_path / "in"))
    native, second = train(job, own, output="run"), train(job, f"{own} model.language.architecture=transformers")
    assert "tier    native, as architecture llama" in native.summary
    assert any(line.endswith("as model.language.architecture asks") for line in second.summary)
    assert [step.loss for step in second.steps] == pytest.approx([step.loss for step in native.steps], rel=TOLERANCE)
    with pytest.raises(ConfigError, match=r"architecture=transformers \(was llama\)"):
        train(job, f"{own} model.language.architecture=transformers train.train_iters=3", output="run")


def findings(source):
    settings = ModelSettings(language={"from_pretrained": str(source)})
    description = ModelDescription.of(settings, tokenizer_size=263, seq_length=64, own_output_layer=False)
    twins = (settings.language.family.construct(description, torch.float32, noise) for noise in ("none", "published"))
    return probe(*twins, torch.device("cpu"))


def test_weights_that_hide_a_leak_or_a_cap_do_not_fool_the_probes(tmp_path):
    model = loaded(store_decoder("lfm2", tmp_path / "leaky"))
    for key, weight in model.named_parameters():
        if key.endswith("conv.conv.weight"):
            weight.data[..., :-1] = 0  # Until the first update, each token sees itself alone.
    model.save_pretrained(tmp_path / "leaky")
    assert PADDED in assert_as_plain_loop(tmp_path / "leaky", tmp_path)
    assert findings(store_decoder("gemma2", tmp_path / "capped", final_logit_softcapping=1e4)).head == "chosen"
    assert findings(store_decoder("gemma2", tmp_path / "plain", final_logit_softcapping=None)).head == "fused"
    assert not findings(store_remote(tmp_path / "faint", fault="faint leak")).packs
    assert findings(store_remote(tmp_path / "sound")).packs


@pytest.mark.long
def test_rounding_in_a_deep_model_is_not_taken_for_a_fault(tmp_path):
    """Gemma 3n does not scale its attention, so each of its 35 blocks magnifies the errors of the one before."""
    sizes = {"vocab_size": 263, "vocab_size_per_layer_input": 263, "hidden_size_per_layer_input": 16}
    transformers.Gemma3nTextConfig(hidden_size=256, intermediate_size=256, **sizes).save_pretrained(tmp_path)
    assert findings(tmp_path).packs
    # This twin magnifies them a millionfold.
    assert findings(store_decoder("dory", tmp_path / "chaotic", initializer_range=0.02)).blocks_apart


def test_the_probes_leave_the_random_generators_alone(tmp_path):
    source = store_decoder("gpt2", tmp_path, resid_pdrop=0.5)
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    findings(source)
    assert before == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("bert", {"is_decoder": False}, "BertLMHeadModel .* is not causal"),
        ("phimoe", {}, "PhimoeForCausalLM .* cannot be turned off without changing its logits"),
        ("rwkv", {}, "RwkvForCausalLM .* a forward pass changes its rwkv"),
        (None, {"fault": "batch"}, "OwnForCausalLM .* the samples of a batch interact"),
        (None, {"fault": "noise"}, "OwnForCausalLM .* something else in training"),
    ],
)
def test_a_model_that_cannot_be_trained_rightly_is_refused(tmp_path, kind, more, message):
    with pytest.raises(ModelError, match=message):
        findings(store_decoder(kind, tmp_path, **more) if kind else store_remote(tmp_path, **more))


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("t5", {}, "model_type t5, which is an encoder-decoder"),
        ("bart", {}, "model_type bart, which is an encoder-decoder"),
        ("vit", {}, "model_type vit, for which transformers has no causal language model"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, r"quantised \(gptq\)"),
    ],
)
def test_a_config_that_is_no_trainable_decoder_is_refused(tmp_path, kind, more, message):
    transformers.AutoConfig.for_model(kind, **more).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load_config("text", [f"model.language.from_pretrained={tmp_path}"])


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return text_job(folder, store_decoder("gpt2", folder / "in"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        *(
            (f"parallel.language.{axis}=2", f"{axis} 2 does not work with .* whole")
            for axis in ("tp", "cp", "ep", "pp")
        ),
        ("parallel.data_parallel=megatron_fsdp", "megatron_fsdp does not work .* Use torch_fsdp2"),
        ("parallel.recompute_granularity=selective", "selective does not work .* Use full"),
        ("bitwise.max_cp=2", "bitwise.max_cp does not work"),
        ("performance.compile=true", "performance.compile does not work"),
        ("model.language.rotary_base=500", "rotary_base does nothing for architecture transformers"),
        ("model.language.num_experts=4", "num_experts does nothing for architecture transformers"),
        ("model.language.init_method_std=0.5", "init_method_std does nothing for architecture transformers"),
        ("model.language.lora.targets=[q_proj]", "q_proj, which is none of this model's c_attn, c_fc, c_proj"),
        ("model.language.num_layers=2", "num_layers is 2, but .* has 4"),
        ("data.seq_length=65", "GPT2LMHeadModel takes at most 64 tokens"),
    ],
)
def test_a_setting_that_it_cannot_honour_is_refused(gpt2, override, message):
    job, own = gpt2
    with pytest.raises((ConfigError, ModelError), match=message):
        train(job, f"{own} {override}")


def test_a_rotary_embedding_that_follows_the_batch_limits_the_samples(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    job, own = text_job(tmp_path, store_decoder("llama", tmp_path / "in", rope_parameters=rope))
    with pytest.raises(ModelError, match=r"at most 64 tokens\. Beyond those, its dynamic rotary .* samples interact"):
        train(job, f"{own} data.seq_length=65")


def test_files_that_lack_a_weight_are_refused(tmp_path):
    model = loaded(store_decoder("gpt2", tmp_path / "whole"))
    state = {key: x for key, x in model.state_dict().items() if key != "transformer.ln_f.bias"}
    model.save_pretrained(tmp_path / "in", state_dict=state)
    with pytest.raises(ModelError, match=r"has no weights for transformer\.ln_f\.bias"):
        train(*text_job(tmp_path, tmp_path / "in"))


def test_dropout_is_the_run_s_and_the_export_keeps_the_model_s(tmp_path):
    rates = {"resid_pdrop": 0.3, "attn_pdrop": 0.3, "embd_pdrop": 0.3}
    job, own = text_job(tmp_path, store_decoder("gpt2", tmp_path / "in", **rates))
    [step] = train(job, f"{own} train.train_iters=1", output="run").steps
    [loss], _ = plain_loop(loaded(tmp_path / "in", **dict.fromkeys(rates, 0.0)), job, [step])
    assert step.loss == pytest.approx(loss, rel=1e-6)
    for key in ("hidden_dropout", "attention_dropout"):
        [noisy] = train(job, f"{own} train.train_iters=1 model.language.{key}=0.3").steps
        assert noisy.loss != pytest.approx(loss, rel=1e-4)
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert rates.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()


def test_an_output_layer_that_differs_from_the_embedding_is_not_tied(tmp_path):
    source = store_decoder("gpt2", tmp_path / "in", tie_word_embeddings=False)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert "has an output layer of its own" in assert_as_plain_loop(source, tmp_path)


def test_remote_code_runs_only_if_trusted_and_the_run_keeps_it(tmp_path):
    source, run, out = store_remote(tmp_path / "in", mark=tmp_path / "ran"), tmp_path / "run", tmp_path / "out"
    job, own = text_job(tmp_path, source)
    own = [job, *own.split(), f"data.valid={tmp_path}/valid.json", "model.language.lora.targets=[q_proj]"]

    def assert_refused(*words):
        status, output = call(*words)
        assert status and "own.OwnForCausalLM" in output and "add --trust-code" in output, output
        assert not (tmp_path / "ran").exists()

    for command in ("train", "plan", "inspect"):
        assert_refused(command, *own)
    assert call("train", *own, "train.exit_interval=1", "--trust-code")[0] == 0
    (tmp_path / "ran").unlink()
    shutil.move(source, tmp_path / "moved")
    stored = [["train", *own], ["train", run / "config.yaml"], ["eval", run], ["generate", run, "--prompt", "a"]]
    for words in (*stored, ["export", run, out]):
        assert_refused(*words)
    for words in (*stored, ["export", run, out]):
        status, output = call(*words, "--trust-code")
        assert status == 0, output
    records = json.loads((tmp_path / "valid.json").read_text())
    expected = mean_loss(loaded(out, trust_remote_code=True), records)
    assert metric(run, "valid_loss")[-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.download
@pytest.mark.long
def test_distilgpt2_trains_as_in_a_plain_loop(tmp_path):
    name, rates = "distilbert/distilgpt2", dict.fromkeys(("resid_pdrop", "attn_pdrop", "embd_pdrop"), 0.0)
    try:
        model = loaded(name, **rates)
    except OSError:
        pytest.skip("the hub is out of reach")
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, chat_template=template)
    job, own = text_job(tmp_path, name)
    own = [*own.split(), f"tokenizer={name}", f"data.chat_template={template}", "optimizer.weight_decay=0"]
    assert configured(job, own).model.language.architecture == "transformers"
    steps = train(job, [*own, "optimizer.lr=1e-4"]).steps
    losses, _ = plain_loop(model, job, steps, tokenizer, rate=1e-4)
    assert [step.loss for step in steps] == pytest.approx(losses, rel=TOLERANCE)
