import os
import subprocess
import sys

import pytest

from mimotrain.pgroups import launch_ranks
from mimotrain.pretrain.cli import main

RANK_PROGRAM = """
import os, signal, sys
import torch.distributed as dist
from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.failures import report

try:
    dist.init_process_group("gloo")
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    dist.barrier()
    if sys.argv[1] == "mistake":
        raise ConfigError("a.b is wrong.")
    if dist.get_rank() == 1 and sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 1 and sys.argv[1] == "bug":
        raise KeyError("the cause")
    dist.barrier()
    dist.destroy_process_group()
except Exception as error:
    sys.exit(report(error))
"""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train --help", 0, "digits, distill, dpo, llava-stage1"),
        ("train text --nproc 1000", 2, "error: batch.global_batch_size"),
    ],
)
def test_help_and_mistakes_need_no_torch(arguments, status, message):
    program = "import sys; sys.modules['torch'] = None; from mimotrain.pretrain.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", program, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == status
    assert message in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("text seed=1 --nproc 2 --seed=x", "seed is 'x'"),
        ("--seed=1 text --nproc=2 seed=x", "seed is 'x'"),
        ("text --nproc 2 --optimiser.lr=1", "Did you mean optimizer?"),
        ("text --nproc 2 sed=1", "Did you mean seed?"),
        ("text data.split=98,2,0", "data.train.split or data.valid.split? Megatron-LM's --split is data.valid"),
        ("text --nproc_per_node 2", "--help lists the command's options"),
        ("digits model.encoders.image.frozen=true model.encoders.image.hidden_dropout=0.1", "runs without dropout"),
        ("text --optimizer.lr 1", "'--optimizer.lr' is not an override"),
    ],
)
def test_overrides_go_anywhere_and_a_mistake_is_one_line(arguments, message, capsys):
    assert main(["train", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_one_of_torchruns_ranks_reports_a_mistake(tmp_path, monkeypatch, capsys):
    for rank in ("1", "0"):
        (tmp_path / rank).mkdir()
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / rank / "error.json"))
        assert main(["train", "text", "seed=x"]) == 2
    assert capsys.readouterr().err.count("error:") == 1


@pytest.mark.parametrize(
    ("event", "status", "first", "last"),
    [
        ("none", 0, "", ""),
        ("mistake", 2, "error: a.b is wrong.", "error: a.b is wrong."),
        ("bug", 1, "Rank 1 failed:", "KeyError: 'the cause'"),
        ("kill", 1, "error: rank 1 was killed by SIGKILL.", "memory."),
    ],
)
def test_a_launched_job_ends_with_one_cause(event, status, first, last, tmp_path, monkeypatch, capfd):
    (tmp_path / "rank_program.py").write_text(RANK_PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert launch_ranks("rank_program", [event], 2) == status
    errors = capfd.readouterr().err.strip()
    assert errors.startswith(first)
    assert errors.endswith(last)
    assert errors.count("Traceback") == (event == "bug")
