"""Checks that a resumed run minimises what it was trained to."""

from collections.abc import Mapping

from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.runtime.frozen import Teacher
from mimotrain.pretrain.runtime.step_identity import ObjectiveIdentity
from mimotrain.pretrain.terminal import is_first_rank, warn


def resume_objective(manifest: Manifest, config: Config, now: ObjectiveIdentity) -> list[str]:
    """Returns warnings. Raises if the run's forward step has been left out, unless that is allowed."""
    if (before := manifest.objective) is None:
        return []
    same_name = before.name == now.name
    if before.code == now.code and (before.code or same_name):
        return [] if before.values == now.values else [f"warning: {now} has other values than it was trained with."]
    if same_name and before.python != now.python:
        return [f"warning: {now} was trained under Python {before.python}, so an edit of it would not be noticed."]
    is_nameless = now.name.endswith("<lambda>")
    if same_name and not is_nameless:
        return [f"warning: {now} has been edited since step {manifest.progress.step}, or code that it calls has."]

    other = "another lambda, or an edit of it" if same_name else str(now)
    # A program that passes a step has chosen it, as one does that trains in phases.
    if now.code or config.checkpoint.allow_other_objective:
        return [f"warning: the run was trained with {before}, and goes on with {other}."]
    raise ConfigError(
        f"{config.output_dir} was trained with {before}, and would go on with {other}.\n"
        "To resume it as it was, pass that step to pretrain(). To go on all the same, set "
        "checkpoint.allow_other_objective=true."
    )


def check_same_teachers(manifest: Manifest, config: Config, now: Mapping[str, Teacher], *, training: bool) -> None:
    """Raises if training would go on with a frozen model that computes something else, unless that is allowed."""
    for name, teacher in now.items():
        if (before := manifest.teachers.get(name)) and before.digest != teacher.digest:
            was = "it has changed since" if before.origin == teacher.origin else f"that was {before.origin}"
            problem = f"{teacher.origin} is not the {name!r} model that the run was trained with: {was}."
            if training and not config.checkpoint.allow_other_objective:
                raise ConfigError(
                    f"{problem}\nName that model, or for a run that has trained on, its checkpoint of that time. "
                    "To go on all the same, set checkpoint.allow_other_objective=true."
                )
            if is_first_rank():
                warn(problem)
