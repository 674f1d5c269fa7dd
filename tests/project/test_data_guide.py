"""The commands of the guide to data run, and its records are sound."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile
from commands import call, run
from harness import make_job
from PIL import Image

PAGE = (Path(__file__).parents[2] / "docs/data.md").read_text()


def blocks(kind):
    return re.findall(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.long
def test_the_first_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python")[0], {})
    inspected, trained = (run(*shlex.split(line)[1:], cwd=tmp_path).stdout for line in blocks("sh")[0].splitlines())
    assert all(line.strip() in inspected for line in blocks("text")[0].splitlines()), inspected
    assert "held out" in trained and "valid_loss" in (tmp_path / "runs/sums/metrics.jsonl").read_text()


@pytest.mark.long
def test_the_records(tmp_path):
    job, images = make_job(tmp_path, [0], clips=[1]), [str(tmp_path / "photos/1.jpg")]
    for folder in ("photos", "clips"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (8, 8)).save(images[0])
    for name, seconds in (("7", 1), ("talk", 7)):
        soundfile.write(tmp_path / f"clips/{name}.wav", np.zeros(8000 * seconds), 8000)
    for record in map(json.loads, blocks("json")):
        if "video" in record:
            record["video"] = images * 2
        (tmp_path / "train.json").write_text(json.dumps([record]))
        objective = ["objective.type=dpo"] if "chosen" in record else []
        status, output = call("inspect", job, "data.valid=null", "data.seq_length=512", *objective)
        assert status == 0 and "is ignored" not in output, output
