"""The distributed optimizer gathers weights while the next forward pass runs, and no result changes."""

import math

import pytest
import torch
from harness import assert_identical, configured, joined, long, make_job, merged, parallel, train_on_rank
from megatron.core.distributed import DistributedDataParallelConfig, param_and_grad_buffer

from mimotrain.pgroups import LayoutError
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError, Hook, default_forward_step, pretrain
from mimotrain.pretrain.config import Plan

SMALL = "batch.global_batch_size=4 batch.micro_batch_size=2 train.eval_interval=3 train.skip_bad_steps=1"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("gather"), [1, 0, 0, 0, 0, 2, 0, 0])  # Replicas often have no image.


def train_with_late_gathers(config):
    """Trains with small buckets, on which an asynchronous gather takes effect only when it is waited for.

    Step 2 fails, and is run again and skipped. Returns the outcome, this rank's weights at the end, and for each call
    of a layer whether a gather was under way.
    """
    buckets, under_way, layer_calls, models = param_and_grad_buffer._ParamAndGradBucketGroup, set(), [], set()
    start, finalize = buckets.start_param_sync, DistributedDataParallelConfig.finalize

    class LateGather:
        def __init__(self, group):
            group.param_gather_handle.wait()
            self.gathered = [(bucket.param_data, bucket.param_data.clone()) for bucket in group.buckets]
            for weights, _ in self.gathered:
                weights.fill_(math.nan)
            under_way.add(self)

        def wait(self):
            for weights, values in self.gathered:
                weights.copy_(values)
            under_way.remove(self)

    def start_late(group, force_sync=False):
        start(group, force_sync)
        if group.param_gather_handle is not None:
            group.param_gather_handle = LateGather(group)

    def with_small_buckets(settings):
        settings.bucket_size = 4000 if settings.overlap_grad_reduce else None
        finalize(settings)

    def forward_step(state, batches, model):
        if model.language_model not in models:
            models.add(model.language_model)
            for layer in model.language_model.decoder.layers:
                layer.register_forward_hook(lambda *unused: layer_calls.append(bool(under_way)))
        output, loss_function = default_forward_step(batches, model)
        spoilt = state.training and state.progress.step == 1
        return output, lambda losses: loss_function(losses * math.nan if spoilt else losses)

    buckets.start_param_sync, DistributedDataParallelConfig.finalize = start_late, with_small_buckets
    outcome = train_on_rank(config, forward_step)
    assert not under_way
    weights = {(model.vp_stage, name): p.detach() for model in models for name, p in model.named_parameters()}
    return outcome, weights, layer_calls


@pytest.mark.parametrize(
    ("model", "nproc", "layout"),
    [
        ("", 2, "zero"),
        long("precision=bf16 batch.micro_batch_size=1 batch.global_batch_size=8", 4, "zero pp=2 vpp=2"),
        long("model.language.num_experts=4 model.language.num_layers=2 batch.micro_batch_size=1", 4, "zero ep=2 full"),
        long("model.encoders.image.frozen=true", 3, "zero; image separate"),
    ],
)
def test_overlapped_gathers_change_no_bit(job, tmp_path, model, nproc, layout):
    def run(overrides, output=None):
        overrides = f"{SMALL} train.rerun_bad_steps=true {model} {parallel(layout)} {overrides}"
        config = configured(job, f"{overrides} train.train_iters=5", output)
        outcomes, weights, layer_calls = zip(*run_ranks(train_with_late_gathers, nproc, config), strict=True)
        return merged(outcomes), weights, layer_calls[0]

    plain, plain_weights, plain_calls = run("parallel.overlap_param_gather=false train.exit_interval=4")
    before, _, calls = run("parallel.overlap_param_gather=true train.exit_interval=2", tmp_path)
    after, weights, _ = run("parallel.overlap_param_gather=true train.exit_interval=4", tmp_path)
    overlapped = joined(before, after)
    assert any(calls) and not any(plain_calls)
    assert [step.skipped for step in overlapped.steps] == [False, True, False, False]
    assert overlapped.evaluations == plain.evaluations and plain.evaluations
    assert_identical(overlapped, plain)
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)


def weights_after_each_step(config):
    models, seen = [], []

    def forward_step(batches, model):
        models.append(model.language_model)
        return default_forward_step(batches, model)

    class Reader(Hook):
        def after_step(self, record):
            seen.append(torch.cat([weight.detach().flatten() for weight in models[0].parameters()]))

    pretrain(config, forward_step, hooks=[Reader()])
    return seen


def test_unless_it_asks_for_the_overlap_a_users_step_sees_current_weights(job):
    config = configured(job, f"{SMALL} train.train_iters=2 {parallel('zero')}")
    first, second = run_ranks(weights_after_each_step, 2, config)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first[0], first[1])


@pytest.mark.parametrize(
    ("wanted", "overrides", "cause"),
    [
        (True, "", "gathers no weights"),
        (False, "", "gathers no weights"),
        (False, parallel("fsdp2"), "cannot be turned off"),
        (True, parallel("zero no_overlap"), "needs parallel.overlap_grad_reduce"),
        (True, parallel("zero 2_instances"), "does nothing when dp x cp"),
        (True, f"{parallel('zero')} model.language.frozen=true", "language is frozen"),
    ],
)
def test_a_value_that_would_do_nothing_is_refused(job, wanted, overrides, cause):
    with pytest.raises((ConfigError, LayoutError), match=cause):
        Plan.of(configured(job, f"{overrides} parallel.overlap_param_gather={wanted}"), 2)
