"""What counts as a target, and how losses are added up."""

import json
import math
import random
from functools import partial

import pytest
import torch
from harness import assert_same, conversation, make_job, train

from mimotrain.data_collate import DataError
from mimotrain.pretrain import get_batch, masked_loss

TEXT = "model.encoders.image=null"
UNANSWERED = {"conversations": [{"from": "human", "value": "Anyone?"}]}


def job_with(folder, records):
    job = make_job(folder)
    for name in ("train.json", "valid.json"):
        (folder / name).write_text(json.dumps(records))
    return job


def four_for_the_short_sample(data_iterator, model):
    """Sample 0's targets have a loss of 4 and sample 1's of 1; the gradients are the model's own."""
    batch = get_batch(data_iterator)
    losses = model(**batch)
    values = torch.where(batch["sample_ids"] == 0, 4.0, 1.0).repeat_interleave(batch["cu_seqlens"].diff())
    return losses - losses.detach() + values, partial(masked_loss, batch["loss_mask"])


def test_the_loss_is_per_target_however_the_batch_is_cut(tmp_path):
    job = job_with(tmp_path, [conversation("Q", ""), conversation("Q", "12345678")])
    outcomes = [
        train(job, f"{TEXT} batch.global_batch_size=2 batch.micro_batch_size={size}", nproc, four_for_the_short_sample)
        for size, nproc in [(2, 1), (1, 1), (1, 2)]
    ]
    for outcome in outcomes:
        assert (outcome.steps[0].target_tokens, outcome.steps[0].loss) == (10, pytest.approx(1.3))
        assert outcome.evaluations[0].valid_loss == pytest.approx(1.3)
        assert_same(outcome, outcomes[0])


def test_random_tokens_cannot_be_predicted(tmp_path):
    """Unshifted labels, or attention to the future, would drive this loss to zero."""
    rng, job = random.Random(0), make_job(tmp_path)
    for name, size in (("train.txt", 40_000), ("valid.txt", 2_000)):
        (tmp_path / name).write_text("".join(rng.choices("abcdefghijklmnop", k=size)))
    data = f"data.train={tmp_path}/train.txt data.valid={tmp_path}/valid.txt data.seq_length=32"
    outcome = train(job, f"{TEXT} {data} train.train_iters=100 batch.micro_batch_size=8 optimizer.lr=1e-2")
    assert outcome.evaluations[0].valid_loss == pytest.approx(math.log(16), abs=0.1)


def test_a_rank_without_targets_adds_nothing(tmp_path):
    job = job_with(tmp_path, [conversation("Q", "answer"), UNANSWERED])
    assert_same(train(job, "batch.global_batch_size=2", 2), train(job, "batch.global_batch_size=2"))


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_step_without_targets_makes_no_update(tmp_path, nproc):
    job = job_with(tmp_path, [conversation("Q", "answer"), *[UNANSWERED] * 5])
    outcome = train(job, "batch.global_batch_size=2 train.train_iters=3", nproc, output="all")
    assert [step.skipped for step in outcome.steps] == [0 not in step.sample_ids for step in outcome.steps]
    lines = [json.loads(line) for line in (tmp_path / "all/metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines if line.get("skipped")] == [None, None]

    # The same weights as after the one step with targets alone: neither momentum nor weight decay moved them.
    job = job_with(tmp_path, [conversation("Q", "answer"), UNANSWERED])
    alone = train(job, "batch.global_batch_size=2 train.train_iters=1", nproc)
    torch.testing.assert_close(outcome.weights, alone.weights, atol=1e-4, rtol=0)


def test_data_without_targets_is_refused_at_the_start(tmp_path):
    with pytest.raises(DataError, match="no targets"):
        train(job_with(tmp_path, [UNANSWERED] * 2))


@pytest.mark.parametrize("images", [[1, 0], [0, 0], [0, 0, 0, 0, 0, 2]], ids=str)
def test_ranks_and_steps_without_images(tmp_path, images):
    job = make_job(tmp_path, images)
    reference = train(job, "batch.global_batch_size=2")
    assert_same(train(job, "batch.global_batch_size=2", 2), reference)
    for step, grads in zip(reference.steps, reference.grads, strict=True):
        assert bool(grads["image.patch_embedding.weight"].any()) == any(images[i] for i in step.sample_ids)


def test_a_damaged_image_is_skipped_alike_on_every_rank(tmp_path):
    job = make_job(tmp_path)
    damaged = tmp_path / "train-1-0.png"
    damaged.write_bytes(damaged.read_bytes()[:100])
    with pytest.raises(DataError, match=r"train-1-0\.png"):
        train(job, nproc=2)
    outcome = train(job, "data.on_bad_record=skip", 2)
    assert [bool(step.bad_records) for step in outcome.steps] == [1 in step.sample_ids for step in outcome.steps]
    assert_same(outcome, train(job, "data.on_bad_record=skip"))
