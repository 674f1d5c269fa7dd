"""Runs stored in each checkpoint format still resume. `losses.json` holds each one's losses without a stop.

Those of formats 2 and 3 come from `mimotrain train job.yaml train.exit_interval=3`, the former in release b88033d.
`2-bitwise` is that release's run of the same job under bitwise numerics. `3-dpo` has the kinds of tensor that format 3
added: DPO's reference, Muon's momentum and the experts' bias.
"""

import json
import shutil
from pathlib import Path

import pytest
from commands import call
from harness import TOLERANCE, configured, metric, train

from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.checkpoints.manifest import FORMAT_VERSION
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint

SAMPLES = [*range(1, FORMAT_VERSION + 1), "3-dpo"]


@pytest.mark.parametrize("version", SAMPLES)
def test_a_stored_run_resumes(tmp_path, version):
    shutil.copytree(Path(__file__).parents[1] / f"formats/{version}", tmp_path, dirs_exist_ok=True)
    assert train(tmp_path / "job.yaml", output="run").steps[0].step == 4
    expected = json.loads((tmp_path / "losses.json").read_text())
    assert metric(tmp_path / "run", "loss") == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("version", SAMPLES)
def test_a_stored_run_exports_and_reports(tmp_path, version):
    run = Path(__file__).parents[1] / f"formats/{version}/run"
    assert call("export", run, tmp_path / "out")[0] == call("report", run, "-o", tmp_path / "report.html")[0] == 0
    assert (tmp_path / "out/model.safetensors").exists()
    assert f"<td>{metric(run, 'loss')[-1]:.4f}" in (tmp_path / "report.html").read_text()


def test_a_released_bitwise_run_resumes_and_says_that_its_bits_follow_other_terms(tmp_path):
    formats = Path(__file__).parents[1] / "formats"
    shutil.copytree(formats / "2-bitwise", tmp_path, dirs_exist_ok=True)
    first, second = (train(tmp_path / "job.yaml", "train.exit_interval=4", output="run") for _ in range(2))
    # Another kind of CPU than the one that stored the run gets a warning of its own.
    [warning] = [line for line in first.summary if "last bits" in line and "warning: with device" not in line]
    assert "followed micro_batch_size 1, tp 1, cp 1, ep 1" in warning and "follow the bitwise keys" in warning
    assert not any("last bits" in line for line in second.summary)
    expected = json.loads((formats / "2/losses.json").read_text())
    assert metric(tmp_path / "run", "loss") == pytest.approx(expected, rel=TOLERANCE)


def test_a_released_run_resumes_with_a_window_that_is_now_read_otherwise_and_that_no_sample_exceeds(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/2", tmp_path, dirs_exist_ok=True)

    def start(window):
        overrides = f"train.exit_interval=3 model.language.sliding_window={window}"
        return StartingPoint.of(configured(tmp_path / "job.yaml", overrides, output="run"))

    assert not any("window" in line for line in start(32).changes)
    with pytest.raises(ConfigError, match="sliding_window=31"):
        start(31)
