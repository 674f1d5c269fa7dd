"""On a stand-in for a GPU, no operation mixes host and device tensors, and a step waits as often as is listed."""

import inspect
import json
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from decoders import store_decoder
from harness import configured, long, make_job, parallel, train
from shadow_device import DEVICE, ShadowDevice
from whole_models import ragged_job, store_qwen, store_smolvlm

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, default_forward_step, pretrain

SMALL = "train.train_iters=3 batch.global_batch_size=4 batch.micro_batch_size=2 model.language.num_layers=2"
LATENT = "precision=bf16 " + " ".join(
    f"model.language.{key}"
    for key in """architecture=deepseek_v3 num_query_groups=null q_lora_rank=8 kv_lora_rank=8 qk_head_dim=8 v_head_dim=8
    qk_pos_emb_head_dim=8 num_experts=4 moe_router_num_groups=2 moe_router_group_topk=1 moe_z_loss_coeff=0.01
    moe_router_load_balancing_type=seq_aux_loss moe_aux_loss_coeff=0.01""".split()  # noqa: SIM905
)
ADAPTERS = " ".join(f"model.{name}.lora.dropout=0.1" for name in ("language", "encoders.image", "encoders.audio"))
MODELS = {
    "bf16": "precision=bf16",
    "fp32": "",
    "experts": "precision=bf16 model.language.num_experts=4 model.language.moe_aux_loss_coeff=0.01",
    "frozen": "precision=bf16 model.language.frozen=true model.encoders.image.frozen=true",
    "bitwise": "precision=bf16 numerics=bitwise model.language.hidden_dropout=0.1",
    "tiled experts": "precision=bf16 numerics=bitwise bitwise.max_cp=2 bitwise.max_tp=2 batch.global_batch_size=1 "
    "model.language.architecture=qwen3_5_moe model.language.num_experts=4 model.language.linear_attention_freq=2 "
    "model.language.moe_aux_loss_coeff=0.01 model.language.lora.rank=2",
    "adapters": f"precision=bf16 {ADAPTERS}",
    "tiled adapters": f"precision=bf16 numerics=bitwise {ADAPTERS} model.encoders.image.type=dinov2",
    "muon": "precision=bf16 optimizer.type=muon model.language.num_experts=4",
    "tiled muon": f"precision=bf16 optimizer.type=muon numerics=bitwise {ADAPTERS}",
    "4 layers": "precision=bf16 model.language.num_layers=4",
    "windows": "precision=bf16 model.language.architecture=gemma3 model.language.sliding_window=8 "
    "model.language.window_attn_skip_freq=2 model.encoders.image.type=gemma3",
    "latent": LATENT,
    "tiled latent": f"{LATENT} numerics=bitwise bitwise.max_cp=2 bitwise.max_tp=2 batch.global_batch_size=1",
    "delta net": "precision=bf16 model.language.architecture=qwen3_5_moe model.language.num_experts=4 "
    "model.language.linear_attention_freq=2",
}
# The model, which has an image and an audio encoder; ranks; layout; host synchronisations per step on the worst rank.
CASES = [
    ("bf16", 1, "", 2),
    ("experts", 1, "", 2),
    ("delta net", 1, "", 2),
    ("bitwise", 1, "", 2),
    ("latent", 1, "", 2),
    long("adapters", 1, "full", 2),
    long("tiled adapters", 1, "", 2),
    long("muon", 2, "zero; image colocated dp=1 tp=2", 2),
    long("tiled muon", 2, "tp=2", 2),
    long("latent", 2, "cp=2 full", 2),
    long("tiled latent", 2, "tp=2 sp", 6),
    long("windows", 1, "", 2),
    long("windows", 2, "cp=2 full", 2),
    long("tiled experts", 2, "tp=2 sp", 6),  # One more for each block in each layer of experts.
    long("tiled experts", 2, "cp=2 ep=2", 4),
    long("delta net", 2, "cp=2 selective", 2),
    ("bf16", 2, "zero; image colocated dp=1 tp=2", 2),
    long("fp32", 1, "full", 2),
    long("frozen", 2, "", 2),
    long("experts", 2, "ep=2", 4),
    long("bf16", 2, "tp=2 sp", 2),
    long("bf16", 2, "cp=2", 2),
    long("bf16", 2, "pp=2", 6),
    long("4 layers", 2, "pp=2 vpp=2", 14),
    long("bf16", 2, "; image separate", 2),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("shadow"), clips=[1, 0, 2])


def train_on_shadow_device(config, forward_step=default_forward_step):
    """Returns the whole run's mixes, and the synchronisations of each step after the first, which also sets up."""
    shadow, steps = ShadowDevice(), []

    class Steps(Hook):
        def after_step(self, record):
            # Only a run's last step has a hash of the weights.
            hashing = [each for each in shadow.syncs if record.weights_hash and "checkpoints/state.py" in each]
            steps.append(Counter({finding: n for finding, n in shadow.syncs.items() if finding not in hashing}))
            shadow.syncs.clear()

    with shadow.installed():
        pretrain(config, forward_step, hooks=[Steps()])
    return shadow.mixes, steps[1:]


def listed(findings):
    return "".join(f"\n{count} x {finding}" for finding, count in findings.items())


def assert_keeps_to_the_device(config, nproc, allowed):
    mixes, steps = zip(*run_ranks(train_on_shadow_device, nproc, config), strict=True)
    assert not any(mixes), f"host and device tensors mix:{listed(sum(mixes, Counter()))}"
    worst = max((step for rank in steps for step in rank), key=Counter.total)
    assert worst.total() == allowed, f"a step has these host synchronisations:{listed(worst)}"


@pytest.mark.parametrize(("model", "nproc", "layout", "allowed"), CASES)
def test_a_step_keeps_to_the_device(job, model, nproc, layout, allowed):
    assert_keeps_to_the_device(configured(job, f"{SMALL} {MODELS[model]} {parallel(layout)}"), nproc, allowed)


@pytest.mark.parametrize(
    ("objective", "nproc", "layout", "allowed"),
    [
        ("dpo", 1, "", 2),
        ("distill", 1, "", 2),
        long("dpo", 2, "cp=2", 2),
        long("distill", 2, "tp=2 sp", 2),
    ],
)
def test_an_objective_with_a_frozen_model_keeps_to_the_device(tmp_path, objective, nproc, layout, allowed):
    job, options = make_job(tmp_path), f"{SMALL} precision=bf16 data.valid=null"
    if objective == "dpo":
        pair = {"prompt": "<image>Which?", "chosen": "This one.", "rejected": "That.", "image": "train-1-0.png"}
        (tmp_path / "train.json").write_text(json.dumps([pair] * 4))
    else:  # Its table must be copied into line with the student's.
        train(job, f"{options} model.language.vocab_size=900 model.language.lora.rank=2", output="teacher")
        options += f" objective.teacher={tmp_path}/teacher"
    config = configured(job, f"{options} objective.type={objective} objective.sft_weight=0.5 {parallel(layout)}")
    assert_keeps_to_the_device(config, nproc, allowed)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl", long("qwen2_5_vl"), long("qwen3_5")])
def test_a_whole_model_with_adapters_keeps_to_the_device(tmp_path, kind):
    (store_smolvlm if kind == "smolvlm" else store_qwen)(tmp_path / "model", kind)
    config = configured(ragged_job(tmp_path, "model"), "precision=bf16 model.language.lora.rank=2 data.valid=null")
    [(mixes, [step])] = run_ranks(train_on_shadow_device, 1, config)
    assert not mixes, f"host and device tensors mix:{listed(mixes)}"
    assert step.total() == 2, f"a step has these host synchronisations:{listed(step)}"


@pytest.mark.parametrize(
    ("kind", "more"), [("gpt2", "model.language.lora.rank=2"), long("lfm2", ""), long("gemma2", "")]
)
def test_a_decoder_of_transformers_keeps_to_the_device(job, tmp_path, kind, more):
    """How often the host waits is up to transformers' code."""
    source = store_decoder(kind, tmp_path, max_position_embeddings=128, vocab_size=261)
    config = configured(job, f"precision=bf16 train.train_iters=2 model.language.from_pretrained={source} {more}")
    [(mixes, _)] = run_ranks(train_on_shadow_device, 1, config)
    assert not mixes, f"host and device tensors mix:{listed(mixes)}"


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad.tolist()  # sync
        return grad


def with_mistakes(batches, model):
    losses, loss_function = default_forward_step(batches, model)
    x, host = losses.detach()[0], torch.ones(losses.size(1))
    x * host  # mix
    torch.cat([x, host])  # mix
    host[x.long() * 0]  # mix
    x.numpy()  # mix
    dist.all_reduce(host)  # mix
    x.sum().item()  # sync
    bool(x.any())  # sync
    x.cpu()  # sync
    x.nonzero()  # sync
    x[x > 0]  # sync
    x[torch.tensor([0])]  # sync
    x.long().unique()  # sync
    host.to(DEVICE)  # sync
    x.clone().copy_(host)  # sync
    torch.tensor([1.0], device=x.device)  # sync
    x * host.sum() * host.to(DEVICE, non_blocking=True) * torch.ones(len(x), device=x.device).to(DEVICE)
    x.clone()[x > 0] = 0
    return ReadsInBackward.apply(losses), loss_function


def test_planted_mistakes_are_found_by_their_lines(job):
    config = configured(job, f"{SMALL} train.train_iters=2 data.valid=null")
    [(mixes, [syncs])] = run_ranks(train_on_shadow_device, 1, config, with_mistakes)
    source = inspect.getsource(inspect.getmodule(with_mistakes)).splitlines()
    for kind, findings in [("mix", mixes), ("sync", syncs)]:
        places = {finding.split(" at ")[1].split()[0] for finding in findings}
        planted = {n for n, line in enumerate(source, 1) if line.endswith(f"# {kind}")}
        assert planted and {int(place.split(":")[1]) for place in places if "test_shadow_device" in place} == planted
