"""The expert bias, the balancing loss by sample and the z-loss, against a plain loop on transformers' models."""

import json
import math
from collections import defaultdict
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from commands import call
from harness import (
    TOLERANCE,
    assert_bitwise,
    assert_identical,
    assert_same,
    joined,
    long,
    make_job,
    parallel,
    reference,
    train,
)
from pretrained import causal, stored

from mimotrain.pretrain import default_forward_step

LATENT = {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6}
LATENT |= {"qk_rope_head_dim": 4, "v_head_dim": 8, "num_hidden_layers": 3, "first_k_dense_replace": 1}
HYBRID = {"shared_expert_intermediate_size": 12, "layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
KINDS = {
    "deepseek_v3": LATENT | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 8},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8},
    "qwen3_5_moe_text": HYBRID | {"num_experts": 4, "moe_intermediate_size": 8},
}
TOP_K, BALANCING, Z, RATE, LR, EPS = 3, 0.3, 0.02, 0.01, 3e-3, 1e-4


def language(keys):
    return " ".join(f"model.language.{key}" for key in keys.split())


LOSSES = language(f"moe_router_load_balancing_type=seq_aux_loss moe_aux_loss_coeff={BALANCING} moe_z_loss_coeff={Z}")
DEEPSEEK = language(
    "architecture=deepseek_v3 num_query_groups=null q_lora_rank=12 kv_lora_rank=10 qk_head_dim=5 qk_pos_emb_head_dim=4 "
    "v_head_dim=7 num_experts=8 moe_ffn_hidden_size=12 moe_router_topk=3 moe_router_num_groups=4 "
    "moe_router_group_topk=2 moe_router_topk_scaling_factor=2.5 moe_layer_freq=[0,1,1,1]"
)
SHORT = f"{DEEPSEEK} {LOSSES} model.encoders.image.num_layers=1 train.train_iters=3 batch.global_batch_size=6"
BITWISE = f"{SHORT} numerics=bitwise bitwise.max_cp=2 bitwise.max_tp=2 bitwise.unit_tokens=100 precision=bf16"


def pretrained_job(folder, kind):
    """Returns a job on text of uneven lengths, the overrides that start it from a stored model, and that model."""
    model = causal(kind, **KINDS[kind], num_experts_per_tok=TOP_K)
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias.normal_(std=0.05)
    overrides = f"model.encoders.image=null model.language.from_pretrained={folder}/in tokenizer=bytes"
    overrides += f" optimizer.clip_grad=0 optimizer.weight_decay=0 optimizer.adam_eps={EPS} train.train_iters=3"
    return make_job(folder, [0] * 12), f"{overrides} batch.global_batch_size=6", stored(model, folder / "in")


def sample_terms(model, tokenizer, record):
    """Returns a sample's sums over its tokens, and by router how many of them each expert got."""
    question, answer = (turn["value"] for turn in record["conversations"])
    turns = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    start, whole = len(tokenizer.encode(prompt)), torch.tensor(tokenizer.encode(prompt + answer + tokenizer.eos_token))
    routed = {}
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [each.register_forward_hook(lambda router, _, output: routed.update({router: output})) for each in routers]
    output = model(whole[None], output_router_logits=True)
    for hook in hooks:
        hook.remove()
    terms, tokens = defaultdict(float), len(whole)
    for logits in output.router_logits:
        scores = logits.sigmoid() if model.config.model_type == "deepseek_v3" else logits.exp()
        experts = scores.size(1)
        # Equations 17 to 20 of the DeepSeek-V3 report.
        share = scores.topk(TOP_K).indices.flatten().bincount(minlength=experts) * experts / (TOP_K * tokens)
        terms["balancing"] += tokens * share @ (scores / scores.sum(1, keepdim=True)).mean(0)
        terms["z"] += logits.exp().sum(1).log().square().sum()
        terms["routed"] += tokens
    terms["loss"] = F.cross_entropy(output.logits[0, start - 1 : -1], whole[start:], reduction="sum")
    terms["targets"] = len(whole) - start
    return terms, {router: chosen.flatten().bincount(minlength=experts) for router, (*_, chosen) in routed.items()}


def follow(model, folder, outcome):
    """Trains transformers' model on the steps' samples, one by one, and checks each step's logs and routers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "in")
    records, trained = (
        json.loads((folder / "train.json").read_text()),
        [p for p in model.parameters() if p.requires_grad],
    )
    optimizer = torch.optim.AdamW(trained, LR, eps=EPS, weight_decay=0)
    for step, grads in zip(outcome.steps, outcome.grads, strict=True):
        terms, loads = zip(*(sample_terms(model, tokenizer, records[each]) for each in step.sample_ids), strict=True)
        total = {key: sum(each[key] for each in terms) for key in terms[0]}
        optimizer.zero_grad()
        ((total["loss"] + BALANCING * total["balancing"] + Z * total["z"]) / total["targets"]).backward()
        assert step.real_tokens * len(loads[0]) == total["routed"]
        assert step.loss == pytest.approx(total["loss"].item() / total["targets"], rel=1e-5)
        for name, key in (("load_balancing_loss", "balancing"), ("router_z_loss", "z")):
            assert step.metrics[name] == pytest.approx(total[key].item() / total["routed"], rel=1e-5)
        for name in (name for name in grads if name.endswith("router.weight")):
            expected = model.model.layers[int(name.split(".")[2])].mlp.gate.weight.grad
            assert (grads[name] - expected).norm() < TOLERANCE * expected.norm(), name
        optimizer.step()
        peaks = []
        for router in loads[0]:
            if hasattr(router, "e_score_correction_bias") and router.weight.requires_grad:
                load = sum(each[router] for each in loads).double()
                router.e_score_correction_bias += RATE * torch.sign(load.mean() - load).float()
                peaks.append(float(load.max() / load.mean()))
        assert step.metrics.get("max_expert_load") == max(peaks, default=None)


@pytest.mark.parametrize(
    ("kind", "nproc", "layout", "numerics"),
    [
        ("deepseek_v3", 2, "tp=2 sp full", "fast"),
        ("mixtral", 2, "ep=2", "fast"),
        long("deepseek_v3", 1, "", "fast"),
        long("deepseek_v3", 4, "cp=2 ep=2 zero", "fast"),
        long("deepseek_v3", 4, "tp=2 sp pp=2 full", "bitwise"),
        long("qwen3_moe", 2, "cp=2", "bitwise"),
        long("qwen3_5_moe_text", 4, "tp=2 sp cp=2 selective", "fast"),
    ],
)
def test_steps_end_on_the_weights_and_biases_of_a_plain_loop(tmp_path, kind, nproc, layout, numerics):
    job, overrides, theirs = pretrained_job(tmp_path, kind)
    overrides += f" {LOSSES} {parallel(layout)} numerics={numerics} batch.micro_batch_tokens=110 train.eval_interval=1"
    if kind == "deepseek_v3":
        overrides += f" model.language.moe_router_bias_update_rate={RATE}"
    follow(theirs, tmp_path, train(job, overrides, nproc, output="run"))
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    for name, weight in theirs.state_dict().items():
        assert (ours[name] - weight).norm() <= (0 if "correction" in name else TOLERANCE * weight.norm()), name


def test_lora_has_peft_s_layers_and_steps_and_leaves_the_bias(tmp_path):
    job, overrides, base = pretrained_job(tmp_path, "deepseek_v3")
    overrides += f" {LOSSES} model.language.lora.rank=3 data.valid=null"
    train(job, f"{overrides} optimizer.lr=0 train.train_iters=1", output="start")
    outcome = train(job, f"{overrides} {parallel('tp=2 sp')}", 2, output="run")
    for run, name in (("start", "first"), ("run", "last")):
        assert call("export", tmp_path / run, tmp_path / name, "--adapter")[0] == 0
    assert not (tmp_path / "last/base").exists()  # So every frozen weight is the pretrained one, and the bias too.
    linear = {name for name, module in base.model.named_modules(prefix="model") if isinstance(module, torch.nn.Linear)}
    assert set(json.loads((tmp_path / "last/adapter_config.json").read_text())["target_modules"]) == linear
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "first", is_trainable=True)
    follow(theirs.get_base_model(), tmp_path, outcome)
    last = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "last")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (last, theirs)), atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("balancing"))


def biases(outcome):
    found = torch.stack([values for name, values in outcome.weights.items() if name.endswith("expert_bias")])
    assert found.shape == (3, 8)
    return found


def assert_same_balancing(ours, theirs):
    assert_same(ours, theirs)
    assert biases(ours).equal(biases(theirs))
    for name in ("load_balancing_loss", "router_z_loss", *(["max_expert_load"] if biases(theirs).any() else [])):
        logged = [[step.metrics[name] for step in outcome.steps] for outcome in (ours, theirs)]
        assert logged[0] == pytest.approx(logged[1], rel=1e-5)


@pytest.mark.parametrize(
    ("more", "nproc", "layout"),
    [
        long("", 2, "pp=2 vpp=2 full"),
        long("", 2, "cp=2 ep=2 selective zero; image colocated"),
        long("", 2, "fsdp2"),
        long("", 4, "tp=2 sp ep=2 mfsdp full"),
        long("", 4, "tp=4 sp"),
        long("", 5, "pp=2 ep=2 zero; image separate"),
        long("", 8, "tp=2 sp cp=2 pp=2 ep=2"),
        long("q_lora_rank=null lora.rank=2", 4, "tp=2 sp cp=2 full"),
        long("lora.rank=2", 2, "fsdp2"),
        long("frozen=true", 2, "ep=2 full"),
    ],
)
def test_no_layout_changes_the_result(job, more, nproc, layout):
    overrides = f"{SHORT} {language(more)}"
    ours, theirs = (
        train(job, f"{overrides} {parallel(layout)} batch.micro_batch_tokens=110", nproc),
        reference(job, overrides, 3),
    )
    assert_same_balancing(ours, theirs)
    assert biases(ours).any() == (not more)


@pytest.mark.long
@pytest.mark.parametrize("more", ["", "q_lora_rank=null lora.rank=2"])
def test_a_dense_model_under_tp_without_sequence_parallelism(job, more):
    keys = "architecture=deepseek_v3 num_query_groups=null q_lora_rank=12 kv_lora_rank=10 qk_head_dim=5 v_head_dim=7"
    overrides = f"{language(f'{keys} {more}')} train.train_iters=2"
    assert_same(train(job, f"{overrides} {parallel('tp=2')}", 2), reference(job, overrides))


@pytest.mark.parametrize(
    ("more", "nproc", "layouts"),
    [
        ("", 2, ("tp=2 sp full", "cp=2 ep=2 zero")),
        long("attention_dropout=0.1 hidden_dropout=0.1", 4, ("pp=2 vpp=2 selective", "tp=2 sp ep=2; image colocated")),
        long("moe_router_load_balancing_type=aux_loss", 3, ("zero", "pp=2; image separate")),
        long("q_lora_rank=null lora.rank=3", 4, ("tp=2 sp cp=2", "pp=2 ep=2 full")),
    ],
)
def test_a_bitwise_run_in_bf16_moves_between_layouts(job, tmp_path, more, nproc, layouts):
    overrides = f"{BITWISE} {language(more)} data.valid=null"
    first = train(job, f"{overrides} {parallel(layouts[0])} train.exit_interval=2", nproc, output=tmp_path)
    second = train(job, f"{overrides} {parallel(layouts[1])}", nproc, output=tmp_path)
    ours, theirs = joined(first, second), train(job, overrides)
    assert_bitwise(ours, theirs)
    assert [step.metrics["router_z_loss"] for step in ours.steps] == [s.metrics["router_z_loss"] for s in theirs.steps]
    # bf16 has none of these multiples of the rate.
    assert biases(ours).abs().max().item() == pytest.approx(0 if "lora" in more else 3e-3, rel=1e-6)


def counting_empty_rows(batches, model):
    batch = next(batches)
    output, loss_function = default_forward_step(iter([batch]), model)
    report = {"empty_rows": torch.tensor([float(not len(batch["sample_ids"])), 1])}
    return output, lambda losses: (*loss_function(losses)[:2], report)


def test_rows_of_padding_count_for_nothing(job):
    # Interleaving takes rows in pairs, and each of the three samples has its own.
    overrides = f"{SHORT} batch.global_batch_size=3 train.train_iters=2 data.valid=null"
    layout = f"{parallel('pp=2 vpp=2 full')} batch.micro_batch_tokens=1"
    ours, theirs = train(job, f"{overrides} {layout}", 2, counting_empty_rows), reference(job, overrides, 3)
    assert [step.metrics["empty_rows"] for step in ours.steps] == [0.25, 0.25]
    assert_same_balancing(ours, theirs)


def spoiling(once, spoilt, state, batches, model):
    """Gives rows of the second step a loss of NaN, and other tokens, which go to other experts."""
    if not state.training or state.progress.step != 1 or (once and spoilt):
        return default_forward_step(batches, model)
    spoilt.append(True)
    batch = next(batches)
    output, loss_function = default_forward_step(iter([batch | {"input_ids": batch["input_ids"] * 0}]), model)
    return output, lambda losses: loss_function(losses * math.nan)


def test_a_skipped_step_moves_no_bias_and_a_rerun_counts_once(job):
    overrides = f"{SHORT} data.valid=null train.train_iters=2"
    skipped = train(job, f"{overrides} train.skip_bad_steps=1", forward_step=partial(spoiling, False, []))
    assert skipped.steps[1].skipped and biases(skipped).abs().max().item() == pytest.approx(1e-3)
    rerun = train(job, f"{overrides} train.rerun_bad_steps=true", forward_step=partial(spoiling, True, []))
    plain = train(job, overrides, forward_step=partial(spoiling, True, [True]))
    assert "transient" in rerun.steps[1].warnings[0]
    assert_identical(rerun, plain)
    assert rerun.steps[1].metrics["max_expert_load"] == plain.steps[1].metrics["max_expert_load"]


@pytest.mark.long
@pytest.mark.parametrize("stage", ["moe_router_bias_update_rate=0", "frozen=true", "lora.rank=2"])
def test_the_bias_is_in_every_checkpoint_and_the_hash_and_goes_to_a_new_stage(job, tmp_path, stage):
    """The frozen encoder gives the checkpoints files that are written once, and linked from then on."""
    overrides = f"{SHORT} data.valid=null model.encoders.image.frozen=true checkpoint.save_interval=1"
    first = train(job, f"{overrides} {parallel('fsdp2')}", 2, output=tmp_path / "first")
    overrides += f" {language(stage)} checkpoint.pretrained_checkpoint={tmp_path}/first"
    train(job, f"{overrides} train.exit_interval=2 {parallel('pp=2')}", 2, output=tmp_path / "second")
    second = train(job, f"{overrides} {parallel('mfsdp')}", 2, output=tmp_path / "second")
    assert biases(first).abs().max().item() == pytest.approx(3e-3) and biases(second).equal(biases(first))


@pytest.mark.long
def test_the_hash_covers_the_bias(job):
    overrides = f"{BITWISE} data.valid=null train.train_iters=1"
    ours, theirs = train(job, overrides), train(job, f"{overrides} model.language.moe_router_bias_update_rate=0")
    assert {name.rpartition(".")[2] for name, x in ours.weights.items() if not x.equal(theirs.weights[name])} == {
        "expert_bias"
    }
    assert ours.steps[-1].weights_hash != theirs.steps[-1].weights_hash


@pytest.mark.long
@pytest.mark.parametrize("clips", [None, [1, 0]], ids=["llava", "joined"])
def test_behind_encoders_it_exports_as_one_model_that_keeps_the_bias_in_fp32(tmp_path, clips):
    job = make_job(tmp_path, clips=clips)
    outcome = train(job, SHORT, output="run")
    for name, dtype in (("out", "float32"), ("half", "bfloat16")):
        assert call("export", tmp_path / "run", tmp_path / name, "--dtype", dtype)[0] == 0
    loader = transformers.AutoModelForCausalLM if clips else transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(tmp_path / "half", trust_remote_code=True, dtype=torch.bfloat16)
    stored_biases = torch.stack([x for key, x in model.state_dict().items() if key.endswith("correction_bias")])
    torch.testing.assert_close(stored_biases, biases(outcome), rtol=0, atol=0)
    again = f"model.from_pretrained={tmp_path}/out optimizer.lr=0 model.language.moe_router_bias_update_rate=0"
    (job.parent / "bare.yaml").write_text(json.dumps(yaml.safe_load(job.read_text()) | {"model": {}}))
    again = train(job.parent / "bare.yaml", f"{again} train.train_iters=1")
    assert again.evaluations[-1].valid_loss == pytest.approx(outcome.evaluations[-1].valid_loss, rel=1e-5)
