"""Runs stored in each checkpoint format still resume. `losses.json` holds each one's losses without a stop."""

import json
import shutil
from pathlib import Path

import pytest
from harness import TOLERANCE, metric, train

from mimotrain.pretrain.checkpoints.manifest import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_resumes(tmp_path, version):
    shutil.copytree(Path(__file__).parents[1] / f"formats/{version}", tmp_path, dirs_exist_ok=True)
    assert train(tmp_path / "job.yaml", output="run").steps[0].step == 4
    expected = json.loads((tmp_path / "losses.json").read_text())
    assert metric(tmp_path / "run", "loss") == pytest.approx(expected, rel=TOLERANCE)
