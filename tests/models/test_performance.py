"""The work that is skipped changes no result, and the figures that a run logs are true."""

import gc
import shutil
from pathlib import Path

import pytest
import torch
from harness import assert_same, configured, long, make_job, parallel, reference, train
from torch.utils.flop_counter import FlopCounterMode
from whole_models import ragged_job, store_smolvlm

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError, Hook, pretrain

FROZEN = "model.encoders.image.frozen=true model.encoders.audio.frozen=true"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("performance"), clips=[1, 0, 2])


def work(outcome):
    return sum(step.metrics["tflops_per_rank"] * step.step_time_s for step in outcome.steps)


def test_cached_features_serve_other_runs_and_survive_damage(job, tmp_path):
    cached, expected = f"{FROZEN} performance.feature_cache={tmp_path}", reference(job, FROZEN)

    def entries():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/*")}

    first = train(job, f"{cached} {parallel('tp=1')}", nproc=2)
    assert_same(first, expected)
    written = entries()
    damaged = min(written)
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    second = train(job, cached)
    assert_same(second, expected)
    assert [path for path, time in entries().items() if time != written[path]] == [damaged]
    assert work(second) < 2 * work(first) < work(expected)

    other_weights = f"{FROZEN} seed=1"
    assert_same(train(job, f"{cached} seed=1"), reference(job, other_weights))
    assert len(entries()) == 2 * len(written)


@pytest.mark.long
def test_cached_features_under_tensor_parallelism(job, tmp_path):
    layout = parallel("tp=2; image colocated tp=2; audio colocated dp=2")
    assert_same(train(job, f"{FROZEN} performance.feature_cache={tmp_path} {layout}", nproc=2), reference(job, FROZEN))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("", "without a frozen encoder"),
        (f"{FROZEN} {parallel('fsdp2')}", "FSDP"),
        (f"{FROZEN} {parallel('tp=1; image separate pp=2 dp=1')}", "image.pp=1"),
    ],
)
def test_a_cache_that_would_not_be_used_is_refused(job, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        configured(job, f"performance.feature_cache=features {overrides}")


def files_mapped_in_training(config):
    found = []

    class Look(Hook):
        def before_run(self, info):
            found.extend(line for line in Path("/proc/self/maps").read_text().splitlines() if ".safetensors" in line)

    gc.disable()
    pretrain(config, hooks=[Look()])
    return found


def test_pretrained_files_take_no_memory_in_training(tmp_path):
    store_smolvlm(tmp_path / "model", "idefics3")
    config = configured(ragged_job(tmp_path, "model"), "train.train_iters=1 data.valid=null")
    assert run_ranks(files_mapped_in_training, 1, config) == [[]]


def count_flops(config):
    # torch's counter knows no product that is added in place, and no grouped one.
    more = {
        torch.ops.aten.addmm_: lambda total, left, right, **unused: 2 * left.numel() * right[1],
        torch.ops.aten._grouped_mm: lambda left, right, *others, **unused: 2 * left.numel() * right[-1],
    }
    counter, found = FlopCounterMode(display=False, custom_mapping=more), []

    class Count(Hook):
        def before_run(self, info):
            counter.__enter__()

        def after_step(self, record):
            found.append((counter.get_total_flops(), record))
            counter.__exit__(None, None, None)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        pretrain(config, hooks=[Count()])
    return found[0]


@pytest.mark.parametrize("frozen", ["", long(FROZEN), f"{FROZEN} model.language.frozen=true"])
def test_logged_flops_are_what_torch_counts(tmp_path, frozen):
    job = make_job(tmp_path, clips=[1, 2])  # Without media, a frozen language model would skip its backward pass.
    # Wide, because torch counts the masked half of attention too.
    sizes = "model.language.hidden_size=256 model.language.ffn_hidden_size=1024 model.encoders.image.hidden_size=256"
    config = configured(job, f"{frozen} {sizes} train.train_iters=1 performance.peak_tflops=2")
    [(counted, record)] = run_ranks(count_flops, 1, config)
    assert record.metrics["tflops_per_rank"] * record.step_time_s * 1e12 == pytest.approx(counted, rel=0.04)
    assert record.metrics["mfu"] == record.metrics["tflops_per_rank"] / 2
    assert 0.1 < record.metrics["peak_memory_gb"] < 10


@pytest.mark.long
def test_compiled_layers_give_the_same_result(job):
    if not (torch.cuda.is_available() or shutil.which("g++")):
        pytest.skip("torch.compile needs a C++ compiler")
    compiled = train(job, "performance.compile=true")
    assert "compiled" in "\n".join(compiled.summary)
    assert_same(compiled, reference(job))


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", ["performance.compile=true", "performance.compile=false"])
def test_the_fast_gpu_kernels_stay_close_to_fp32(job, gpu_backend, overrides):
    fast = train(job, f"precision=bf16 {overrides}", backend=gpu_backend)
    assert [s.loss for s in fast.steps] == pytest.approx([s.loss for s in reference(job).steps], rel=2e-2)
