import argparse
import json
import re

import pytest
from PIL import Image

from mimotrain.data_collate import DataError
from mimotrain.pretrain.commands import inspect
from mimotrain.pretrain.config import ConfigError, dump_config, load_config
from mimotrain.pretrain.config.paths import locate_paths


def test_every_bad_record_is_listed_and_text_stays_text(tmp_path, capsys):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.jpg")
    (tmp_path / "half.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:900])
    names = ["a.jpg", "half.jpg", *["gone.jpg"] * 7]
    (tmp_path / "a.json").write_text(json.dumps([{"image": name, "text": "\x1b[2J[red]x"} for name in names]))

    def run(*overrides):
        overrides = [f"data.train={tmp_path}/a.json", *overrides]
        return inspect.run(argparse.Namespace(config="digits", overrides=overrides, samples=1))

    with pytest.raises(DataError, match=r"data\.train would stop training: 8 bad"):
        run()
    output = capsys.readouterr().out
    assert re.findall(r"bad: .*record (\d)", output) == list("23456789")
    assert "⟦\\x1b[2J[red]x<|eos|>⟧" in output
    assert run("data.on_bad_record=skip") == 0
    with pytest.raises(DataError, match="max_bad_records"):
        run("data.on_bad_record=skip", "data.max_bad_records=7")


def test_paths_are_found_beside_the_config(tmp_path):
    for name in ("a.csv", "b.idx", "f.py"):
        (tmp_path / name).touch()
    (tmp_path / "lm").mkdir()

    def values(at):
        train = [f"{at}b", {"dataset": "csv", "data_files": [f"{at}a.csv"], "preprocess": f"{at}f.py:f"}]
        model = {"language": {"from_pretrained": f"{at}lm"}, "encoders": {"eye": {"from_pretrained": "org/name"}}}
        return {"tokenizer": f"{at}lm", "model": model, "data": {"train": train, "valid": {"path": "a.csv"}}}

    assert locate_paths(values(""), tmp_path, ["data.valid"]) == values(f"{tmp_path}/")


def test_a_blend_survives_being_saved(tmp_path):
    config = load_config("digits", ["data.train=[{path: a.json, weight: 3}, {synthetic: {count: 5}, weight: 1}]"])
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.train=[a, {path: b, weight: 1}]", "some entries have a weight"),
        ("data.train=[{path: b, wieght: 1}]", "entry 1: wieght: not a setting"),
        ("data.train={path: b, dataset: c}", "exactly one of"),
        ("data.valid=[{path: b, weight: 1}]", "weights have no effect"),
    ],
)
def test_a_mistake_in_a_source_is_named(override, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config("digits", [override])


def test_a_pair_shows_both_answers_and_its_kept_columns(tmp_path, capsys):
    records = [{"prompt": "Sky?", "chosen": "Blue.", "rejected": text, "gap": 2} for text in ("Blue.", "Plaid.")]
    (tmp_path / "a.json").write_text(json.dumps(records))
    overrides = [f"data.train={tmp_path}/a.json", "data.valid=null", "train.eval_interval=null"]
    overrides += ["objective.type=dpo", "data.keep_columns=[gap]", "data.on_bad_record=skip"]
    assert inspect.run(argparse.Namespace(config="digits", overrides=overrides, samples=1)) == 0
    output = capsys.readouterr().out
    assert "chosen: <|user|>Sky?<|assistant|>⟦Blue.<|eos|>⟧" in output and "answers are equal" in output
    assert "rejected: <|user|>Sky?<|assistant|>⟦Plaid.<|eos|>⟧" in output and "gap: 2" in output
