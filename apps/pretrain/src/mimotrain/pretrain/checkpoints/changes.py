"""Which settings may differ from those that a checkpoint was written with."""

from collections.abc import Iterable

from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config, ConfigError, differences

# Keys of `model` that shape neither the weights nor the optimizer's state.
_FREE_IN_MODEL = (
    "hidden_dropout",
    "attention_dropout",
    "moe_aux_loss_coeff",
    "make_vocab_size_divisible_by",
    "from_pretrained",
    "max_position_embeddings",
)
_FIXED_FOR_A_RUN = ("model.", "tokenizer", "seed", "data.seq_length", "checkpoint.pretrained_")


def resumed_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Returns a line for each setting that the resumed run changes. Raises if one of them must stay fixed."""
    changed = _differences(checkpoint.manifest.config, config)
    changed.pop("output_dir", None)
    fixed = [key for key in changed if key.startswith(_FIXED_FOR_A_RUN) and not key.endswith(_FREE_IN_MODEL)]
    if fixed:
        raise ConfigError(
            f"{checkpoint.path} cannot be resumed with {_listed(changed, fixed)}.\n"
            "Set another output_dir for a new run. checkpoint.pretrained_checkpoint starts one from these weights."
        )
    return [_listed(changed, [key]) for key in changed]


def pretrained_modules(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Returns the modules to take from another run's checkpoint. Raises unless it has them, in the same shape."""
    theirs = checkpoint.manifest.config
    names = list(config.checkpoint.pretrained_modules or ("language", *config.model.encoders))
    for name in names:
        if name != "language" and name not in theirs.model.encoders:
            has = ",".join(n for n in names if n == "language" or n in theirs.model.encoders)
            raise ConfigError(
                f"checkpoint.pretrained_checkpoint {checkpoint.path} has no module {name}.\n"
                f"To take the others and leave that one as it is described, set checkpoint.pretrained_modules=[{has}]."
            )
    prefixes = [f"model.encoders.{name}." for name in names]
    prefixes += ["model.language.", "tokenizer"] if "language" in names else ["model.language.hidden_size"]
    changed = _differences(theirs, config)
    changed = {key: values for key, values in changed.items() if "processor." not in key}  # They shape no weight.
    if not theirs.model.language.lora:  # New adapters start beside its weights.
        changed = {key: values for key, values in changed.items() if not key.startswith("model.language.lora")}
    free = (*_FREE_IN_MODEL, "frozen", "init_method_std", "pad_to_square")
    if fixed := [key for key in changed if key.startswith(tuple(prefixes)) and not key.endswith(free)]:
        raise ConfigError(f"checkpoint.pretrained_checkpoint {checkpoint.path} does not fit {_listed(changed, fixed)}.")
    return names


def _differences(before: Config, after: Config) -> dict[str, tuple[object, object]]:
    """Returns the keys that differ. A class of the user's that has only moved to another file does not."""
    old, new = before.model.user_classes, after.model.user_classes
    moved = {key for key in old.keys() & new.keys() if old[key].rpartition(":")[2] == new[key].rpartition(":")[2]}
    return {key: values for key, values in differences(before, after).items() if key not in moved}


def _listed(changed: dict[str, tuple[object, object]], keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={changed[key][1]} (was {changed[key][0]})" for key in keys)
