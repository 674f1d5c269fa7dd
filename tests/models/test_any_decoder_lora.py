"""LoRA on one of transformers' decoders is peft's, in training and in both kinds of export."""

import json

import peft
import pytest
from commands import call
from decoders import loaded, mean_loss, plain_loop, store_decoder, text_job, weight_deviations
from harness import TOLERANCE, long, parallel, train


def exported(run, folder, *flags):
    status, notes = call("export", run, folder, *flags)
    assert status == 0, notes
    return folder


def with_adapter(folder, **options):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(loaded(base), folder, **options)


@pytest.mark.parametrize(
    ("kind", "vocab_size", "nproc", "layout"),
    [
        ("gpt2", 259, 1, ""),  # Conv1D, and new tokens in a tied embedding.
        ("gemma2", 259, 2, "zero full"),  # New tokens in a scaled embedding, and capped logits.
        long("gpt2", 263, 2, "fsdp2"),
        long("phi", 259, 2, "fsdp2 full"),  # New tokens in an output layer of its own, with a bias.
        long("falcon", 263, 1, ""),  # Linear layers with a `forward` of their own.
        long("bart", 263, 2, "zero"),  # Adapters that no pass uses.
    ],
)
def test_adapters_train_and_merge_as_peft_s(tmp_path, kind, vocab_size, nproc, layout):
    source = store_decoder(kind, tmp_path / "in", vocab_size=vocab_size)
    job, own = text_job(tmp_path, source)
    own = f"{own} model.language.lora.rank=4 optimizer.weight_decay=0 train.train_iters=3"
    train(job, f"{own} optimizer.lr=0 train.train_iters=1", output="untrained")
    steps = train(job, f"{own} {parallel(layout)}", nproc, output="run").steps

    start = exported(tmp_path / "untrained", tmp_path / "start", "--adapter")
    assert (start / "base").exists() == (vocab_size < 263)
    theirs = with_adapter(start, is_trainable=True)
    losses, _ = plain_loop(theirs, job, steps)
    assert [step.loss for step in steps] == pytest.approx(losses, rel=TOLERANCE)
    expected = theirs.merge_and_unload()
    merged = loaded(exported(tmp_path / "run", tmp_path / "merged"))
    adapter = exported(tmp_path / "run", tmp_path / "adapter", "--adapter")
    for ours in (merged, with_adapter(adapter).merge_and_unload()):
        assert max(weight_deviations(ours, expected).values()) < TOLERANCE
    assert max(weight_deviations(with_adapter(start).merge_and_unload(), expected).values()) > 100 * TOLERANCE

    again = f"{own} model.language.from_pretrained={adapter} data.valid={tmp_path}/valid.json optimizer.lr=0"
    [evaluation] = train(job, f"{again} train.train_iters=1").evaluations
    records = json.loads((tmp_path / "valid.json").read_text())
    assert evaluation.valid_loss == pytest.approx(mean_loss(merged, records), rel=1e-5)


def test_an_adapter_counts_where_the_model_reads_a_layer_s_weight(tmp_path):
    """Mamba multiplies by `dt_proj.weight` without calling that layer."""
    job, own = text_job(tmp_path, store_decoder("mamba", tmp_path / "in"))
    own = f"{own} model.language.lora.targets=[dt_proj] data.valid={tmp_path}/valid.json optimizer.lr=0.3"
    [evaluation] = train(job, own, output="run").evaluations
    records, merged = json.loads((tmp_path / "valid.json").read_text()), exported(tmp_path / "run", tmp_path / "out")
    assert evaluation.valid_loss == pytest.approx(mean_loss(loaded(merged), records), rel=1e-6)
    assert evaluation.valid_loss != pytest.approx(mean_loss(loaded(tmp_path / "in"), records), rel=1e-5)


def test_routers_and_routed_experts_get_no_adapter(tmp_path):
    job, own = text_job(tmp_path, store_decoder("llama4_text", tmp_path / "in"))
    trained = train(job, f"{own} model.language.lora.rank=2 train.train_iters=1").grads[0]
    assert {name.split(".")[-2] for name in trained} == {
        f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")
    }
    assert not [name for name in trained if ".experts." in name or ".router." in name]
