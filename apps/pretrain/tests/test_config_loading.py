import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from mimotrain.batchsize import BatchSchedule
from mimotrain.mimo_models import EncoderSettings
from mimotrain.pretrain.cli import main
from mimotrain.pretrain.config import Config, ConfigError, Horizon, dump_config, load_config, overridden, recipe_names

YAML = """\
output_dir: runs/é
model:
  language: {num_layers: 1, hidden_size: 8, num_attention_heads: 2}
data:
  train: corpus.txt
  seq_length: 16
batch: {micro_batch_size: 2, global_batch_size: 8}
train:
  train_iters: 100
optimizer:
  lr: 1e-4
parallel:
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(*overrides, text=YAML, encoding="utf-8"):
        path = tmp_path / "configs" / "run.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize("name", recipe_names())
def test_recipes_load_and_survive_a_dump(name, load):
    config = load_config(name)
    assert load(text=dump_config(config)) == config


@pytest.mark.parametrize("value", ["100:16", "010", "no", "1e3", "1.10", "2024-01-01", "0x10"])
def test_text_that_yaml_would_misread_stays_as_written(load, value):
    for config in (load(f"tokenizer={value}"), load(text=f"{YAML}tokenizer: {value}\n")):
        assert config.tokenizer == value
        assert load(text=dump_config(config)) == config


@pytest.mark.parametrize("value", ["'null'", r"a\${b}", r"a\\\${b}", "a #b: c"])
def test_awkward_text_survives_a_dump(load, value):
    config = load(f"tokenizer={value}")
    assert load(text=dump_config(config)) == config


SPELLINGS = {
    **{"false": False, "False": False, "TRUE": True, "null": None, "3": 3, "-2": -2, "1_000": 1000},
    **{"1e-3": 0.001, ".5": 0.5, "2.0": 2.0, "[1, '1', false]": [1, "1", False], "{b: [{c: 0}]}": {"b": [{"c": 0}]}},
    **{'"false"': "false", '"007"': "007", "'7'": "7", "'1e-3'": "1e-3", "'null'": "null", "'fAlse'": "fAlse"},
    **{"no": "no", "008": "008", "100:16": "100:16", "nan": "nan", "'${data.seq_length}'": 16, "'${.v12}'": "false"},
}
IN_A_PROCESSOR = {
    **{"[1, '1', false]": [1, 1, False], "'7'": 7, "'1e-3'": 0.001},
    **dict.fromkeys(['"false"', "'fAlse'", "'${.v12}'"], False),
}


@pytest.mark.parametrize(
    "key",
    [
        "data.chat_template_kwargs",
        *(f"model.encoders.eye.{name}" for name in ("processor", "video_processor", "projector.options")),
        "model.encoders.own.options",
    ],
)
def test_a_free_form_mapping_keeps_its_types(load, key):
    eye = "{type: clip, num_layers: 1, hidden_size: 8, num_attention_heads: 2, projector: {type: 'a.py:P'}}"
    start = [f"model.encoders.eye={eye}", "model.encoders.own.type=a.py:E"]
    mapping = "{" + ", ".join(f"v{number}: {text}" for number, text in enumerate(SPELLINGS)) + "}"
    config = load(*start, f"{key}={mapping}")
    file = dump_config(load(*start, f"{key}.mark=x")).replace("mark: x", mapping)
    expected = SPELLINGS | IN_A_PROCESSOR if key.endswith("processor") else SPELLINGS
    for each in (
        config,
        load(*start, *(f"{key}.v{number}={text}" for number, text in enumerate(SPELLINGS))),
        load(text=file),
        load(text=dump_config(config)),
        overridden(config, ["seed=1"]),
        Config.model_validate(json.loads(config.model_dump_json())),
    ):
        found = reduce(getitem, key.split("."), each.model_dump())
        assert repr(list(found.values())) == repr(list(expected.values()))  # To ==, False is 0.


def test_a_tuple_from_python_is_a_list():
    eye = {"type": "a.py:E", "options": {"sizes": (1, 2)}, "video_processor": {"size": {"sides": (3, 4)}}}
    settings = EncoderSettings.model_validate(eye)
    assert (settings.options, settings.video_processor) == ({"sizes": [1, 2]}, {"size": {"sides": [3, 4]}})


@pytest.mark.parametrize("template", ["{{ bos_token }}a", "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_template_is_an_override_as_it_stands(load, template):
    assert load(f"data.chat_template={template}").data.chat_template == template


def test_a_removed_encoder_stays_removed_and_takes_its_settings_along(load):
    model = load_config("smolvlm", ["model.encoders.image=null"]).model
    assert (model.encoders, model.language.from_pretrained) == ({}, "HuggingFaceTB/SmolVLM-256M-Instruct")
    own = ["optimizer.modules.image.lr=1e-4", "parallel.encoders.image.placement=separate"]
    config = load("model.encoders.image=null", text=dump_config(load_config("digits", own)))
    assert config.optimizer.modules == config.parallel.encoders == {}


def test_saving_can_be_turned_off_in_a_file_that_sets_it_up(load):
    assert not load("checkpoint.save=false", text=YAML + "checkpoint: {save_interval: 5, keep_last: 2}").checkpoint.save


def test_numbers_mean_what_they_say(load):
    config = load("seed=010", "--train.train_tokens=4.1e18", "output_dir=runs/${seed}")
    assert (config.optimizer.lr, config.seed, config.train.train_tokens) == (1e-4, 10, 41 * 10**17)
    assert config.output_dir == Path("runs/010")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    assert load(text=YAML.replace("\n", "\r\n"), encoding=encoding) == load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML.replace("100", "100:16"), "train.train_iters is '100:16', but it should be a valid integer"),
        (YAML + "train: {}\n", "line 13: train is already set on line 8"),
        (YAML.replace("  lr:", "\tlr:"), "line 11: YAML takes no tab"),
        (YAML.replace("optimizer", "optimiser"), "optimiser is not a setting. Did you mean optimizer?"),
        (YAML + "train.log_interval: 2\n", "nested section"),
        (YAML + "---\nseed: 1\n", "2 YAML documents"),
        (YAML.replace("output_dir: ", "output_dir:\xa0"), "Line 1 holds a no-break space"),
        ("# nothing\n", "holds no settings"),
    ],
)
def test_mistakes_in_a_file(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text=text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.weight_decy=0", "Did you mean optimizer.weight_decay?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("model.langauge.frozen=true", "Did you mean model.language?"),
        ("model.encoders.imgae.frozen=true", "Did you mean model.encoders.image?"),
        ("model.encoders.image.projector.froze=true", "Did you mean model.encoders.image.projector.frozen?"),
        ("optimizer.lr=nan", "optimizer.lr is 'nan'"),
        ("optimizer=3", "optimizer is '3', but it should be a section"),
        ("performance.profile_steps=3", "is '3', but it should be a list, in square brackets"),
        ("optimizer.lr", "is not an override"),
        ("output_dir=${nowhere}", "output_dir"),
        ("output_dir=${open", "output_dir"),
        ("data.train=[a] data.train.b=1", "data.train.b cannot be set"),
        ("data.train=[a,", "the override of data.train"),
        ("train.train_iters=null", "train: give the run's length"),
        ("train.train_iters=1 train.train_samples=8", "train_iters and train_samples give the same length"),
        ("optimizer.min_lr=9", "min_lr 9 is above lr"),
        ("optimizer.lr_decay_style=WSD", "WSD needs one of"),
        ("optimizer.lr_wsd_decay_iters=5", "lr_wsd_decay_iters does nothing"),
        ("data.train=my.txt train.eval_interval=5", "nothing to evaluate"),
    ],
)
def test_mistakes_in_overrides(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        load_config("digits", overrides.split())
    assert "\n" not in str(caught.value)


def test_a_misspelt_recipe():
    with pytest.raises(ConfigError, match="Did you mean digits"):
        load_config("digit")


def test_an_override_replaces_the_files_choice():
    config = load_config("digits", ["train.train_samples=64", "optimizer.lr_warmup_tokens=9", "model.encoders.image="])
    assert config.train.length("train") == ("samples", 64)
    assert config.optimizer.length("lr_warmup") == ("tokens", 9)
    assert config.model.encoders == {}


def test_own_data_is_not_evaluated_on_the_recipes():
    assert not load_config("text", ["data.train=my.txt"]).data.valid
    assert not load_config("text", ["data.valid=null"]).data.valid
    config = load_config("text", ["data.train=my.txt", "data.valid=held.txt"])
    assert config.data.valid == "held.txt"
    assert config.train.eval_interval


def test_relative_data_paths(load, tmp_path):
    assert load().data.train == "corpus.txt"
    beside = tmp_path / "configs" / "corpus.txt"
    beside.touch()
    assert load().data.train == str(beside)
    assert load("data.train=corpus.txt").data.train == "corpus.txt"
    (tmp_path / "corpus.txt").touch()
    with pytest.raises(ConfigError, match="both beside the config file and in the working directory"):
        load()


def horizon(config):
    return Horizon.of(config, BatchSchedule(config.batch, seq_length=config.data.seq_length, data_parallel_size=1))


@pytest.mark.parametrize(("unit", "per_step"), [("iters", 1), ("samples", 8), ("tokens", 128)])
def test_every_unit_gives_the_same_horizon(load, unit, per_step):
    steps = {"train.train": 100, "optimizer.lr_warmup": 10, "optimizer.lr_decay": 90, "optimizer.lr_wsd_decay": 20}
    config = load("optimizer.lr_decay_style=WSD", *(f"{key}_{unit}={n * per_step}" for key, n in steps.items()))
    assert horizon(config) == Horizon(100, 800, 80, 720, 160)


def test_a_budget_is_rounded_up_to_a_whole_step(load):
    assert horizon(load("train.train_tokens=129")) == Horizon(2, 16, 0, 16, None)


def test_a_warm_up_may_outlast_the_run(load):
    assert horizon(load("optimizer.lr_warmup_iters=200")) == Horizon(100, 800, 1600, 1601, None)


def test_schedules_that_do_not_fit_are_refused(load):
    with pytest.raises(ConfigError, match=r"optimizer\.lr_decay_iters"):
        horizon(load("optimizer.lr_warmup_iters=10", "optimizer.lr_decay_iters=10"))
    with pytest.raises(ConfigError, match=r"optimizer\.lr_wsd_decay_iters 101"):
        horizon(load("optimizer.lr_decay_style=WSD", "optimizer.lr_wsd_decay_iters=101"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.name=sgd", "has AdamW and Muon alone, which optimizer.type chooses.$"),
        ("optimizer.type=sgd", "'adamw' or 'muon'"),
        ("model.language.lora.use_dora=true", "has plain LoRA alone.$"),
        ("model.language.lora.lora_dropout=0.1", "Here it is model.language.lora.dropout.$"),
        ("model.vision_lora=true", "Here it is model.encoders.NAME.lora"),
        ("train.num_train_epochs=2", "Here it is train.train_epochs.$"),
        ("train.type=sft", "The keys here are train_iters"),
    ],
)
def test_what_other_trainers_have_is_answered_without_an_unrelated_key(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config("digits", [override])


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("model.model_name_or_path=a/b", "is model.language.from_pretrained"),
        ("--model_name_or_path a/b", "is model.language.from_pretrained"),
        ("logging_steps=5", "is train.log_interval"),
        ("--logging-steps 5", "is train.log_interval"),
        ("model.language.lora_target=all", "is model.language.lora.targets"),
        ("--dataloader_num_workers=2", "is data.num_workers"),
        *((f"--fp8-format{value}", "has no fp16 or fp8") for value in ("", "=hybrid", " hybrid")),
    ],
)
def test_other_trainers_flags_get_a_hint_however_they_are_written(capsys, arguments, hint):
    assert main(["plan", "digits", *arguments.split()]) == 2
    assert hint in capsys.readouterr().err


def test_the_known_keys_are_listed_once():
    with pytest.raises(ConfigError) as caught:
        load_config("digits", ["train.foo=1", "train.bar=1", "train.qux=1", "batch.foo=1"])
    message = str(caught.value)
    assert [message.count(part) for part in ("is not a setting", "log_interval", "global_batch_size")] == [4, 1, 1]


@pytest.mark.parametrize(("rate", "own"), [(3e-3, 7e-3), (7e-4, 9e-5)])
def test_a_min_lr_that_equals_lr_keeps_each_module_at_its_own_peak(rate, own):
    rates = [f"optimizer.lr={rate}", f"optimizer.min_lr={rate}", f"optimizer.modules.image.lr={own}"]
    assert load_config("digits", rates).optimizer.lr_range("image") == {"max_lr": own, "min_lr": own}
