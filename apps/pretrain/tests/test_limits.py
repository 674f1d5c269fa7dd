import json

import pytest

from mimotrain.pretrain.cli import main
from mimotrain.pretrain.config import load_config

DOUBLING = range(1, 40)
FILES = {
    "more than 100,000 values": "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in DOUBLING),
    "expands to more than": "a0: x\n" + "".join(f"a{n}: ${{a{n - 1}}}${{a{n - 1}}}\n" for n in DOUBLING),
    "form a circle": "seed: ${tokenizer}\ntokenizer: ${seed}\n",
    "nested more than 32 deep": "model: " + "[" * 3000 + "]" * 3000,
    "holds itself": "model: &a {language: *a}",
    "If it is data": json.dumps([{"text": "word " * 20}] * 10_000),
    "too many for a config": "x" * 5_000_000,
    "is not YAML": "seed: !!int seven",
}


@pytest.mark.parametrize("cause", FILES)
def test_a_file_beyond_the_limits_gives_one_message(tmp_path, capsys, cause):
    (tmp_path / "config.yaml").write_text(FILES[cause])
    assert main(["plan", str(tmp_path / "config.yaml")]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model.language.num_layers=1000000", "num_layers is 1e+06, and may be at most 4,096"),
        ("model.language.hidden_size=1e9", "hidden_size is 1e+09"),
        ("train.train_iters=1e18", "train_iters is 1e+18"),
        ("train.train_iters=1e15 batch.global_batch_size=65536", "the run would take"),
        ("batch.global_batch_size=1000000000", "global_batch_size is 1e+09"),
        ("batch.global_batch_size=16000000 batch.rampup_batch_size=[1,1,5]", "15,999,999 stages"),
        ("batch.step_batch_size_schedule=0:1T", "a size above"),
        ("parallel.language.pp=100000000", "pp is 1e+08"),
        ("model" + ".a" * 3000 + "=1", "nested more than 32 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_a_value_beyond_the_limits_gives_one_message(capsys, overrides, cause):
    assert main(["train", "text", *overrides.split()]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize("command", ["train", "plan"])
def test_too_many_ranks_are_refused(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "text", "--nproc", "100000000"])
    assert "100000000 is more than" in capsys.readouterr().err


def test_a_blend_of_a_thousand_sources_with_references_is_within_them():
    sources = [{"path": f"${{output_dir}}/${{train.train_iters}}-{n}", "weight": 1} for n in range(1000)]
    assert (
        load_config("text", [f"data.train={json.dumps(sources)}", "train.train_iters=7"]).data.train[999].path
        == "runs/text/7-999"
    )
