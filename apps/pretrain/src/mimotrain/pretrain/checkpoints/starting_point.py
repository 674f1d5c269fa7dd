"""Where a run starts: at its own newest checkpoint, from another run's weights, or from nothing.

The settings' roles decide which of them may differ from those that the checkpoint was written with.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mimotrain.mimo_models import EncoderSettings
from mimotrain.pgroups import RankMap
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.kept_files import Sources, copies_in, has_same_tokenizer, own_copies, source_key
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.config import Config, ConfigError, Plan, differences
from mimotrain.pretrain.config.paths import exists, paths_in, with_paths
from mimotrain.pretrain.config.roles import Role, role_of

_STAGE = "checkpoint.pretrained_checkpoint"
_LORA = re.compile(r"model\.(language|encoders\.[^.]+)\.lora\b")
_LEAVES_RESULT = re.compile(
    r"(parallel|performance|wandb|checkpoint)\b|train\.(train|exit|log|eval)_|batch\.micro_"
    r"|data\.(cache_dir|\w+_workers)"
)


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that a run starts from, if there is one, and what the run takes from it."""

    checkpoint: store.Checkpoint | None = None
    modules: tuple[str, ...] = ()
    """The modules whose weights come from the checkpoint."""
    resumed: Manifest | None = None
    """The checkpoint's manifest if the run continues from it, and None if it only takes weights."""
    changes: tuple[str, ...] = ()
    """A line for each setting that differs from the checkpoint's. Of a new run's, only those that alter its outputs."""
    copies: Sources = field(default_factory=dict)
    """The checkpoint's tokenizer and processors that the run uses in place of their sources."""
    is_new_stage: bool = False
    """Whether the checkpoint is another run's."""

    @classmethod
    def of(cls, config: Config, check_content: store.ContentCheck | None = None) -> Self:
        """Finds the config's starting point, and raises if its checkpoint does not fit the config.

        Without `check_content`, only the files' sizes are checked.
        """
        if checkpoint := store.newest(config.output_dir, check_content):
            modules, changes = ("language", *config.model.encoders), resumed_changes(checkpoint, config)
            return cls(checkpoint, modules, checkpoint.manifest, changes, copies_in(checkpoint, config, modules))
        return cls.of_new_run(config, check_content)

    @classmethod
    def of_new_run(cls, config: Config, check_content: store.ContentCheck | None = None) -> Self:
        """Does what `of` does, whatever `output_dir` holds."""
        if path := config.checkpoint.pretrained_checkpoint:
            checkpoint = store.find_at(Path(path).expanduser(), "checkpoint.pretrained_checkpoint", check_content)
            modules = _pretrained_modules(checkpoint, config)
            changes, copies = _new_stage_changes(checkpoint, config, modules), own_copies(checkpoint, config, modules)
            return cls(checkpoint, modules, changes=changes, copies=copies, is_new_stage=True)
        return cls()

    def rank_map(self, config: Config, world_size: int) -> RankMap:
        """Returns the plan's rank map, and checks as much of the plan as can be without the data."""
        if not config.train.train_epochs:
            return self.plan(config, world_size).rank_map
        so_far = (self.resumed.progress.consumed_samples, self.resumed.batch_sizes) if self.resumed else (0, [])
        return Plan.layout(config, world_size, *so_far)[0]

    def plan(self, config: Config, world_size: int, epoch_samples: int | None = None) -> Plan:
        """Returns the plan from here on. Raises if the config ends before the step reached, or cannot go on from it."""
        if not self.resumed:
            return Plan.of(config, world_size, epoch_samples=epoch_samples)
        progress = self.resumed.progress
        plan = Plan.of(config, world_size, progress.consumed_samples, self.resumed.batch_sizes, epoch_samples)
        if plan.horizon.train_iters < progress.step:
            unit, amount = config.train.length("train") or ("epochs", config.train.train_epochs)
            raise ConfigError(
                f"train.train_{unit} {amount:,} ends at step {plan.horizon.train_iters:,}, but {config.output_dir} "
                f"has reached step {progress.step:,}.\nRaise it, or set another output_dir."
            )
        if plan.horizon.train_iters > progress.step and not self.resumed.config.checkpoint.save_optimizer:
            raise ConfigError(
                f"{config.output_dir} cannot be resumed from step {progress.step:,}, which was saved with "
                "checkpoint.save_optimizer=false and so lacks the optimizer's moments.\nTo go on from its weights with "
                f"a new optimizer, set another output_dir and checkpoint.pretrained_checkpoint={config.output_dir}."
            )
        return plan

    def check_finished(self, config: Config, has_other_data: bool, has_same_valid: bool) -> None:
        """Raises if the run, which has no step left, is given settings that would have led to another result."""
        other = ["other samples in data.train"] if has_other_data else []
        for line in self.changes:
            key = line.partition("=")[0]
            is_by_content = _role(key) is Role.SAMPLES or (has_same_valid and _is_within(key, "data.valid"))
            if not (is_by_content or _LEAVES_RESULT.match(key)):
                other.append(line)
        if other:
            raise ConfigError(
                f"{config.output_dir} has already finished, so nothing is done with {', '.join(other)}.\n"
                "Set another output_dir for a new run, or make this one longer. `mimotrain eval` scores other data."
            )


def resumed_changes(checkpoint: store.Checkpoint, config: Config) -> tuple[str, ...]:
    """Returns a line for each setting that the resumed run changes. Raises if one of them must stay fixed."""
    places, paths = Places.of(checkpoint), paths_in(config)
    changes = _changes(checkpoint.manifest.config, _as_stored(checkpoint, config))
    changes.pop("output_dir", None)
    if "tokenizer" in changes and has_same_tokenizer(checkpoint, config, vocabulary_only=False):
        del changes["tokenizer"]
    if _STAGE in paths and _STAGE in places.stored and not exists(places.find(_STAGE)):  # It has moved.
        changes.pop(_STAGE, None)
    if checkpoint.manifest.teachers and config.objective.teacher:  # It is known by its weights, once they are loaded.
        changes.pop("objective.teacher", None)
    window = config.model.language.sliding_window
    if checkpoint.manifest.format_version < 3 and not (window and window < config.data.seq_length):
        # Those releases read a pretrained model's window otherwise, and trained only on samples that fitted in it.
        for key in ("sliding_window", "window_attn_skip_freq"):
            changes.pop(f"model.language.{key}", None)
    # `resume_data` compares the samples themselves.
    refused = [line for key, line in changes.items() if _role(key) not in (Role.STEERING, Role.SAMPLES)]
    sources = [source_key(name) for name in config.model.encoders]
    for key in sources:
        if key in changes and key in paths and any(places.is_own(other, paths[key]) for other in sources):
            refused.append(f"{changes[key]}, which is another encoder's source")
    if refused:
        raise ConfigError(
            f"{checkpoint.path} cannot be resumed with {', '.join(refused)}.\n"
            "Set another output_dir for a new run. checkpoint.pretrained_checkpoint starts one from these weights."
        )
    return tuple(changes.values())


def _pretrained_modules(checkpoint: store.Checkpoint, config: Config) -> tuple[str, ...]:
    """Returns the modules to take from another run's checkpoint. Raises unless it has them."""
    names = config.checkpoint.pretrained_modules or ("language", *config.model.encoders)
    stored = ("language", *checkpoint.manifest.config.model.encoders)
    if missing := [name for name in names if name not in stored]:
        others = ",".join(name for name in names if name in stored)
        raise ConfigError(
            f"checkpoint.pretrained_checkpoint {checkpoint.path} has no module {missing[0]}.\n"
            f"To take the others and leave that one as it is described, set checkpoint.pretrained_modules=[{others}]."
        )
    return names


def _new_stage_changes(checkpoint: store.Checkpoint, config: Config, modules: Collection[str]) -> tuple[str, ...]:
    """Returns a line for each setting under which `modules` compute something else. Raises if their weights differ."""
    theirs = checkpoint.manifest.config
    changes = _changes(theirs, _as_stored(checkpoint, config))
    changes = {key: line for key, line in changes.items() if _concerns(key, modules)}
    if "tokenizer" in changes and has_same_tokenizer(checkpoint, config, vocabulary_only=True):
        del changes["tokenizer"]
    # Adapters that do not go on are merged, and new ones start beside the weights.
    changes = {key: line for key, line in changes.items() if not _LORA.match(key)}
    if refused := [line for key, line in changes.items() if _role(key) is Role.SHAPE]:
        raise ConfigError(f"checkpoint.pretrained_checkpoint {checkpoint.path} does not fit {', '.join(refused)}.")
    return tuple(line for key, line in changes.items() if _role(key) in (Role.FUNCTION, Role.INPUT))


def _concerns(key: str, modules: Collection[str]) -> bool:
    if key in ("model.language.hidden_size", "model.encoders"):  # Projectors end in that width, and in that order.
        return True
    if key == "tokenizer" or _is_within(key, "model.language"):
        return "language" in modules
    return any(_is_within(key, f"model.encoders.{name}") for name in modules)


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _role(key: str) -> Role | None:
    """Options declare no roles. One that is named like an encoder's setting, such as hidden_dropout, has that role."""
    option = key.rpartition(".")[2]
    if key.startswith("model.") and ".options." in key and option in EncoderSettings.model_fields:
        return role_of(option, EncoderSettings) or Role.SHAPE
    return role_of(key, Config)


def _as_stored(checkpoint: store.Checkpoint, config: Config) -> Config:
    """Returns the config with the checkpoint's spelling of each path that stands for the same thing."""
    places, stored = Places.of(checkpoint), paths_in(checkpoint.manifest.config)
    return with_paths(config, lambda key, path: stored.get(key, path) if places.is_own(key, path) else path)


def _changes(before: Config, after: Config) -> dict[str, str]:
    """Describes each key that differs, but for a user's class that has moved and a default that is spelled out."""
    old, new = before.model.user_classes, after.model.user_classes
    same = {key for key in old.keys() & new.keys() if old[key].rpartition(":")[2] == new[key].rpartition(":")[2]}
    for name in ("language", *before.model.encoders.keys() & after.model.encoders.keys()):
        section = "model.language" if name == "language" else f"model.encoders.{name}"
        derived = before.model.module(name).derived.items() & after.model.module(name).derived.items()
        same |= {f"{section}.{key}" for key, _ in derived}
    return {key: _line(key, *values) for key, values in differences(before, after).items() if key not in same}


def _line(key: str, was: object, now: object) -> str:
    if key == "model.language.transformers_config":  # It is a whole config.json.
        was, now = _own_values(was, now), _own_values(now, was)
    if str(was) == str(now):  # One is text, and the other the number that it spells.
        was, now = repr(was), repr(now)
    return f"{key}={now} (was {was})"


def _own_values(text: object, other: object) -> str | None:
    """Returns the part of one JSON object that another does not share."""
    if not (text and other):
        return "{...}" if text else None
    theirs = json.loads(str(other)).items()
    return json.dumps(dict(item for item in json.loads(str(text)).items() if item not in theirs))
