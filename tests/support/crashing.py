"""Kills a 2-rank run with SIGKILL at seeded moments, restarts it, and compares it with an unbroken one."""

import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from harness import assert_identical, configured, make_job, metric, train

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, pretrain
from mimotrain.pretrain.checkpoints import store


def doomed(config, victim, in_save, share):
    """After a second step, the victim dies once `share` of a save's time, or of a whole step's, has passed."""

    class Killer(Hook):
        def before_run(self, info):
            self.marks = []

        def after_step(self, record):
            # The built-in saving follows this hook.
            self.marks.append(time.perf_counter())
            if len(self.marks) == 2 and dist.get_rank() == victim:
                period = self.marks[1] - self.marks[0]
                delay = share * (period - record.step_time_s if in_save else period)
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    pretrain(config, hooks=[Killer()])


def crash_test(kills, seed):
    """Returns how many of the kills interrupted a save."""
    rng, interrupted = random.Random(seed), 0
    steps = 3 * kills + 3
    overrides = (
        f"train.train_iters={steps} model.language.hidden_dropout=0.1 parallel.data_parallel=distributed_optimizer "
        "batch.global_batch_size=4 batch.rampup_batch_size=[2,2,9] optimizer.lr_decay_style=cosine"
    )
    saving = f"{overrides} checkpoint.save_interval=1 checkpoint.keep_last=1"
    with tempfile.TemporaryDirectory() as folder:
        job, output = make_job(Path(folder)), Path(folder, "run")
        for kill in range(kills):
            with pytest.raises(RuntimeError):
                run_ranks(doomed, 2, configured(job, saving, output), rng.randrange(2), kill % 2 == 0, rng.random())
            interrupted += any(output.glob(f"checkpoints/{store.draft_of(Path('*')).name}"))
        assert_identical(train(job, saving, 2, output=output), train(job, overrides, 2))
        assert metric(output, "step") == [*range(1, steps + 1), steps]
    return interrupted
