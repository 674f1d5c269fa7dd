"""Checkpoints without the optimizer's state."""

import json

import pytest
from commands import call
from harness import long, make_job, train
from pretrained import store_llava

from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.checkpoints.tensors import TensorReader

ALONE = "checkpoint.save_optimizer=false"


@pytest.mark.parametrize("more", ["", long("optimizer.type=muon precision=bf16 numerics=bitwise")])
def test_they_serve_for_all_but_a_resume(tmp_path, more):
    job, run = make_job(tmp_path), tmp_path / "run"
    stopped = train(job, f"{ALONE} {more} train.exit_interval=2", output=run)
    reader = TensorReader(run / "checkpoints/step-0000002")
    assert reader.names and not any(map(reader.names_of, ("exp_avg", "exp_avg_sq", "momentum")))
    for again in (ALONE, ""):
        with pytest.raises(ConfigError, match=r"step 2, .* lacks the optimizer's moments.\n.*pretrained_checkpoint="):
            train(job, f"{more} {again}", output=run)
    assert call("export", run, tmp_path / "out")[0] == 0
    stage = train(job, f"{more} checkpoint.pretrained_checkpoint={run} optimizer.lr=0 train.train_iters=1")
    assert json.loads(call("eval", run)[1])["valid_loss"] == pytest.approx(stage.evaluations[-1].valid_loss, rel=1e-5)
    assert any("cannot be resumed" in line for line in stopped.summary)
    ended = train(job, f"{ALONE} {more} train.train_iters=2", output=run)  # No step is left, but an evaluation is.
    assert ended.evaluations[-1].valid_loss == pytest.approx(stage.evaluations[-1].valid_loss, rel=1e-5)


@pytest.mark.long
def test_an_adapter_still_names_its_base(tmp_path):
    store_llava(tmp_path / "in")
    options = f"{ALONE} model.from_pretrained={tmp_path}/in model.language.lora.rank=2 model.encoders.image.frozen=true"
    train(make_job(tmp_path), options, output="run")
    assert call("export", tmp_path / "run", tmp_path / "out", "--adapter")[0] == 0
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == f"{tmp_path}/in"
