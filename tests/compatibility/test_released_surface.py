"""Every released name, argument, member, flag and config key still works. Additions are free."""

import inspect
import json
import pickle

import pytest
import yaml
from surface import RELEASED, surface

from mimotrain.data_collate import MediaSize
from mimotrain.pretrain import load_config
from mimotrain.pretrain.cli import _parse
from mimotrain.pretrain.config import dump_config, flattened


def signature(arguments):
    return inspect.signature(eval(f"lambda {arguments.replace('=', '=0')}: None"))


def takes_every_call(new, old):
    """Tells whether every call that the arguments `old` allow means the same under `new`."""
    new, old = signature(new).parameters, signature(old).parameters
    by_place = [p.name for p in new.values() if p.kind <= p.VAR_POSITIONAL]
    for place, was in enumerate(old.values()):
        now = new.get(was.name)
        if now is None or (now.default is now.empty and was.default is not was.empty):
            return False
        if now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD) or ("*" in str(was)) != ("*" in str(now)):
            return False
        if was.kind <= was.VAR_POSITIONAL and by_place[place : place + 1] != [was.name]:
            return False
    return all(p.default is not p.empty or "*" in str(p) for name, p in new.items() if name not in old)


def test_nothing_released_is_gone_or_called_differently():
    current, broken = surface(), []
    for owner, members in json.loads((RELEASED / "surface.json").read_text()).items():
        for member in members.split("; "):
            name, called, arguments = member.removesuffix(")").partition("(")
            if name not in current.get(owner, {}):
                broken.append(f"{owner}: {name} is gone")
            elif called and ((now := current[owner][name]) is None or not takes_every_call(now, arguments)):
                broken.append(f"{owner}: {member} is now {name}({now})")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a, b=, *, c=", True),
        ("a=, b=, d=, *, e=, c=, **more", True),
        ("a, b=, c=", True),
        ("a, b=", False),
        ("a, b, *, c=", False),
        ("a, d=, b=, *, c=", False),
        ("x, b=, *, c=", False),
        ("a, *, b=, c=", False),
        ("a, /, b=, *, c=", False),
        ("a, b=, *, c=, d", False),
    ],
)
def test_only_optional_additions_count_as_compatible(new, compatible):
    assert takes_every_call(new, "a, b=, *, c=") == compatible


@pytest.mark.parametrize(
    "command", ["train C", "plan C", "inspect C", "eval R", "generate R --prompt=a", "export R D", "report R"]
)
def test_released_abbreviations_keep_their_meaning(command):
    words = command.split()
    released = json.loads((RELEASED / "surface.json").read_text())[f"mimotrain {words[0]}"].split("; ")
    flags = {flag: value for flag, *value in (each.replace("X", "1").split() for each in released)}
    for flag in flags.keys() - {"--help"}:
        for short in (flag[:end] for end in range(3, len(flag))):
            if sum(each.startswith(short) for each in flags) == 1:
                assert _parse([*words, short, *flags[flag]]) == _parse([*words, flag, *flags[flag]])


def test_a_media_size_unpacks_to_its_released_fields_and_keeps_the_others():
    size = MediaSize(2, 3, frames=4, times=(0, 1, 3, 4))._replace(fps=1)._replace(list_fps=5)
    height, width, samples, frames, fps = size
    assert (height, width, samples, frames, fps) == (2, 3, 0, 4, 1)
    assert pickle.loads(pickle.dumps(size)) == size == MediaSize(*size, (0, 1, 3, 4), 5)
    assert size != MediaSize(*size) and len({size, MediaSize(*size), size._replace(times=())}) == 3
    assert MediaSize(*size) == (2, 3, 0, 4, 1)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_config_with_every_released_key_loads_and_keeps_its_values(tmp_path, architecture):
    """The stored config has an encoder of each type."""
    stored = yaml.safe_load((RELEASED / "config.yaml").read_text())
    stored["model"]["language"]["architecture"] = architecture
    (tmp_path / "stored.yaml").write_text(yaml.safe_dump(stored))
    config = load_config(tmp_path / "stored.yaml")

    def held(value, expected):
        if isinstance(expected, dict):
            return {
                key: held(value[key] if isinstance(value, dict) else getattr(value, key), x)
                for key, x in expected.items()
            }
        if isinstance(expected, list):
            return [held(*pair) for pair in zip(value, expected, strict=True)]
        return str(value) if isinstance(expected, str) else value

    assert flattened(held(config, stored)) == flattened(stored)
    (tmp_path / "again.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "again.yaml") == config
