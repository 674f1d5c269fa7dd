"""Describes what users' code and scripts can rely on: names, arguments, members and flags.

At a release, `tools/uv run python tests/support/surface.py` pins them, by writing both files of tests/released/ again.
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import re
import textwrap
from pathlib import Path

from pydantic import BaseModel

from mimotrain.pretrain import Config, load_config
from mimotrain.pretrain.cli import main
from mimotrain.pretrain.config import dump_config
from mimotrain.pretrain.config.roles import section_in

RELEASED = Path(__file__).parents[1] / "released"
MODULES = [
    "batchsize",
    "data_collate",
    "mimo_models",
    "pgroups",
    "pgroups.testing",
    "pretrain",
    "pretrain.config",
    "pretrain.hooks",
    "schedules",
]


def surface():
    """Returns, for each module, class, section of a config and command, its members with their arguments."""
    found = {}
    for name in MODULES:
        module = importlib.import_module(f"mimotrain.{name}")
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        exported = {key: getattr(module, key) for key in getattr(module, "__all__", own) if is_public(key)}
        found[name] = {key: arguments(value) for key, value in exported.items()}
        found |= {f"{name}.{key}": members(value) for key, value in exported.items() if inspect.isclass(value)}
    found |= sections(load_config(RELEASED / "config.yaml"), "config")
    for command in re.findall(r"^    (\w+)", help_of(), re.MULTILINE):
        spellings = "\n".join(re.findall(r"^  (-.*?)(?:  |$)", help_of(command), re.MULTILINE))
        options = re.findall(r"(-[\w-]+)(?: (\{\S+\})|( [A-Z]\S*))?", spellings)
        found[f"mimotrain {command}"] = {
            f"{flag} {value}".strip(): None
            for flag, choices, takes_value in options
            for value in (choices.strip("{}").split(",") if choices else ["X" * bool(takes_value)])
        }
    return found


def is_public(name):
    return not name.startswith("_") or name in ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def arguments(value):
    """Returns a signature such as "a, b=, *, c=", without types or defaults. What is not called has None."""
    if not (callable(value) and (inspect.isroutine(value) or inspect.isclass(value))):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # Exceptions and typed dicts have none.
        return None
    bare = [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "")


def members(cls):
    """Returns the public methods, properties, fields and attributes that a class does not have from a library."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("mimotrain."):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                if (
                    isinstance(node, ast.Attribute)
                    and isinstance(node.ctx, ast.Store)
                    and ast.unparse(node.value) == "self"
                ):
                    names.add(node.attr)
    names -= set(dir(BaseModel)) if issubclass(cls, BaseModel) else set()
    found = {name: arguments(getattr(cls, name, None)) for name in sorted(names) if is_public(name)}
    # A program may unpack a named tuple, which therefore cannot grow.
    return found | ({f"a tuple of {len(cls._fields)}": None} if issubclass(cls, tuple) else {})


def sections(value, key):
    """Returns the members of all settings objects inside `value`, by their dotted keys."""
    found = {key: members(type(value))} if isinstance(value, BaseModel) else {}
    if isinstance(value, BaseModel | dict | tuple):
        for name, inner in enumerate(value) if isinstance(value, tuple) else dict(value).items():
            found |= sections(inner, f"{key}.{name}")
    return found


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def as_text(members):
    return "; ".join(name if found is None else f"{name}({found})" for name, found in members.items())


def section_classes(schema):
    inner = filter(None, (section_in(field.annotation) for field in schema.model_fields.values()))
    return {schema}.union(*map(section_classes, inner))


def held_classes(value):
    parts = value if isinstance(value, tuple) else dict(value).values() if isinstance(value, BaseModel | dict) else ()
    return {type(value)}.union(*map(held_classes, parts))


def write_released():
    """Spells out every key in config.yaml, and then describes the surface with that config's sections."""
    path = RELEASED / "config.yaml"
    config, heading = load_config(path), path.read_text().partition("\n")[0]
    if lacking := sorted(kind.__name__ for kind in section_classes(Config) - held_classes(config)):
        raise SystemExit(f"{path} has no section of {', '.join(lacking)}, whose keys would not be pinned. Add one.")
    path.write_text(f"{heading}\n{dump_config(config)}")
    described = {owner: as_text(found) for owner, found in surface().items() if found}
    (RELEASED / "surface.json").write_text(json.dumps(described, indent=0) + "\n")


if __name__ == "__main__":
    write_released()
