"""A run saves whatever ends it, saves beside training, and overwrites nothing of the user's."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from commands import Command, call, finish
from harness import assert_identical, configured, make_job, metric, parallel, train

from mimotrain.data_collate import DataError
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, RunError, pretrain
from mimotrain.pretrain.checkpoints import store


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("saving"))


def saved(folder):
    return [int(path.name.removeprefix("step-")) for path in sorted(folder.glob("checkpoints/*"))]


def test_a_bad_image_costs_no_sound_step(tmp_path):
    job, overrides = make_job(tmp_path, [1] * 24), "train.train_iters=3"
    unbroken = train(job, overrides, 2)
    image = tmp_path / f"train-{unbroken.steps[2].sample_ids[0]}-0.png"
    content = image.read_bytes()
    image.write_bytes(content[:100])
    with pytest.raises(DataError, match=rf"(?s){image.name}.*Step 2 was saved"):
        train(job, overrides, 2, output="run")
    image.write_bytes(content)
    assert_identical(train(job, overrides, 2, output="run"), unbroken)


def disturbed(config, how):
    """Makes something go wrong on the last rank after step 2, and returns the error that this rank gets."""

    class Disturbance(Hook):
        def after_step(self, record):
            if record.step != 2 or dist.get_rank() != dist.get_world_size() - 1:
                return
            if how == "hook":
                raise KeyError("a hook's mistake")
            if how == "log":
                (config.output_dir / "metrics.jsonl").rename(config.output_dir / "moved.jsonl")
                (config.output_dir / "metrics.jsonl").mkdir()
            for worker in multiprocessing.active_children() if how == "worker" else ():
                os.kill(worker.pid, signal.SIGKILL)

    with pytest.raises(Exception) as caught:
        pretrain(config, hooks=[Disturbance()])
    return f"{caught.value!r} {getattr(caught.value, '__notes__', '')}"


@pytest.mark.parametrize(
    ("how", "nproc", "cause", "steps"),
    [
        ("hook", 1, "a hook", [2]),
        ("hook", 2, "a hook", [2]),
        ("log", 2, "Is a directory", [2, 3]),
        ("worker", 2, "a loader worker has died", range(3, 7)),  # It has loaded some steps ahead.
    ],
)
def test_an_error_on_one_rank_saves_the_last_sound_step(job, tmp_path, how, nproc, cause, steps):
    config = configured(job, f"train.train_iters=50 data.num_workers={int(how == 'worker')}", tmp_path)
    errors, [step] = run_ranks(disturbed, nproc, config, how), saved(tmp_path)
    assert step in steps and all(cause in error and f"Step {step} was saved" in error for error in errors)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=pytest.mark.long)])
def test_a_signal_to_every_process_is_a_clean_stop(job, tmp_path, number):
    arguments = f"output_dir={tmp_path}", "train.train_iters=100000", "data.num_workers=1", "--nproc", 2
    with Command("train", job, *arguments, cwd=tmp_path) as command:
        command.wait_for("step 3/")
        ranks = command.ranks()
        workers = [int(pid) for rank in ranks for pid in Path(f"/proc/{rank}/task/{rank}/children").read_text().split()]
        assert len(workers) == 2
        for pid in (command.process.pid, *ranks, *workers):
            os.kill(pid, number)
        finish(command)
    assert f"Stopped by {number.name}" in command.stdout and saved(tmp_path) == metric(tmp_path, "step")[-1:]


@pytest.mark.long
def test_a_stopped_rank_is_named(job, tmp_path):
    arguments = "train.train_iters=100000", "parallel.distributed_timeout_minutes=0.1", "--nproc", 2
    with Command("train", job, f"output_dir={tmp_path}", *arguments, cwd=tmp_path) as command:
        command.wait_for("step 3/")
        os.kill(command.ranks()[1], signal.SIGSTOP)
        finish(command, status=1)
    assert command.stderr.splitlines()[-1].startswith("error: rank 1 hangs")


def watching_saves(config):
    """Returns the checkpoints that exist after each step."""
    seen = []

    class Watcher(Hook):
        def after_step(self, record):
            seen.append(saved(config.output_dir))

    pretrain(config, hooks=[Watcher()])
    return seen


def test_saves_by_time_do_not_pile_up(job, tmp_path):
    timed = "checkpoint.save_interval_in_mins=1e-9 checkpoint.save_interval=3 checkpoint.async_save=false"
    config = configured(job, f"{timed} train.train_iters=6", tmp_path)
    assert run_ranks(watching_saves, 1, config, reuse=True) == [[[], [1], [2], [3], [3, 4], [3, 5]]]
    assert saved(tmp_path) == [3, 6] and configured(job).checkpoint.save_interval_in_mins == 30


def with_a_slow_save(config):
    """The save of step 2 cannot write its tensors before step 3 has changed the weights."""
    from mimotrain.pretrain.checkpoints import writer

    step_3, write = threading.Event(), writer.write_tensors
    writer.write_tensors = lambda *args: step_3.wait(60) and write(*args)

    class Releaser(Hook):
        def after_step(self, record):
            if record.step == 3:
                assert not store.newest(config.output_dir)
                step_3.set()

    pretrain(config, hooks=[Releaser()])


def test_training_goes_on_beside_a_save_that_the_replicas_share(job, tmp_path):
    run_ranks(with_a_slow_save, 2, configured(job, "checkpoint.save_interval=2", tmp_path))
    sizes = [path.stat().st_size for path in tmp_path.glob("checkpoints/step-0000002/*.distcp")]
    assert len(sizes) == 2 and min(sizes) > 0.7 * max(sizes)
    assert len(metric(tmp_path, "checkpoint_wait_s")) == 1
    (tmp_path / "checkpoints/step-0000004").rename(tmp_path / "last")
    assert_identical(train(job, "", 2, output=tmp_path), train(job, "", 2))


def with_small_files(function, *args):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115  pytest's capture file is past the limit.
    return function(*args)


def test_a_save_that_fails_in_the_background_stops_the_run(job, tmp_path):
    config = configured(job, "checkpoint.save_interval=50 train.train_iters=99 batch.global_batch_size=2", tmp_path)
    config = config.model_copy(update={"train": config.train.model_copy(update={"log_interval": 10})})
    with pytest.raises(RunError, match=r"cannot save step 50 .*File too large"):
        run_ranks(with_small_files, 2, pretrain, config)
    assert metric(tmp_path, "step")[-1] < 99 and not saved(tmp_path)


def read_with_torch(folder, key):
    state = {key: torch.empty(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata[key].size)}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state[key]


def test_frozen_weights_are_written_once_and_each_folder_stands_alone(job, tmp_path):
    frozen = "model.language.frozen=true model.encoders.image.frozen=true train.train_iters=6"
    overrides = f"{frozen} checkpoint.save_interval=1 train.exit_interval=2"
    train(job, f"{overrides} {parallel('tp=2')}", 2, output=tmp_path)
    outcome = train(job, overrides, output=tmp_path)
    assert {path.stat().st_nlink for path in tmp_path.glob("checkpoints/*/frozen/*")} == {4}
    last = tmp_path / "checkpoints/step-0000004"
    assert sum(path.stat().st_size for path in last.glob("*.distcp")) < 50_000
    name = "language.layers.0.attention.query.weight"
    assert run_ranks(read_with_torch, 1, last, f"weight/{name}", reuse=True)[0].equal(outcome.weights[name])
    train(job, f"{overrides} checkpoint.keep_last=1", output=tmp_path)
    assert saved(tmp_path) == [6]
    assert json.loads(call("eval", tmp_path)[1])["valid_loss"] == pytest.approx(metric(tmp_path, "valid_loss")[-1])


def test_pruning_spares_a_link_s_target_and_the_user_s_files(job, tmp_path):
    output = tmp_path / "run"
    train(job, "checkpoint.save_interval=1 train.exit_interval=2", output=output)
    link, target = output / "checkpoints/step-0000002", tmp_path / "elsewhere"
    link.rename(target)
    link.symlink_to(target)
    (output / "checkpoints/step-0000001/notes.txt").write_text("mine")
    train(job, "checkpoint.save_interval=1 checkpoint.keep_last=1", output=output)
    assert sorted(os.listdir(output / "checkpoints")) == ["step-0000001.other-files", "step-0000004"]
    assert [path.name for path in output.glob("checkpoints/*other-files/*")] == ["notes.txt"]
    assert store.find_at(target, "RUN").manifest.progress.step == 2


def test_no_file_of_the_user_s_and_no_finished_run_s_metrics_are_lost(job, tmp_path):
    theirs = {"config.yaml": job.read_text() + "# mine\n", "metrics.jsonl": '{"epoch": 1}\n', "report.html": "<p>Mine"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    unsaved = "checkpoint.save=false train.train_iters=1"
    train(job, f"{unsaved} optimizer.lr=0.25", output=tmp_path)
    finished = (tmp_path / "metrics.jsonl").read_text()
    assert "is left as it is" in train(job, f"{unsaved} optimizer.lr=0.5", output=tmp_path).summary[-1]
    assert call("report", tmp_path, "-o", tmp_path / "report.html")[0] == 2
    assert [(tmp_path / name).read_text() for name in ("config.yaml", "report.html")] == [*theirs.values()][::2]
    replaced = [(tmp_path / f"metrics.replaced-{number}.jsonl").read_text() for number in (1, 2)]
    assert replaced == [theirs["metrics.jsonl"], finished]
    assert "lr: 0.5" in (tmp_path / "config.resolved.yaml").read_text() and metric(tmp_path, "lr") == [0.5]


def export_in_place(run, folder):
    from commands import _captured

    return _captured(["export", str(run), str(folder)])


def test_export_prints_text_and_names_a_full_disk(job, tmp_path):
    train(job, "train.train_iters=1", output=tmp_path)
    status, text = call("export", tmp_path, tmp_path / "a\x1b[2Jb")
    assert status == 0 and "\x1b" not in text
    [(status, text)] = run_ranks(with_small_files, 1, export_in_place, tmp_path, tmp_path / "out")
    assert status == 2 and "cannot write" in text and "too large" in text and not (tmp_path / "out").exists()
