"""Describes a teacher, or another named frozen model, as a config in the student's layout. Imports no torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mimotrain.mimo_models import ModelSettings, with_module_sources
from mimotrain.pgroups import ParallelSettings
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.kept_files import with_kept_files
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.config.numerics import BitwiseSettings
from mimotrain.pretrain.config.teacher import teacher_problems
from mimotrain.pretrain.config.tier import check_tier

TEACHER = "objective.teacher"

type Values = dict[str, Any]


@dataclass(frozen=True)
class TeacherConfig:
    """The student's config with the teacher's model and tokenizer, and the checkpoint if the teacher is a run."""

    config: Config
    checkpoint: store.Checkpoint | None


@contextlib.contextmanager
def naming(key: str, source: str) -> Iterator[None]:
    """Says that an error concerns the teacher, whose settings have the same keys as the student's."""
    try:
        yield
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{key} {source} cannot be used: {cause}") from None
    except ValueError as error:
        raise ConfigError(f"{key} {source} cannot be used: {error}") from None


def objective_teacher(student: Config, source: str, *, any_layout: bool = False) -> TeacherConfig:
    """Returns the teacher that the config names. Raises unless it fits the layout, or `any_layout` will do."""
    with naming(TEACHER, source):
        teacher = teacher_config(student, source, teaches=True)
        if not any_layout:
            check_layout(teacher.config)
    return teacher


def teacher_config(
    student: Config, source: str, check_content: store.ContentCheck | None = None, *, teaches: bool
) -> TeacherConfig:
    """`source` is a pretrained model or a run. One that `teaches` must hand over its hidden states."""
    checkpoint, path = None, Path(source).expanduser()
    values: Values
    if store.folders_at(path) or (path / "metrics.jsonl").exists():
        checkpoint = store.find_at(path, "the run", check_content)
        run = with_kept_files(Places.of(checkpoint).found(checkpoint.manifest.config), checkpoint, ())
        values, tokenizer = run.model.model_dump() | {"from_pretrained": None}, run.tokenizer
    elif source.startswith(("/", ".", "~")) and not path.exists():
        raise ConfigError("it does not exist. Name its new place. To evaluate a run without it, add objective=null.")
    else:
        values = _pretrained(source, student.model)
        tokenizer = values["language"]["from_pretrained"]
    values["encoders"] = _encoders_for(student.model, values.get("encoders") or {})
    values["language"]["frozen"] = False  # A model must have something to train. It is frozen when it is built.
    model = ModelSettings.model_validate(values)
    language = model.language
    if model.remote_code and language.from_pretrained != student.model.language.from_pretrained:
        raise _unasked(f"its auto_map names {' and '.join(model.remote_code)}")
    if teaches and language.family.whole_because:
        raise ConfigError(f"distill needs a teacher of a native family, and not {language.family.whole_because}.")
    changes = {
        "model": model,
        "tokenizer": tokenizer,
        "data": student.data.model_copy(update={"chat_template": "plain"}),  # It is given tokens, and never text.
        "parallel": _without_training(student.parallel, has_experts=bool(language.num_experts)),
        "bitwise": student.virtual_layout.settings,  # Its own defaults would not follow from what the run stores.
    }
    return TeacherConfig(student.model_copy(update=changes), checkpoint)


def check_layout(teacher: Config) -> None:
    """Raises unless the teacher can be split as the student is."""
    bitwise = BitwiseSettings(max_cp=teacher.bitwise.max_cp if teacher.is_bitwise else None)
    check_tier(teacher.model, teacher.parallel, bitwise, teacher.performance.model_dump())
    if problem := next(teacher_problems(teacher.model, teacher.parallel), None):
        raise ConfigError(f"it is split like the student, and {problem}. Choose a layout that suits both.")


def _pretrained(source: str, student: ModelSettings) -> Values:
    # This only spells out an export's classes, which `_encoders_for` then replaces or refuses.
    values = with_module_sources({"from_pretrained": source}, trust_code=True)
    if values["from_pretrained"]:
        values = {"language": {"from_pretrained": source}, "encoders": {"image": {"from_pretrained": source}}}
    for name in values["encoders"].keys() & student.encoders.keys():
        options = student.encoders[name].model_dump(include={"processor", "video_processor"}, exclude_defaults=True)
        values["encoders"][name] |= options
    return values


def _encoders_for(student: ModelSettings, theirs: dict[str, Values]) -> dict[str, Values]:
    """Returns the teacher's encoders for the student's media. A class of the user's is taken from the student."""
    for name, own in student.encoders.items():
        if name not in theirs:
            raise ConfigError(
                f"the student has the encoder {name}, and it has {', '.join(theirs) or 'none'}. "
                "It needs an encoder of the same name for each of the student's."
            )
        projector = theirs[name].get("projector") or {}
        parts = {"type": (theirs[name], own.type), "projector.type": (projector, own.projector.type)}
        for key, (section, ours) in parts.items():
            _, is_class, member = (named := section.get("type", "")).rpartition(":")
            if is_class and not ours.endswith(f":{member}"):
                raise _unasked(f"model.encoders.{name}.{key} is {named}")
            if is_class:
                section["type"] = ours
    frozen = {"frozen": True, "hidden_dropout": 0, "attention_dropout": 0}  # Such a tower encodes repeated items once.
    needed = {name: values for name, values in theirs.items() if name in student.encoders}
    return {name: values if values.get("lora") else values | frozen for name, values in needed.items()}


def _unasked(what: str) -> ConfigError:
    return ConfigError(f"it has code that is not run unasked: {what}. Only code that the student has too is run.")


def _without_training(parallel: ParallelSettings, has_experts: bool) -> ParallelSettings:
    """Under either FSDP, the weights are split by torch's, from which the output layer can be had. It allows no ep."""
    is_sharded = parallel.uses_fsdp and not (has_experts and parallel.language.ep > 1)
    return parallel.model_copy(
        update={
            "data_parallel": "torch_fsdp2" if is_sharded else "ddp",
            "overlap_param_gather": False,
            "recompute_granularity": None,
            "recompute_num_layers": None,
        }
    )
