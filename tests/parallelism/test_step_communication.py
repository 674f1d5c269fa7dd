"""What the ranks exchange in a step besides activations and gradients, and when."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from communication import Recorder
from harness import configured, make_job, parallel

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, default_forward_step, pretrain
from mimotrain.pretrain.data import loader as feed

SMALL = "batch.global_batch_size=2 model.language.num_layers=1 data.valid=null"


def reporting(state, batches, model):
    """Reports one value in every step, and another from the second replica in steps 3 and 4."""
    output, loss_function = default_forward_step(batches, model)
    reports = {"always": torch.tensor([1.0 + state.groups.dp.rank(), 1])}
    if state.groups.dp.rank() == 1 and state.progress.step + 1 in (3, 4):
        reports["sometimes"] = torch.tensor([7.0, 2])
    return output, lambda losses: (*loss_function(losses)[:2], reports)


def recorded_steps(config, forward_step):
    """Returns each step's record, and its calls other than those that carry fp32 gradients or features."""
    recorder, steps = Recorder(), []

    class Steps(Hook):
        def after_step(self, record):
            calls = [call for call in recorder.calls if call.dtype != torch.float32]
            steps.append((record, [(call.op, call.group == dist.group.WORLD.group_name) for call in calls]))
            recorder.calls.clear()

    recorder.watch(partial(pretrain, config, forward_step, hooks=[Steps()]))
    return steps


def test_a_step_has_two_reductions_unless_a_flag_is_set(tmp_path):
    job = make_job(tmp_path, [1] * 14)
    overrides = "train.train_iters=7 train.exit_interval=6 data.on_bad_record=skip"
    config = configured(job, f"{SMALL} {overrides} {parallel('; image colocated')}")
    damaged = run_ranks(sample_ids_of_step, 1, config, 2)[0][0]
    image = tmp_path / f"train-{damaged}-0.png"
    image.write_bytes(image.read_bytes()[:100])

    for steps in run_ranks(recorded_steps, 2, config, reporting):
        records, calls = zip(*steps, strict=True)
        # Step 1 follows the set-up, 2 has the damaged image, 3 has a new report, and 6 stops the run.
        assert [step == [("allreduce", True)] * 2 for step in calls] == [False, False, False, True, True, False]
        assert [len(record.bad_records) for record in records] == [0, 1, 0, 0, 0, 0]
        assert [record.metrics["always"] for record in records] == [1.5] * 6
        assert [record.metrics.get("sometimes") for record in records] == [None, None, 3.5, 3.5, None, None]
        assert records[-1].stopped_by == "train.exit_interval"


def sample_ids_of_step(config, step):
    from mimotrain.pretrain.data.inputs import media_encoders, tokenizer_of

    tokenizer = tokenizer_of(config)
    corpus = feed.open_source(config.data.train, config, tokenizer, media_encoders(config, tokenizer))
    return corpus.sample_ids(config.seed, 2 * (step - 1), 2)


def train_until_the_loader_fails(config):
    load_steps = feed.load_steps

    def failing(*args):
        yield next(load_steps(*args))
        raise OSError("the disk is gone")

    feed.load_steps = failing
    pretrain(config)


def test_a_failure_to_read_ahead_does_not_cost_the_current_step(tmp_path):
    config = configured(make_job(tmp_path), f"{SMALL} checkpoint.save_interval=1", "run")
    with pytest.raises(OSError, match="the disk is gone"):
        run_ranks(train_until_the_loader_fails, 1, config)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-0000001"]
