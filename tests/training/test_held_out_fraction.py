"""Every command that reads held-out data takes `data.valid_fraction` and `data.max_valid_samples`."""

import json
import re
import shutil

import pytest
from commands import call
from harness import make_job, metric, train

from mimotrain.pretrain import ConfigError, load_config

HELD_OUT = "data.valid=null data.valid_fraction=0.3 model.language.num_layers=1 train.train_iters=2"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with 40 records, a config that holds some out and names a `preprocess`, and its run."""
    folder = tmp_path_factory.mktemp("fraction")
    job = make_job(folder, [1, 0] * 20)
    (folder / "own.py").write_text("def keep(record):\n    return record\n")
    source = f"{{path: {folder}/train.json, name: own, preprocess: '{folder}/own.py:keep'}}"
    text = job.read_text().replace(f"{folder}/train.json", source).replace("num_layers: 4", "num_layers: 1")
    job.write_text(text.replace(f"valid: {folder}/valid.json", "valid_fraction: 0.3"))
    status, output = call("train", job, "train.train_iters=2", "train.eval_interval=1")
    assert status == 0, output
    trained, held_out = map(int, re.search(r"data +(\d+) samples, (\d+) held out", output).groups())
    assert trained + held_out == 40
    return folder, trained, held_out


def scored(*arguments):
    status, output = call("eval", *arguments)
    assert status == 0, output
    return json.loads(output.splitlines()[-1])


def data_of(recipe, overrides):
    config = load_config(recipe, overrides.split())
    return config.data.valid, config.data.valid_fraction, config.data.max_valid_samples, config.train.eval_interval


def test_an_override_of_one_origin_displaces_the_other(tmp_path):
    assert data_of("text", "data.valid_fraction=0.1") == (None, 0.1, None, 100)
    assert data_of("text", "data.train=my.txt data.valid_fraction=0.1") == (None, 0.1, None, 100)
    assert data_of("text", "data.valid=null data.valid_fraction=0.1") == (None, 0.1, None, 100)
    assert data_of("text", "data.valid_fraction=null") == ("builtin:text/valid", None, None, 100)
    job = make_job(tmp_path, [0])
    text = re.sub(r"valid: \S+", "valid_fraction: 0.1, max_valid_samples: 5,", job.read_text())
    job.write_text(text.replace("train_iters: 4", "train_iters: 4, eval_interval: 2"))
    assert data_of(job, "data.valid=held.json") == ("held.json", None, 5, 2)
    assert data_of(job, "data.valid.path=held.json")[1:] == (None, 5, 2)
    assert data_of(job, "data.train=my.json") == data_of(job, "data.valid=null") == (None, 0.1, 5, 2)
    assert data_of(job, "data.valid_fraction=null") == (None, None, None, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.valid=held.txt data.valid_fraction=0.1", "Remove one of them"),
        ("data.train=my.txt data.max_valid_samples=5", "max_valid_samples has nothing to limit"),
        ("data.valid_fraction=1", "data.valid_fraction"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config("text", overrides.split())


def test_inspect_and_plan_count_what_the_run_does(finished):
    folder, trained, held_out = finished
    status, output = call("inspect", folder / "job.yaml", "data.max_valid_samples=3")
    assert status == 0 and f"data.train: {trained} samples" in output
    assert f"data.valid_fraction: 3 samples, and {held_out - 3} that" in output
    status, output = call("plan", folder / "job.yaml", "train.train_epochs=8", "--read-data", "--json")
    assert status == 0 and f'"train_iters": {trained},' in output
    status, output = call("inspect", folder / "job.yaml", "data.valid_fraction=1e-6")
    assert status == 2 and "holds out none of the 40" in output


def test_eval_scores_a_moved_run_as_training_did_and_asks_before_it_runs_preprocess(finished, tmp_path):
    folder, _, _ = finished
    assert len(losses := metric(folder / "run", "valid_loss")) == 2
    assert metric(folder / "run", "valid_loss/own") == pytest.approx(losses)
    moved = shutil.copytree(folder, tmp_path / "moved")
    status, output = call("eval", moved / "run")
    assert status == 2 and "data.train.preprocess=" in output
    line = scored(moved / "run", "--trust-code")
    assert (line["valid_loss"], line["data"]) == (pytest.approx(losses[-1]), [str(moved / "train.json")])


@pytest.mark.long
def test_eval_of_other_samples(finished, tmp_path):
    folder, _, held_out = finished
    run, [_, loss] = folder / "run", metric(folder / "run", "valid_loss")
    for count, overrides in ((held_out, []), (3, ["data.max_valid_samples=3"])):
        file = tmp_path / f"{count}.jsonl"
        scored(run, *overrides, "--trust-code", "--generate", "--max-new-tokens=1", f"--predictions={file}")
        assert len(file.read_text().splitlines()) == count
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert scored(run, f"data.train={moved}/train.json")["valid_loss"] == pytest.approx(loss)
    assert scored(run, f"data.valid={folder}/valid.json")["valid_loss"] != pytest.approx(loss)
    assert "may have been trained on" in call("eval", run, "data.valid_fraction=0.5", "--trust-code")[1]
    status, output = call("eval", run, f"data.valid={folder}/valid.json", f"data.train={moved}/train.json")
    assert status == 2 and "data.train does nothing in eval" in output
    assert call("report", run, "--output", tmp_path / "report.html")[0] == 0
    assert "Held-out loss" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_eval_refuses_held_out_records_that_have_changed(tmp_path):
    train(make_job(tmp_path, [1, 0] * 20), HELD_OUT, output="run")
    records = json.loads((tmp_path / "train.json").read_text())
    (tmp_path / "train.json").write_text(json.dumps(records[::-1]))
    status, output = call("eval", tmp_path / "run")
    assert status == 2 and "held-out part of data.train is not" in output and "data.train=PATH" in output


def test_a_resume_refuses_another_fraction_and_takes_another_cap(tmp_path):
    job = make_job(tmp_path, [1, 0] * 20)
    train(job, f"{HELD_OUT} train.exit_interval=1", output="run")
    with pytest.raises(ConfigError, match=r"data.valid_fraction is 0.6, and was 0.3.*\n.*allow_other_data"):
        train(job, f"{HELD_OUT} data.valid_fraction=0.6", output="run")
    outcome = train(job, f"{HELD_OUT} data.max_valid_samples=3", output="run")
    assert [step.step for step in outcome.steps] == [2]
    assert any("is not what the run was evaluated on" in line for line in outcome.summary)


@pytest.mark.long
def test_every_layout_and_a_resume_have_the_same_sides(tmp_path):
    job, overrides = make_job(tmp_path, [1, 0, 2] * 14), f"{HELD_OUT} data.max_valid_samples=7 numerics=bitwise"
    whole = train(job, overrides)
    spread = train(job, f"{overrides} parallel.encoders.image.placement=colocated data.num_workers=1", nproc=2)
    train(job, f"{overrides} train.exit_interval=1", output="run")
    resumed = train(job, overrides, nproc=2, output="run")
    for other in (spread, resumed):
        assert other.evaluations[-1].valid_loss == pytest.approx(whole.evaluations[-1].valid_loss)
        assert other.steps[-1].loss == whole.steps[-1].loss
    assert not any("is not what" in line for line in resumed.summary)
