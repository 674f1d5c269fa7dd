"""LoRA against peft, under every kind of layout, and out through `export`."""

import json

import peft
import pytest
import torch
import transformers
from commands import call
from harness import assert_bitwise, assert_same, configured, joined, long, make_job, parallel, reference, train
from pretrained import causal, stored
from whole_models import ragged_job, store_qwen, store_smolvlm, their_losses

from mimotrain.pretrain import ConfigError

LORA = "model.language.lora.rank=4 model.language.lora.alpha=12"
HYBRID = (
    "model.language.architecture=qwen3_5_moe model.language.num_experts=4 model.language.linear_attention_freq=2 "
    "model.language.num_query_groups=1"
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("lora"))


def with_adapter(folder, **options):
    """Loads the base that the adapter names, and the adapter on it."""
    config = json.loads((folder / "adapter_config.json").read_text())
    base = getattr(transformers, config["auto_mapping"]["base_model_class"]).from_pretrained(
        config["base_model_name_or_path"]
    )
    return peft.PeftModel.from_pretrained(base, folder, **options)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("smolvlm", "null"),
        ("qwen3_5_moe", "null"),
        long("qwen2_5_vl", "[q_proj,v_proj,up_proj]"),
        long("qwen3_vl", "null"),
    ],
)
def test_steps_match_peft_s_from_the_same_start_and_both_exports_load(tmp_path, kind, targets):
    (store_smolvlm if kind == "smolvlm" else store_qwen)(tmp_path / "model", kind)
    job = ragged_job(tmp_path, "model")
    overrides = (
        f"{LORA} model.language.lora.targets={targets} model.encoders.image.frozen=true optimizer.weight_decay=0"
    )
    overrides += " optimizer.clip_grad=0 optimizer.adam_eps=1e-3 optimizer.lr=3e-3"
    train(job, f"{overrides} optimizer.lr=0 train.train_iters=1", output="start")
    outcome = train(job, f"{overrides} train.train_iters=3", output="run")
    for run, name, *flags in (("start", "first", "--adapter"), ("run", "last", "--adapter"), ("run", "merged")):
        status, said = call("export", tmp_path / run, tmp_path / name, *flags)
        assert status == 0 and ("vLLM refuses an adapter with modules_to_save" in said) == bool(flags)
    assert not (tmp_path / "last/base").exists()

    theirs, processor = (
        with_adapter(tmp_path / "first", is_trainable=True),
        transformers.AutoProcessor.from_pretrained(tmp_path / "last"),
    )
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    assert sum(map(torch.numel, trained)) == sum(map(torch.numel, outcome.grads[0].values()))
    optimizer = torch.optim.AdamW(trained, lr=3e-3, eps=1e-3, weight_decay=0)
    for step in outcome.steps:
        optimizer.zero_grad()
        (loss := their_losses(theirs, processor, job).mean()).backward()
        optimizer.step()
        assert step.loss == pytest.approx(loss.item(), 1e-5)
    last = with_adapter(tmp_path / "last")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (last, theirs)), atol=1e-5, rtol=1e-4)
    for model in (last, transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")):
        assert their_losses(model, processor, job).mean().item() == pytest.approx(
            outcome.evaluations[-1].valid_loss, 1e-5
        )
    again = train(job, f"model.from_pretrained={tmp_path}/last train.train_iters=1 data.valid=null")
    assert again.steps[0].loss == pytest.approx(outcome.evaluations[-1].valid_loss, 1e-5)


def test_the_default_targets_are_peft_s_linear_layers(job, tmp_path):
    base = stored(causal("qwen2"), tmp_path / "model")
    overrides = f"{LORA} model.encoders.image=null model.language.from_pretrained={tmp_path}/model data.valid=null"
    overrides += " tokenizer=bytes"
    outcome = train(make_job(tmp_path, [0] * 8), overrides, output="run")
    frozen = base.num_parameters()
    trained, _ = peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules="all-linear")
    ).get_nb_trainable_parameters()
    assert f"model   language {trained:,} trained, {frozen:,} frozen parameters" in outcome.summary
    status, said = call("export", tmp_path / "run", tmp_path / "out", "--adapter")
    assert status == 0 and "vLLM" not in said
    layer = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").get_base_model().model.layers[1]
    assert layer.mlp.up_proj.lora_B.default.weight.equal(outcome.weights["language.layers.1.mlp.up.lora_b"])


@pytest.mark.parametrize(
    ("model", "nproc", "layout"),
    [
        long(HYBRID, 4, "tp=2 sp pp=2 full zero"),
        ("model.language.lora.targets=[k_proj,down_proj]", 3, "tp=2; image separate"),
        long("", 2, "mfsdp"),
        long("", 2, "cp=2 fsdp2"),
        long("", 4, "tp=2 fsdp2 full"),
        long("", 4, "tp=4 sp selective"),
        long("", 4, "pp=2 vpp=2 zero; image colocated"),
        long(HYBRID, 2, "ep=2 zero"),
        long(f"{HYBRID} model.language.lora.targets=[q_proj]", 4, "pp=4"),  # Two stages have nothing to train.
    ],
    ids=lambda value: str(value)[-30:],
)
def test_the_promise_holds(job, model, nproc, layout):
    outcome, expected = train(job, f"{LORA} {model} {parallel(layout)}", nproc), reference(job, f"{LORA} {model}")
    assert_same(outcome, expected)
    assert outcome.summary[3] == expected.summary[3] and "frozen" in outcome.summary[3]
    assert all(".lora_" in name for name in outcome.grads[0] if name.startswith("language"))


def test_it_is_bitwise_across_a_resume_and_exports_with_its_base(job, tmp_path):
    overrides = f"{LORA} numerics=bitwise train.train_iters=12"
    layouts = [(2, parallel("pp=2; image colocated")), (2, parallel("zero"))]
    parts = [
        train(job, f"{overrides} train.exit_interval=6 {layout}", nproc, output=tmp_path) for nproc, layout in layouts
    ]
    assert_bitwise(joined(*parts), train(job, overrides))
    assert "so they are in base" in call("export", tmp_path, tmp_path / "adapter", "--adapter")[1]
    assert call("export", tmp_path, tmp_path / "merged")[0] == 0
    merged = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(with_adapter(tmp_path / "adapter").merge_and_unload().state_dict(), merged.state_dict())


def test_adapters_start_beside_another_run_s_weights(job, tmp_path):
    first = train(job, "train.train_iters=1", output=tmp_path / "first")
    still = f"{LORA} optimizer.lr=0 train.train_iters=1"
    second = train(
        job,
        f"{still} checkpoint.pretrained_checkpoint={tmp_path}/first {parallel('tp=2')}",
        2,
        output=tmp_path / "second",
    )
    torch.testing.assert_close(second.weights, train(job, still).weights | first.weights, rtol=0, atol=0)
    assert "--adapter needs" in call("export", tmp_path / "first", tmp_path / "out", "--adapter")[1]


@pytest.mark.parametrize("targets", ["all-linear", "[all-linear]"])
def test_all_linear_is_the_default(job, tmp_path, targets):
    written = job.read_text().replace("language: {", f"language: {{lora: {{rank: 4, alpha: 12, targets: {targets}}}, ")
    (tmp_path / "job.yaml").write_text(written)
    overridden = configured(job, f"{LORA} model.language.lora.targets={targets}")
    assert configured(tmp_path / "job.yaml").model == overridden.model == configured(job, LORA).model


@pytest.mark.parametrize(
    ("override", "message"),
    [("lora.targets=[query]", "query, which is none of this model's down_proj"), ("frozen=true", "Remove frozen")],
)
def test_mistakes_are_named(job, override, message):
    with pytest.raises(ConfigError, match=message):
        configured(job, f"{LORA} model.language.{override}")
