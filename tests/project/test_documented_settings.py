"""Every setting that the manual or a recipe shows arrives in the config as written, from a file and as overrides."""

import json
import re
import shlex
from pathlib import Path

import pytest
import transformers
import yaml
from pretrained import LLAMA3, TEXT

from mimotrain.mimo_models import ModelError
from mimotrain.pretrain import load_config
from mimotrain.pretrain.config import Config, flattened, recipe_names
from mimotrain.pretrain.config.load import RECIPES

ROOT = Path(__file__).parents[2]
PAGES = {
    page: page.read_text()
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/*/README.md")])
}
SIZES = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
BASE = {
    "output_dir": "run",
    "model": {
        "language": SIZES,
        "encoders": {"image": {"type": "clip", **SIZES}, "audio": {"type": "whisper", "frozen": True, **SIZES}},
    },
    "data": {"train": "train.json"},
    "batch": {"micro_batch_size": 1, "global_batch_size": 256},
    "train": {"train_iters": 10},
    "optimizer": {"lr": 1},
}
# What an example in a sentence goes with.
NEEDS = {
    "batch.schedule_unit": ["batch.step_batch_size_schedule=0:8"],
    "wandb.mode": ["wandb.project=p"],
    "parallel.overlap_param_gather": ["parallel.data_parallel=distributed_optimizer"],
    "model.language.rope_scaling.factor": ["model.language={from_pretrained: llama}"],
    "model.encoders.image.projector.type": ["model.encoders.image={from_pretrained: qwen3-vl}"],
}
# A word in a model's name, and the type of the config that stands in for it.
STAND_INS = {"smolvlm": "idefics3", "-vl": "qwen3_vl", "siglip": "siglip", "dinov2": "dinov2", "whisper": "whisper"}


def blocks(kind):
    return [block for text in PAGES.values() for block in re.findall(rf"```{kind}\n(.*?)```", text, re.DOTALL)]


def examples_in_sentences():
    """Yields each `key=value` and `key: value` whose key is a setting's, or the end of one, as an override."""
    keys = [*flattened(load_config("digits", ["wandb.project=p"]).model_dump())]
    for text in PAGES.values():
        for span in re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
            if not (found := re.fullmatch(r"(?:--)?([\w.]+)(?:=|:\s+)(.+)", span.replace(".NAME.", ".image."))):
                continue
            name, value = found.groups()
            if re.fullmatch(r"n|[A-Z]\w+\[.*", value):  # A placeholder, or a declaration in Python.
                continue
            if name.partition(".")[0] in Config.model_fields:
                yield f"{name}={value}"
            elif name == "type":
                yield f"model.encoders.image.projector.type={value}"
            elif name != "architecture" and (ends := [key for key in keys if key.endswith(f".{name}")]):
                yield f"{ends[0]}={value}"  # The one `architecture` is that which the reader adds.


def recipes_advice():
    for name in recipe_names():
        for comment in re.findall(r"# (.*)", (RECIPES / f"{name}.yaml").read_text()):
            if overrides := re.findall(r"\b[a-z_.]+=\S*\w", comment):
                yield name, overrides


def commands():
    for line in "\n".join(blocks("sh")).replace("\\\n", " ").splitlines():
        if "$lr" in line:  # test_commands.py runs the sweep in a shell.
            continue
        words = shlex.split(line.partition("mimotrain ")[2], comments=True)
        if overrides := [word for word in words if re.match(r"[a-z_.]+=", word)]:
            yield words[1] if words[1] in recipe_names() else "digits", overrides


def store_stand_ins(text):
    """Makes a folder with a config for each model that `text` names, so that nothing is downloaded."""
    for name in re.findall(r"from_pretrained: ([\w./-]+)", text):
        kind = next((kind for word, kind in STAND_INS.items() if word in name.lower()), "qwen3")
        if name == "llama":
            config = transformers.LlamaConfig(**TEXT, rope_parameters={"rope_type": "llama3", **LLAMA3})
        elif "gemma-3" in name:
            config = transformers.Gemma3Config(mm_tokens_per_image=49)  # Its defaults do not fit each other.
        else:
            config = transformers.AutoConfig.for_model(kind)
        config.save_pretrained(name)


def load(values, overrides=()):
    Path("job.yaml").write_text(values if isinstance(values, str) else yaml.safe_dump(values, sort_keys=False))
    return load_config("job.yaml", overrides)


def assert_holds(found, written, key=""):
    """`written` is PyYAML's reading of an example, which leaves 1e-3 as text."""
    if isinstance(written, dict):
        for name, inner in written.items():
            assert_holds(found[name], inner, f"{key}.{name}")
    elif isinstance(written, list):
        for each, inner in zip(found, written, strict=True):
            assert_holds(each, inner, key)
    else:
        if isinstance(written, str) and re.fullmatch(r"[\d.]+e-?\d+", written):
            written = float(written)
        assert found == written and isinstance(found, bool) == isinstance(written, bool), key


def assert_overrides_hold(config, overrides):
    for key, _, text in (override.partition("=") for override in overrides):
        found, written = config.model_dump(mode="json"), yaml.safe_load(text)
        for name in key.split("."):
            found = found.get(name)
        if written is None and key in Config.model_fields:  # A section that is left out has its defaults.
            assert getattr(config, key) == Config.model_fields[key].default
            continue
        assert_holds(found or None if written is None else found, written, key)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: " ".join(block.split())[:50])
def test_a_yaml_block(block):
    store_stand_ins(block)
    written = yaml.safe_load(block)
    # The block keeps its own text. Sections that it only begins are completed by overrides.
    given, whole = flattened(written), {"model", "batch", "train"}.intersection(written)
    rest = [f"{key}={x}" for key, x in flattened(BASE).items() if key not in given and key.split(".")[0] not in whole]
    config = load(block, rest)
    assert_holds(config.model_dump(mode="json"), written)
    overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in given.items()]
    assert load("seed: 0", [*rest, *overrides]) == config


@pytest.mark.parametrize("override", sorted(set(examples_in_sentences())))
def test_an_example_in_a_sentence(override):
    key, _, text = override.partition("=")
    overrides = [*NEEDS.get(key, []), override]
    store_stand_ins(" ".join(overrides))
    config = load(BASE, overrides)
    assert_overrides_hold(config, [override])
    config.model.check_pretrained()

    values = section = config.model_dump(mode="json")
    *parents, name = key.split(".")
    for parent in parents:
        section = section[parent]
    section[name] = "THE-EXAMPLE"
    assert load(yaml.safe_dump(values, sort_keys=False).replace("THE-EXAMPLE", text)) == config


@pytest.mark.parametrize(("recipe", "overrides"), [*commands(), *recipes_advice()], ids=str)
def test_overrides_of_a_recipe(recipe, overrides):
    assert_overrides_hold(load_config(recipe, overrides), overrides)


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipe(recipe):
    assert_holds(load_config(recipe).model_dump(mode="json"), yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text()))


def test_a_models_own_scaling_takes_another_factor_and_nothing_else():
    store_stand_ins("from_pretrained: llama")
    source = "model.language={from_pretrained: llama}"
    stretched = load(BASE, [source, "model.language.rope_scaling.factor=16"]).model.language.rope_scaling
    assert stretched.model_dump(exclude_none=True) == {"rope_type": "llama3", **LLAMA3, "factor": 16}
    config = load(BASE, [source, "model.language.rope_scaling={rope_type: linear, factor: 2}"])
    message = "is {rope_type: linear, factor: 2.0}, but llama has {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0"
    with pytest.raises(ModelError, match=re.escape(message)):
        config.model.check_pretrained()
