"""The `mimotrain` command, in processes of its own."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TOLERANCE, make_job, metric, train

from mimotrain.pretrain.builtin_data import resolve_source

MIMOTRAIN = [sys.executable, "-m", "mimotrain.pretrain"]


def run(*arguments, cwd, command=MIMOTRAIN):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [*command, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def torchrun(*options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *address, *options, "-m", "mimotrain.pretrain"]


def test_the_digits_recipe_learns_to_read(tmp_path):
    result = run("train", "digits", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert metric(tmp_path / "runs/digits", "valid_accuracy")[-1] >= 0.9
    assert "accuracy" in result.stdout and "answer" in result.stdout
    assert {"config.yaml", "metrics.jsonl", "tensorboard"} <= set(os.listdir(tmp_path / "runs/digits"))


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
def test_two_ranks_give_one_rank_s_losses(tmp_path, launcher):
    job = make_job(tmp_path)
    if launcher == "nproc":
        result = run("train", job, "--nproc", 2, cwd=tmp_path)
    else:
        result = run("train", job, cwd=tmp_path, command=torchrun("--nproc-per-node=2"))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("step 4/4") == 1
    assert metric(tmp_path / "run", "loss") == pytest.approx([step.loss for step in train(job).steps], rel=TOLERANCE)


def test_a_mistake_in_the_data_is_one_message(tmp_path):
    job = make_job(tmp_path)
    (tmp_path / "train-1-0.png").unlink()
    result = run("train", job, "--nproc", 2, cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.count("train-1-0.png") == 1 and "Traceback" not in result.stderr
