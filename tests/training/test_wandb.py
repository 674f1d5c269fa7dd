"""The Weights & Biases sink, offline."""

import json
import os

from harness import configured, make_job, metric

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import pretrain


def train_offline(config):
    folders = ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    os.environ.update(dict.fromkeys(folders, str(config.output_dir.parent)), WANDB_ERROR_REPORTING="false")
    pretrain(config)
    import wandb

    wandb.teardown()


def test_a_resumed_run_logs_its_losses_under_one_id(tmp_path):
    config = configured(make_job(tmp_path), "wandb.project=demo wandb.mode=offline train.exit_interval=2", "run")
    for _ in range(2):
        run_ranks(train_offline, 1, config)
    files = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{(tmp_path / 'run/wandb-id.txt').read_text()}.wandb"] * 2
    stored, losses = b"".join(file.read_bytes() for file in files), metric(tmp_path / "run", "loss")
    assert [json.dumps(loss).encode() in stored for loss in losses] == [True] * 4
