"""`architecture: transformers` gives one result in every layout that it has, alone and behind encoders."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import call
from decoders import assert_as_plain_loop, loaded, mean_loss, store_decoder, text_job
from harness import (
    assert_bitwise,
    assert_same,
    configured,
    joined,
    long,
    make_job,
    merged,
    parallel,
    reference,
    train,
    train_on_rank,
)
from remote_decoder import store_remote

from mimotrain.mimo_models import ModelError
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import default_forward_step, load_config

IN_TWOS = "batch.micro_batch_size=2"


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gemma4_text", "fsdp2 full"),  # Later blocks use the keys and values of earlier ones.
        ("lfm2", "fsdp2"),  # The ranks' rows would take different numbers of padded batches.
        ("bart", "zero"),  # Its cross-attention gets no gradient.
        long("bart", "fsdp2"),
        long("gemma3n_text", "fsdp2 full"),
        long("gemma3n_text", "zero full"),
        long("zamba2", "fsdp2"),
        long("zamba2", "zero"),
        long("glm4_moe", "fsdp2 full"),
        long("mamba", "zero full"),
    ],
)
def test_two_ranks_train_as_a_plain_loop(tmp_path, kind, layout):
    assert_as_plain_loop(store_decoder(kind, tmp_path / "in"), tmp_path, f"{parallel(layout)} {IN_TWOS}", nproc=2)


@pytest.mark.parametrize("layout", ["zero", long("fsdp2")])
def test_weights_that_only_some_rows_use(tmp_path, layout):
    job, own = text_job(tmp_path, store_remote(tmp_path / "in", fault="skipped weights"))

    def outcome(overrides, nproc):
        own_folder = f"output_dir={tmp_path}/run-{nproc} checkpoint.save=false train.train_iters=3"
        config = load_config(job, f"{own} {own_folder} {overrides}".split(), trust_code=True)
        return merged(run_ranks(train_on_rank, nproc, config))

    assert_same(outcome(f"{parallel(layout)} batch.micro_batch_size=1", 2), outcome("", 1))


def _calls_of_blocks(config):
    calls = []

    def forward_step(batches, model):
        if not calls:
            calls.extend([0] * len(blocks := model.language_model.model.transformer.h))
            for index, block in enumerate(blocks):
                block.ln_1.register_forward_pre_hook(lambda *_, at=index: calls.__setitem__(at, calls[at] + 1))
        return default_forward_step(batches, model)

    train_on_rank(config, forward_step)
    return calls


@pytest.mark.parametrize(
    ("setting", "calls"), [("recompute_granularity=full", [2, 2, 2, 2]), ("recompute_num_layers=3", [2, 2, 2, 1])]
)
def test_recomputation_runs_the_blocks_that_it_names_again(tmp_path, setting, calls):
    job, own = text_job(tmp_path, store_decoder("gpt2", tmp_path / "in"))
    config = configured(job, f"{own} train.train_iters=1 batch.micro_batch_size=8 parallel.{setting}")
    assert run_ranks(_calls_of_blocks, 1, config, reuse=True) == [calls]


def test_recomputation_is_refused_where_transformers_has_none(tmp_path):
    job, own = text_job(tmp_path, store_decoder("ctrl", tmp_path / "in"))
    with pytest.raises(ModelError, match="cannot recompute the blocks of CTRLLMHeadModel"):
        train(job, f"{own} {parallel('full')}")


@pytest.fixture(scope="module")
def with_encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    source = store_decoder("gpt2", folder / "in", max_position_embeddings=128)
    return make_job(folder / "job", clips=[1, 0, 2]), f"model.language.from_pretrained={source} train.train_iters=2"


@pytest.mark.parametrize(
    ("nproc", "layout"),
    [
        (2, "zero; image colocated tp=2"),
        (2, "; image separate"),
        long(2, "fsdp2 full"),
        long(4, "zero; image separate pp=2; audio colocated"),
    ],
)
def test_encoders_take_every_placement(with_encoders, nproc, layout):
    job, own = with_encoders
    outcome = train(job, f"{own} {parallel(layout)}", nproc)
    assert_same(outcome, reference(job, own))
    assert any(line.startswith("kernels GPT2LMHeadModel, on packed rows") for line in outcome.summary)


def _rows_with_features(config):
    """Returns the arguments and the losses of each of the language model's calls in the first step."""
    seen = []

    def forward_step(batches, model):
        note = model.language_model.register_forward_hook(lambda _, args, losses: seen.append((*args, losses)))
        with note:
            return default_forward_step(batches, model)

    train_on_rank(config, forward_step)
    return torch.utils._pytree.tree_map(torch.Tensor.detach, seen)


def test_features_are_the_inputs_embeds_of_their_placeholders(tmp_path):
    source = store_decoder("granite", tmp_path / "in", max_position_embeddings=128)
    own = f"model.language.from_pretrained={source} train.train_iters=1 data.valid=null batch.micro_batch_size=4"
    [rows], model = run_ranks(_rows_with_features, 1, configured(make_job(tmp_path), own), reuse=True), loaded(source)
    assert len(rows) == 2
    for tokens, _, bounds, labels, mask, [(places, features)], losses in rows:
        embedded = model.get_input_embeddings()(tokens[0]).index_copy(0, places, features)
        logits = torch.cat(
            [model(inputs_embeds=each[None]).logits[0] for each in embedded.split(bounds.diff().tolist())]
        )
        torch.testing.assert_close(losses[0], F.cross_entropy(logits, labels[0], reduction="none") * mask[0])


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gpt2", "model.language.hidden_dropout=0.1"),
        long("lfm2", "precision=bf16"),
        long("glm4_moe", "model.language.lora.rank=2"),
    ],
)
def test_bitwise_numerics_give_one_hash_over_a_resume_in_other_layouts(tmp_path, kind, more):
    source = store_decoder(kind, tmp_path / "in", max_position_embeddings=128)
    job, own = (
        make_job(tmp_path),
        f"model.language.from_pretrained={source} numerics=bitwise train.train_iters=3 {more}",
    )
    first = train(job, f"{own} train.exit_interval=2 {parallel('zero full')}", 2, output="run")
    second = train(job, f"{own} {parallel('; image separate')}", 3, output="run")
    assert_bitwise(joined(first, second), train(job, own))


def test_a_run_stands_alone_once_its_pretrained_folder_has_gone(tmp_path):
    source, run = store_decoder("glm4_moe", tmp_path / "in"), tmp_path / "run"
    job, own = text_job(tmp_path, source)
    own = f"{own} data.valid={tmp_path}/valid.json train.train_iters=3 {IN_TWOS}"
    unbroken, biases = train(job, own), dict(loaded(source).named_buffers())
    first = train(job, f"{own} train.exit_interval=1 {parallel('fsdp2')}", 2, output="run")
    shutil.rmtree(source)
    assert_same(joined(first, train(job, own, output="run")), unbroken)

    assert call("export", run, tmp_path / "out")[0] == 0
    model, records = loaded(tmp_path / "out"), json.loads((tmp_path / "valid.json").read_text())
    torch.testing.assert_close(dict(model.named_buffers()), biases, rtol=0, atol=0)
    status, output = call("eval", run)
    assert status == 0, output
    assert json.loads(output.splitlines()[-1])["valid_loss"] == pytest.approx(mean_loss(model, records), rel=1e-5)

    stage = f"{own} checkpoint.pretrained_checkpoint={run} model.language.lora.rank=2 optimizer.lr=0"
    [evaluation] = train(job, f"{stage} train.train_iters=1").evaluations
    assert evaluation.valid_loss == pytest.approx(mean_loss(model, records), rel=1e-5)


def test_plan_counts_the_model_and_proposes_only_data_parallelism(tmp_path):
    sizes = {"n_embd": 2048, "n_head": 16, "n_layer": 48, "n_positions": 8192}
    (config := transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = transformers.GPT2LMHeadModel(config).num_parameters()
    job = ["text", f"model.language.from_pretrained={tmp_path}", "data.seq_length=8192", "batch.global_batch_size=64"]

    def planned(*more):
        status, output = call("plan", *job, "--nproc", 16, "--sample-tokens", 8192, "--json", *more)
        assert status == 0, output
        return json.loads(output.splitlines()[0])

    status, output = call("plan", *job, "batch.global_batch_size=4", "--nproc", 16)
    assert status and "Run with --nproc" in output and "parallel.language" not in output, output
    held = planned("batch.micro_batch_size=1")["estimate"]["bytes_per_rank"]["parameters"]
    assert math.isclose(held, 2 * parameters, rel_tol=1e-9)
    for numerics, wrappers in (
        ("fast", {"distributed_optimizer", "torch_fsdp2"}),
        ("bitwise", {"distributed_optimizer"}),
    ):
        layouts = [each["layout"] for each in planned("--suggest", f"numerics={numerics}")["suggestions"]]
        assert {tuple(each[axis] for axis in ("tp", "cp", "ep", "pp", "dp")) for each in layouts} == {(1, 1, 1, 1, 16)}
        assert {each["data_parallel"] for each in layouts} == wrappers
