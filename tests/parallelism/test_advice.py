"""`plan --suggest`: its counts against real runs, and its overrides against `plan` and `train`."""

import functools
import itertools
import json
from types import SimpleNamespace

import pytest
from harness import assert_same, configured, long, make_job, parallel, reference, train

from mimotrain.mimo_models import ModelDescription
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import load_config
from mimotrain.pretrain.cli import main
from mimotrain.pretrain.config import Plan
from mimotrain.pretrain.planning.hardware import GPUS, gpu_named
from mimotrain.pretrain.planning.job import Job, Layout, Samples
from mimotrain.pretrain.planning.memory import fullest_rank


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("advice"), clips=[1, 0])


def bytes_held(config):
    from mimotrain import pgroups
    from mimotrain.pretrain.runtime.objective import NextToken
    from mimotrain.pretrain.training.run import set_up

    run = set_up(config, pgroups.start(), NextToken(), None)
    parameters = [p for module in run.modules.values() for chunk in module.unwrapped for p in chunk.parameters()]
    shards = [shard for held in run.optimizer.shards.values() for shard in held if shard.trainable]
    state = [tensor for shard in shards for tensor in run.optimizer.moments(shard).values()]
    state += [shard.main for shard in shards if config.precision == "bf16"]
    gradients = [p.main_grad for p in parameters if p.requires_grad]
    return [sum(tensor.nbytes for tensor in tensors) for tensors in (parameters, gradients, state)], len(run.tokenizer)


@pytest.mark.parametrize(
    ("sizes", "overrides"),
    [
        ({"dp": 2}, "precision=bf16 model.encoders.image.frozen=true model.language.architecture=qwen3"),
        ({"tp": 2}, "model.language.architecture=qwen2 model.encoders.image.type=siglip"),
        (
            {"pp": 2},
            "model.language.share_embeddings_and_output_weights=false model.encoders.audio.projector.type=linear",
        ),
        ({"ep": 2, "dp": 2}, "model.language.num_experts=4"),
        ({"dp": 2}, "parallel.data_parallel=ddp model.language.lora.rank=4"),
        ({"ep": 2, "dp": 2}, "model.language.num_experts=4 optimizer.type=muon precision=bf16"),
        long({"tp": 2}, "optimizer.type=muon model.encoders.image.frozen=true"),
        long({"dp": 2}, "optimizer.type=muon model.language.lora.rank=4 model.encoders.image.lora.rank=2"),
    ],
)
def test_counted_bytes_are_what_ranks_hold(job, sizes, overrides):
    config = configured(job, f"{parallel(' '.join(f'{axis}={n}' for axis, n in sizes.items()) + ' zero')} {overrides}")
    ranks = run_ranks(bytes_held, 2, config)
    description = ModelDescription.of(config.model, tokenizer_size=ranks[0][1], seq_length=128)
    layout = Layout.of(config, Plan.of(config, 2).rank_map)
    parameters, gradients, optimizer, _ = fullest_rank(
        Job(config, description, GPUS["h100"], 2, 8, 8, Samples.assumed(config)), layout
    )
    assert [parameters, gradients] == ranks[0][0][:2]
    # Buffers are padded before they are split, so replicas' shares differ a little.
    replicas = ranks[: sizes.get("dp", 1)]
    assert optimizer == sum(held[2] for held, _ in replicas) / len(replicas)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_vocabulary_is_padded_for_the_slices_of_bitwise_numerics(job, optimizer):
    config = configured(job, f"numerics=bitwise precision=bf16 optimizer.type={optimizer}")
    [(held, vocabulary)] = run_ranks(bytes_held, 1, config)
    description = ModelDescription.of(config.model, tokenizer_size=vocabulary, seq_length=128)
    own = Job(config, description, GPUS["h100"], 1, 8, 8, Samples.assumed(config))
    parameters, gradients, optimizer, _ = fullest_rank(own, Layout.of(config, Plan.of(config, 1).rank_map))
    # Beside the sums in fp64, the optimizer gets them in fp32.
    assert [parameters, gradients / 1.5, optimizer] == held


def test_the_fullest_stage_may_come_after_dense_ones(job):
    keys = "architecture=qwen3_moe num_experts=64 moe_ffn_hidden_size=1024 moe_layer_freq=[0,0,1,0]"
    config = configured(job, [*(f"model.language.{key}" for key in keys.split()), "parallel.language.pp=4"])
    description = ModelDescription.of(config.model, tokenizer_size=300, seq_length=128)
    own = Job(config, description, GPUS["h100"], 4, 8, 8, Samples.assumed(config))
    memory = fullest_rank(own, Layout.of(config, Plan.of(config, 4).rank_map))
    assert memory.parameters == pytest.approx(own.value_bytes * 64 * 3 * 32 * 1024, rel=0.01)


def suggested(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--suggest", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["suggestions"]


@pytest.mark.parametrize("nproc", [8, long(64), long(1024)])
def test_suggestions_fit_and_their_overrides_give_them(capsys, nproc):
    given = ["parallel.encoders.image={placement: separate, dp: 5}", "batch.global_batch_size=1024"]
    found = suggested(
        capsys,
        "llava-stage2",
        *given,
        "--nproc",
        nproc,
        "--gpu",
        "a100-40gb",
        "--sample-tokens",
        2048,
        "--media-per-sample",
        1,
    )
    assert len(found) == 5
    # The rule of thumb: 6 FLOPs for each parameter and token. Good runs reach a third to a half of an A100's peak.
    at_peak_s = 6 * 6.74e9 * 1024 * 2048 / (nproc * 312e12)
    assert 0.25 < at_peak_s / found[0]["step_s"] < 0.6
    for each in found:
        assert sum(each["bytes_per_rank"].values()) < 40e9
        grids = Plan.of(load_config("llava-stage2", [*given, *each["overrides"]]), nproc).rank_map.grids
        layout = each["layout"]
        assert all(getattr(grids["language"], axis) == layout[axis] for axis in ("tp", "cp", "pp", "dp", "order"))
        assert grids["image"].dp == layout["encoders"].get("image", layout)["dp"]
        assert at_peak_s / (each["step_s"] * (1 - each["bubble"])) < 0.6
        # 7B parameters and their gradients take 40 GB.
        assert layout["tp"] * layout["pp"] > 1 or "fsdp" in layout["data_parallel"]


def simulated_bubble(pp, vpp, micro_batches):
    """Plays megatron-core's order of passes through, with a forward pass of 1 and a backward pass of 2."""
    from megatron.core.pipeline_parallel.schedules import get_pp_rank_microbatches, get_schedule_table

    table, orders = get_schedule_table(micro_batches, vpp, pp), []
    for rank in range(pp):
        group = SimpleNamespace(size=lambda: pp, rank=lambda rank=rank: rank)
        place = SimpleNamespace(pp_group=group, virtual_pipeline_model_parallel_size=vpp if vpp > 1 else None)
        _, _, warm_up, steady = get_pp_rank_microbatches(micro_batches, vpp, pp, p2p_communicator=place)
        forward = [(batch, chunk * pp + rank) for batch, chunk in table]
        # A micro-batch's steps are numbered on through the backward pass, which visits the chunks in reverse.
        backward = [(batch, (vpp + chunk + 1) * pp - 1 - rank) for batch, chunk in table]
        alternating = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
        orders.append([None, *forward[:warm_up], *alternating, *backward[steady:]])
    follows = {each: before for order in orders for before, each in itertools.pairwise(order)}

    @functools.cache
    def end(task):
        if task is None or task[1] < 0:
            return 0
        batch, step = task
        return max(end(follows[task]), end((batch, step - 1))) + (1 if step < pp * vpp else 2)

    return 1 - 3 * micro_batches * vpp / max(map(end, follows))


@pytest.mark.parametrize(("pp", "vpp", "micro_batches"), [(1, 1, 4), (2, 1, 3), (4, 1, 8), (2, 2, 4), (4, 3, 8)])
def test_the_bubble_is_that_of_megatron_s_schedule(capsys, pp, vpp, micro_batches):
    layout = f"parallel.language={{pp: {pp}, vpp: {vpp}}}", "model.language.num_layers=12"
    found, _ = advice(capsys, "text", *layout, f"batch.global_batch_size={4 * micro_batches}", "--nproc", pp)
    assert found["estimate"]["bubble"] == pytest.approx(simulated_bubble(pp, vpp, micro_batches))


def test_a_suggestion_trains_to_the_same_result(capsys, job):
    assert_same(train(job, suggested(capsys, job, "--nproc", 3)[0]["overrides"], nproc=3), reference(job))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--suggest --memory-gb 8", "the leanest needs"), ("--sample-tokens 99999", "more than data.seq_length")],
)
def test_refusals_name_their_cause(capsys, arguments, cause):
    assert main(["plan", "llava-stage2", "--nproc", "2", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_suggestion_keeps_the_settings_that_it_does_not_choose(capsys):
    given = ["parallel.overlap_grad_reduce=false", "parallel.distributed_timeout_minutes=2.5"]
    best = suggested(capsys, "text", *given, "--nproc", 2)[0]
    settings = load_config("text", [*given, *best["overrides"]]).parallel
    assert (settings.overlap_grad_reduce, settings.distributed_timeout_minutes) == (False, 2.5)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_devices_are_known_by_whole_words_of_their_names(name, key):
    assert gpu_named(name) is GPUS.get(key)


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ("batch.global_batch_size=8 model.language.num_layers=2", "parallel.encoders.audio.placement=separate"),
        ("batch.global_batch_size=12 model.language.num_experts=6", "parallel.language.ep=3"),
    ],
)
def test_three_ranks_are_put_to_use(capsys, job, overrides, wanted):
    assert any(wanted in each["overrides"] for each in suggested(capsys, job, *overrides.split(), "--nproc", 3))


def advice(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_the_user_s_own_layout_is_estimated_and_warned_of(capsys):
    arguments = "llava-stage2", "parallel={}", "batch.micro_batch_size=1", "--nproc", 8
    plain, warning = advice(capsys, *arguments)
    split, silence = advice(capsys, *arguments, "parallel.data_parallel=torch_fsdp2")
    assert "will not fit in 80 GB" in warning and not silence
    # Weights in bf16; gradients, master weights and two moments in fp32.
    assert (
        sum(plain["estimate"]["bytes_per_rank"].values())
        > 18 * 6.7e9
        > 4 * sum(split["estimate"]["bytes_per_rank"].values())
    )


def test_lengths_and_media_come_from_the_data_or_from_flags(capsys, tmp_path):
    job = make_job(tmp_path, [0, 3])
    assumed = advice(capsys, job, "--suggest")[0]["assumed"]
    assert (assumed["units"], assumed["origin"]) == ({"image": pytest.approx(1.5)}, "data.train")
    assert assumed["tokens"] == round(train(job, "train.train_iters=1").steps[0].real_tokens / 8)
    (tmp_path / "train.json").unlink()
    assert "the data cannot be read" in advice(capsys, job, "--suggest")[0]["assumed"]["origin"]
    large = "llava-stage2", "--suggest", "--nproc", 16, "--sample-tokens", 2048, "--media-per-sample"
    none, many = (advice(capsys, *large, count)[0] for count in (0, 16))
    assert many["suggestions"][0]["step_s"] > 1.05 * none["suggestions"][0]["step_s"]


def test_baselines_and_fsdp_are_shown_and_an_idle_encoder_gets_few_ranks(capsys):
    encoder = "model.encoders.image={type: clip, num_layers: 2, hidden_size: 800, num_attention_heads: 25}"
    flags = "--suggest", "--nproc", 32, "--gpu", "a100-40gb", "--sample-tokens", 2048, "--media-per-sample", 1
    found = advice(capsys, "llava-stage2", encoder, "batch.global_batch_size=384", *flags)[0]
    plain, homogeneous = found["baselines"].values()
    assert (plain["layout"]["dp"], plain["fits"]) == (32, False) and not homogeneous["layout"]["encoders"]
    layouts = [each["layout"] for each in found["suggestions"]]
    assert all(layout["tp"] * layout["cp"] * layout["pp"] * layout["dp"] > 28 for layout in layouts)
    few = advice(capsys, "llava-stage2", "--suggest", "--nproc", 4, "--sample-tokens", 800, "--media-per-sample", 1)[0]
    assert any("fsdp" in each["layout"]["data_parallel"] for each in few["suggestions"])
