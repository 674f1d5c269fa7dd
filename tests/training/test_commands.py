"""The `mimotrain` command, in processes of its own."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import Command, finish, run, torchrun
from harness import TOLERANCE, make_job, metric, reference, train

from mimotrain.pretrain import load_config
from mimotrain.pretrain.data.builtin import resolve_source


@pytest.mark.parametrize("steps", [12, pytest.param(300, marks=pytest.mark.long)])
def test_the_readme_s_commands_learn_to_read_digits_in_any_layout(tmp_path, steps):
    text = (Path(__file__).parents[2] / "README.md").read_text()
    lines = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True)[3:] for line in lines if line.startswith("tools/uv run mimotrain")]
    stop = f"train.exit_interval={steps}"
    commands = [[*words, stop, f"train.eval_interval={steps}"] if "train" in words else words for words in commands]
    results = [run(*arguments, cwd=tmp_path, cold=True) for arguments in commands]
    assert [result.stderr for result in results] == [""] * len(commands)
    if steps == 300:
        assert metric(tmp_path / "runs/digits", "valid_accuracy")[-1] >= 0.9
    losses = metric(tmp_path / "runs/digits", "loss")
    assert losses[-1] < losses[0] / 2
    assert "accuracy" in results[0].stdout and "answer" in results[0].stdout
    assert {"config.yaml", "metrics.jsonl", "tensorboard"} <= set(os.listdir(tmp_path / "runs/digits"))
    alone, split = (metric(tmp_path / "runs" / name, "params_norm") for name in ("digits", "split"))
    assert split == alone and len(alone) == steps
    [first], [second] = (metric(tmp_path / "runs" / name, "weights_hash") for name in ("digits", "split"))
    assert first == second
    assert first in results[0].stdout and first in (tmp_path / "report.html").read_text()
    assert "parallel.language.tp" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_digits_fall_to_chance_when_the_held_out_images_are_shuffled(tmp_path):
    valid = Path(resolve_source("builtin:digits/valid"))
    records = json.loads(valid.read_text())
    images = [str(valid.parent / record["image"]) for record in records]
    random.Random(0).shuffle(images)
    shuffled = [record | {"image": image} for record, image in zip(records, images, strict=True)]
    (tmp_path / "shuffled.json").write_text(json.dumps(shuffled))
    overrides = f"data.valid={tmp_path}/shuffled.json train.train_iters=100 batch.micro_batch_size=32"
    outcome = train("digits", overrides, output=tmp_path / "run")
    assert outcome.steps[-1].loss < 0.3
    assert outcome.evaluations[-1].valid_accuracy < 0.2


def test_the_text_recipe_learns(tmp_path):
    outcome = train("text", "train.train_iters=30", output=tmp_path / "run")
    assert outcome.evaluations[-1].valid_loss < 0.7 * outcome.steps[0].loss


@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
@pytest.mark.long
def test_two_ranks_give_one_rank_s_losses(tmp_path, launcher):
    job = make_job(tmp_path)
    if launcher == "nproc":
        result = run("train", job, "--nproc", 2, cwd=tmp_path, cold=True)
    else:
        with torchrun() as program:
            result = run("train", job, cwd=tmp_path, program=program("--nproc-per-node=2"), cold=True)
    assert result.stderr == ""
    assert result.stdout.count("step 4/4") == 1
    assert metric(tmp_path / "run", "loss") == pytest.approx([s.loss for s in reference(job).steps], rel=TOLERANCE)


def test_two_launchers_form_one_job_and_save_one_checkpoint(tmp_path):
    job = make_job(tmp_path)
    layout = ["parallel.data_parallel=distributed_optimizer", "train.exit_interval=2"]

    def node(number):
        # Nothing but the config's own paths is shared.
        (home := tmp_path / f"node-{number}").mkdir()
        launcher = program("--nnodes=2", "--nproc-per-node=1", f"--node-rank={number}")
        own = dict.fromkeys(("XDG_CACHE_HOME", "TMPDIR"), str(home))
        return Command("train", job, *layout, cwd=home, program=launcher, environment=own)

    with torchrun() as program, node(0) as first, node(1) as second:
        finish(first, second)
    assert [launcher.stdout.count("step 2/4") for launcher in (first, second)] == [1, 0]
    assert [step.step for step in train(job, output="run").steps] == [3, 4]
    assert metric(tmp_path / "run", "loss") == pytest.approx([s.loss for s in reference(job).steps], rel=TOLERANCE)


def test_a_launcher_that_fails_ends_the_wait_for_the_other_and_is_heard(tmp_path):
    def node(number, *options):
        return Command(cwd=tmp_path, program=program("--nnodes=2", f"--node-rank={number}", *options))

    with (
        torchrun() as program,
        node(0) as first,
        node(1, "--nproc-per-node=several") as second,
        pytest.raises(AssertionError, match=r"(?s)status: None.*status: 1.*ValueError.*several"),
    ):
        finish(first, second)


def test_the_slurm_script_starts_torchrun_with_a_deadline(tmp_path):
    from torch.distributed.run import parse_args

    for name, body in {"scontrol": "printf 'first\\nsecond\\n'", "srun": "printf '%s\\n' \"$@\""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"NODELIST": "first,second", "NUM_NODES": 2, "ID": 7, "END_TIME": int(time.time()) + 3650}
    slurm = ["env", f"PATH={tmp_path}:{os.defpath}", *(f"SLURM_JOB_{key}={value}" for key, value in job.items())]
    script = Path(__file__).parents[2] / "tools/train.sbatch"
    words = subprocess.check_output([*slurm, "bash", script, "digits", "output_dir=my run"], text=True).splitlines()
    launch = parse_args(words[words.index("torchrun") + 1 :])
    assert (launch.nnodes, launch.rdzv_endpoint) == ("2", "first:20007")
    _, recipe, *overrides = launch.training_script_args
    config = load_config(recipe, overrides)
    assert (config.train.exit_duration_in_mins, config.output_dir.name) == (50, "my run")


def test_an_encoder_that_gets_no_media_is_pointed_out(tmp_path):
    (tmp_path / "alt.jsonl").write_text(json.dumps({"link": "1.html", "text": "A cat on a mat."}))
    outcome = train(make_job(tmp_path), f"data.train={tmp_path}/alt.jsonl train.train_iters=1")
    assert "no media for the encoder image" in "\n".join(outcome.summary)


def test_a_mistake_in_the_data_is_one_message(tmp_path):
    job = make_job(tmp_path)
    (tmp_path / "train-1-0.png").unlink()
    result = run("train", job, "--nproc", 2, cwd=tmp_path, status=2)
    assert result.stderr.count("train-1-0.png") == 1 and "Traceback" not in result.stderr


@pytest.mark.long
def test_the_manual_s_sweep_gives_each_rate_a_folder_and_can_be_run_again(tmp_path):
    text = (Path(__file__).parents[2] / "docs/configs.md").read_text()
    [loop] = re.findall(r"```sh\n(for lr in .*?)```", text, re.DOTALL)
    script = loop.replace("train text", "train text train.train_iters=2")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for finished in (0, 3):
        result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | path, capture_output=True)
        assert (result.returncode, result.stdout.count(b"already finished")) == (0, finished), result.stderr
    for lr in ("1e-3", "3e-3", "1e-2"):
        assert load_config(tmp_path / f"runs/sweep/lr-{lr}/config.yaml").optimizer.lr == float(lr)
    assert "optimizer.lr" in (tmp_path / "report.html").read_text()
