"""Kills a run with SIGKILL at seeded moments, restarts it, and compares it with an unbroken one."""

import os
import random
import signal
import tempfile
import threading
import time
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch.distributed as dist
from harness import assert_identical, configured, make_job, metric, parallel, train

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, pretrain
from mimotrain.pretrain.checkpoints import store


def doomed(config, victim, share):
    """After a third step, the victim dies once `share` of the time from one step's end to the next has passed."""

    class Killer(Hook):
        def before_run(self, info):
            self.marks = []

        def after_step(self, record):
            # The built-in saving follows this hook. By now it has finished one save, and waits for a second.
            self.marks.append(time.perf_counter())
            if len(self.marks) == 3 and dist.get_rank() == victim:
                threading.Timer(share * (self.marks[2] - self.marks[1]), os.kill, (os.getpid(), signal.SIGKILL)).start()

    pretrain(config, hooks=[Killer()])


def crash_test(kills, seed, bitwise=False, after_kill=lambda number: None):
    """Returns how many of the kills interrupted a save. With `bitwise`, each restart has another number of ranks."""
    rng, interrupted = random.Random(seed), 0
    steps = 4 * kills + 6
    overrides = (
        f"train.train_iters={steps} model.language.hidden_dropout=0.1 parallel.data_parallel=distributed_optimizer "
        "batch.global_batch_size=4 batch.rampup_batch_size=[2,2,9] optimizer.lr_decay_style=cosine"
    )
    layouts = [(2, "")]
    if bitwise:
        overrides += " numerics=bitwise precision=bf16"
        layouts = [(2, ""), (3, "; image separate"), (1, ""), (4, "pp=2; image colocated")]
    saving = f"{overrides} checkpoint.save_interval=1 checkpoint.keep_last=1"
    with tempfile.TemporaryDirectory() as folder:
        job, output = make_job(Path(folder)), Path(folder, "run")
        for number, (nproc, layout) in enumerate(islice(cycle(layouts), kills), start=1):
            config = configured(job, f"{saving} {parallel(layout)}", output)
            with pytest.raises(RuntimeError):
                run_ranks(doomed, nproc, config, rng.randrange(nproc), rng.random())
            interrupted += any(output.glob(f"checkpoints/{store.draft_of(Path('*')).name}"))
            after_kill(number)
        assert store.newest(output).manifest.progress.step >= kills
        assert_identical(train(job, saving, 2, output=output), train(job, overrides, 1 if bitwise else 2))
        assert metric(output, "step") == [*range(1, steps + 1), steps]
    return interrupted
