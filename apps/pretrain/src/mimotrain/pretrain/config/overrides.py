"""Applies `a.b=1` arguments to the values from a file, and drops the file's keys that they displace."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from mimotrain.mimo_models import EncoderSettings, LanguageSettings, ModelError, is_at_hand, module_sources
from mimotrain.pretrain.config import yaml_text
from mimotrain.pretrain.config.errors import ConfigError
from mimotrain.pretrain.config.free_form import typed
from mimotrain.pretrain.config.limits import DEEPEST_NESTING
from mimotrain.pretrain.config.optimizer import LENGTHS, OptimizerSettings
from mimotrain.pretrain.config.other_trainers import megatron_hint, other_trainers_hint
from mimotrain.pretrain.config.roles import USERS_CHOICE, Role, declared_role
from mimotrain.pretrain.config.section import in_any_unit

ALTERNATIVES = (
    (*in_any_unit("train.train"), "train.train_epochs"),
    ("batch.micro_batch_size", "batch.micro_batch_tokens"),
)
_JINJA_OPENINGS = ("{{", "{%", "{#")
_TOWER = "model.encoders.image"
_WHOLE_MODEL = ("model.language", _TOWER)
_MODULE = re.compile(r"model\.(language|encoders\.[^.]+)")
_LORA = re.compile(rf"({_MODULE.pattern})\.lora\b")
type _Kind = type[LanguageSettings | EncoderSettings]


def parse_overrides(arguments: Iterable[str]) -> dict[str, object]:
    """Returns the values of `KEY=VALUE` arguments by dotted key. Of two for one key, the later wins."""
    overrides: dict[str, object] = {}
    for argument in arguments:
        key, equals, text = argument.removeprefix("--").partition("=")
        if not equals or not all(key.split(".")):
            hint = other_trainers_hint(tuple(key.split("."))) or megatron_hint(key)
            if not hint and argument.startswith("-"):
                hint = " --help lists the command's options."
            raise ConfigError(f"{argument!r} is not an override. Write KEY=VALUE, as in optimizer.lr=1e-3.{hint}")
        if key.count(".") + key.count("[") >= DEEPEST_NESTING:
            raise ConfigError(f"the override {key:.40}... is nested more than {DEEPEST_NESTING} deep.")
        overrides.pop(key, None)
        # Only these need a parser. Other text is taken whole, so that a path may hold `#`, `*` or `: `.
        if text.startswith(("[", "{", '"', "'")) and not text.startswith(_JINJA_OPENINGS):
            overrides[key] = yaml_text.parse(text, f"the override of {key}")
        else:
            overrides[key] = None if text in yaml_text.NULLS else text
    return overrides


def apply_overrides(tree: DictConfig, overrides: Mapping[str, object], folder: Path) -> None:
    """Sets the overrides in `tree`, which is from a file in `folder`, after removing the keys that they displace."""
    for key in list(_displaced(tree, overrides, folder)):
        section, _, name = key.rpartition(".")
        if isinstance(parent := OmegaConf.select(tree, section), DictConfig) and name in parent:
            del parent[name]
    for key, value in overrides.items():
        try:
            OmegaConf.update(tree, key, value, merge=False)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{key} cannot be set: {str(error).splitlines()[0]}.") from None
    if any(key in overrides and overrides[key] is None for key in ("model.encoders", "model.encoders.image")):
        _keep_language_model_alone(tree, Path() if "model.from_pretrained" in overrides else folder)


def _keep_language_model_alone(tree: DictConfig, folder: Path) -> None:
    """Moves `model.from_pretrained` to the language model, since it would bring back the tower that was removed."""
    source = OmegaConf.select(tree, "model.from_pretrained")
    if not source or OmegaConf.select(tree, _TOWER) is not None:
        return
    place = _beside(str(source), folder)
    may_read = is_at_hand(place) or not OmegaConf.select(tree, "model.language.num_layers")  # Sizes spare a download.
    if OmegaConf.select(tree, "model.encoders") and may_read and _separate_modules(place):
        return  # A joined model loses only the encoders that are null.
    OmegaConf.update(tree, "model.from_pretrained", None)
    if not OmegaConf.select(tree, "model.language.from_pretrained"):
        OmegaConf.update(tree, "model.language.from_pretrained", source)


def _displaced(tree: DictConfig, overrides: Mapping[str, object], folder: Path) -> Iterator[str]:
    """Yields the file's keys that the overrides contradict, or leave with nothing to do."""
    for keys in ALTERNATIVES:
        if any(overrides.get(key) is not None for key in keys):
            yield from keys
    if overrides.get("batch.step_batch_size_schedule") is not None:
        yield from ("batch.global_batch_size", "batch.rampup_batch_size")
    elif any(overrides.get(f"batch.{name}") is not None for name in ("global_batch_size", "rampup_batch_size")):
        yield from ("batch.step_batch_size_schedule", "batch.schedule_unit")
    if source := overrides.get("model.from_pretrained"):
        for module in (modules := _separate_modules(str(source)) or _WHOLE_MODEL):
            yield from _old_model(tree, module, folder)
        if _TOWER not in modules and _has_tower_of_whole_model(tree, overrides, folder):  # It would be left random.
            yield from (_TOWER, "parallel.encoders.image", "optimizer.modules.image")
    if overrides.get("model.from_pretrained") or overrides.get("model.language.from_pretrained"):
        yield from _old_tokenizer(tree, folder)
        if OmegaConf.select(tree, "model.language.init_method_std") and _is_not_native(
            overrides
        ):  # It refuses the key, which a stored native run may have.
            yield "model.language.init_method_std"
    for key, value in overrides.items():
        module, _, name = key.rpartition(".")
        if name == "from_pretrained" and value and _MODULE.fullmatch(module):
            yield from _old_model(tree, module, folder)
        if name == "frozen" and str(value).lower() == "true" and _MODULE.fullmatch(module):
            yield from (f"{module}.{idle}" for idle in ("hidden_dropout", "attention_dropout", "lora"))
        if (adapted := _LORA.match(key)) and value is not None:
            yield f"{adapted[1]}.frozen"
        if module == "model.encoders" and value is None:
            yield from (f"parallel.encoders.{name}", f"optimizer.modules.{name}")
    if str(overrides.get("checkpoint.save")).lower() == "false":
        unused = "save_interval", "save_interval_in_mins", "async_save", "save_optimizer", "keep_last"
        yield from (f"checkpoint.{name}" for name in unused)
    yield from _old_schedules(tree, overrides)
    yield from _old_held_out(tree, overrides)


def _old_held_out(tree: DictConfig, overrides: Mapping[str, object]) -> Iterator[str]:
    """Yields the keys of held-out data that the overrides replace, and those that need some if none is left."""
    if overrides.get("data.valid_fraction") is not None:
        yield "data.valid"
        return
    if overrides.get("data.valid") is not None or any(key.startswith("data.valid.") for key in overrides):
        yield "data.valid_fraction"
        return
    origins = {"data.valid", "data.valid_fraction"}
    removed = origins & overrides.keys()
    # A recipe's held-out part says nothing about a model trained on other data.
    own_data = "data.train" in overrides and not _is_builtin(overrides["data.train"])
    if own_data and _is_builtin(OmegaConf.select(tree, "data.valid")):
        removed.add("data.valid")
    yield from removed
    if removed and not any(OmegaConf.select(tree, key) for key in origins - removed):
        yield from ("train.eval_interval", "data.max_valid_samples")


def _old_schedules(tree: DictConfig, overrides: Mapping[str, object]) -> Iterator[str]:
    """Yields the keys of `optimizer`, or of one of its modules, that a new length, curve or type leaves idle."""
    if overrides.get("optimizer.type") == "adamw":
        yield "optimizer.muon_momentum"
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        if section.partition(".")[0] != "optimizer" or value is None:
            continue
        yield from (f"{section}.{other}" for keys in LENGTHS if name in keys for other in keys)
        if name == "lr_decay_style":
            for each in (section, *_following_modules(tree, section, overrides)):
                yield from (f"{each}.{other}" for other in OptimizerSettings.unused_by(value))


def _following_modules(tree: DictConfig, section: str, overrides: Mapping[str, object]) -> Iterator[str]:
    """Yields the sections of the file's modules that take their curve from `section`."""
    modules = OmegaConf.select(tree, f"{section}.modules")
    for name in modules if isinstance(modules, DictConfig) else ():
        key = f"{section}.modules.{name!s}.lr_decay_style"
        if overrides.get(key, OmegaConf.select(tree, key)) is None:
            yield key.rpartition(".")[0]


def _is_not_native(overrides: Mapping[str, object]) -> bool:
    """Tells whether the overrides name a pretrained language model that runs as transformers' own module."""
    source = os.path.expanduser(
        str(overrides.get("model.language.from_pretrained") or overrides["model.from_pretrained"])
    )
    values = {"from_pretrained": source, "architecture": overrides.get("model.language.architecture")}
    try:
        language = LanguageSettings.model_validate({key: value for key, value in values.items() if value})
    except ValueError:  # It is raised again when the config is checked.
        return False
    return bool(language.family.whole_because)


def _separate_modules(source: str) -> list[str]:
    """Returns the keys of the modules of a joined model or a text model, and none for a whole model."""
    try:
        names = module_sources(os.path.expanduser(source)) or {}
    except ModelError:  # It is raised again when the config is checked.
        return []
    return ["model.language" if name == "language" else f"model.encoders.{name}" for name in names]


def _has_tower_of_whole_model(tree: DictConfig, overrides: Mapping[str, object], folder: Path) -> bool:
    """Tells whether the encoder `image` has no other source than the file's `model.from_pretrained`."""
    source, key = OmegaConf.select(tree, "model.from_pretrained"), f"{_TOWER}.from_pretrained"
    if not source or OmegaConf.select(tree, key) or overrides.get(key):
        return False
    source = _beside(str(source), folder)
    return not is_at_hand(source) or _TOWER in (_separate_modules(source) or _WHOLE_MODEL)


def _beside(source: str, folder: Path) -> str:
    """Returns a model's folder beside the file, if there is one, or else its name."""
    path = folder / os.path.expanduser(source)
    return str(path) if path.is_dir() else source


def _old_tokenizer(tree: DictConfig, folder: Path) -> Iterator[str]:
    """Yields `tokenizer` if it only repeats the default, as it does in a run's config.yaml."""
    own = OmegaConf.select(tree, "model.language.from_pretrained", default="")
    # A config that spells out a null source also spells out the tokenizer that goes with none.
    default = own or OmegaConf.select(tree, "model.from_pretrained") or ("bytes" if own is None else None)
    if default and folder / str(OmegaConf.select(tree, "tokenizer")) == folder / str(default):
        yield "tokenizer"


def _old_model(tree: DictConfig, module: str, folder: Path) -> Iterator[str]:
    """Yields the keys of a module that stand for the model that the file names, or spells out."""
    if not isinstance(section := OmegaConf.select(tree, module), DictConfig):
        return
    kind: _Kind = LanguageSettings if module == "model.language" else EncoderSettings
    values = cast(dict[str, object], typed(OmegaConf.to_container(section), kind))
    source = values.get("from_pretrained")
    if not source and module in _WHOLE_MODEL:
        source = OmegaConf.select(tree, "model.from_pretrained")
    repeated = _repeated_keys(kind, values, source, folder)
    for name, field in kind.model_fields.items():
        role = declared_role(field)
        if name == "from_pretrained" or values.get(name) is None:
            yield f"{module}.{name}"
        elif role not in (Role.SHAPE, Role.FUNCTION) and name != "max_position_embeddings":
            continue
        elif repeated is not None:
            if name in repeated:
                yield f"{module}.{name}"
        # With no source to compare, a file that spells out the sizes is taken to spell out the rest of that model too.
        elif USERS_CHOICE not in field.metadata and (role is Role.SHAPE or "num_layers" in values):
            yield f"{module}.{name}"


def _repeated_keys(kind: _Kind, values: Mapping[str, object], source: object, folder: Path) -> set[str] | None:
    """Returns the keys that say no more than the source does, or None if it cannot be read without a download."""
    if not (source and isinstance(source, str)):
        return None
    if not is_at_hand(source := _beside(source, folder)):
        return None
    try:
        stated, alone = kind.read_pretrained(source), kind.model_validate({"from_pretrained": source})
        # Without its sizes, a section is completed from its source.
        optional = {name: value for name, value in values.items() if name != "num_layers"}
        ours = kind.model_validate(optional | {"from_pretrained": source})
    except ValueError:  # It may be what the overrides are there to mend.
        return None
    theirs = (name for name, field in kind.model_fields.items() if name in stated or USERS_CHOICE not in field.metadata)
    return {name for name in theirs if getattr(ours, name) == getattr(alone, name)}


def _is_builtin(source: object) -> bool:
    return isinstance(source, str) and source.startswith("builtin:")
