"""Applies `a.b=1` arguments to the values from a file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mimotrain.mimo_models import EncoderSettings, LanguageSettings
from mimotrain.pretrain.config import yaml_text
from mimotrain.pretrain.config.errors import ConfigError
from mimotrain.pretrain.config.limits import DEEPEST_NESTING
from mimotrain.pretrain.config.megatron_names import megatron_hint
from mimotrain.pretrain.config.optimizer import OptimizerSettings
from mimotrain.pretrain.config.section import in_any_unit

ALTERNATIVES = (
    (*in_any_unit("train.train"), "train.train_epochs"),
    (*in_any_unit("optimizer.lr_warmup"), "optimizer.lr_warmup_fraction"),
    in_any_unit("optimizer.lr_decay"),
    in_any_unit("optimizer.lr_wsd_decay"),
    ("batch.micro_batch_size", "batch.micro_batch_tokens"),
)

_CHOSEN_BY_THE_USER = {"frozen", "projector", "hidden_dropout", "attention_dropout", "pad_to_square", "feature_layer"}
_CHOSEN_BY_THE_USER |= {"processor", "video_processor", "lora"}
_FROM_THE_MODEL = {*LanguageSettings.model_fields, *EncoderSettings.model_fields} - _CHOSEN_BY_THE_USER


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Returns the values of `KEY=VALUE` arguments by dotted key. Of two for one key, the later wins."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.removeprefix("--").partition("=")
        if not equals or not all(key.split(".")):
            hint = megatron_hint(key)
            if not hint and argument.startswith("-"):
                hint = " --help lists the command's options."
            raise ConfigError(f"{argument!r} is not an override. Write KEY=VALUE, as in optimizer.lr=1e-3.{hint}")
        if key.count(".") + key.count("[") >= DEEPEST_NESTING:
            raise ConfigError(f"the override {key:.40}... is nested more than {DEEPEST_NESTING} deep.")
        overrides.pop(key, None)
        # Only these need a parser. Other text is taken whole, so that a path may hold `#`, `*` or `: `.
        if text.startswith(("[", "{", '"', "'")):
            overrides[key] = yaml_text.parse(text, f"the override of {key}")
        else:
            overrides[key] = None if text in yaml_text.NULLS else text
    return overrides


def apply_overrides(tree: DictConfig, overrides: Mapping[str, Any]) -> None:
    """Sets the overrides in `tree`, after removing the keys that they displace."""
    for key in list(_displaced(tree, overrides)):
        section, _, name = key.rpartition(".")
        if isinstance(parent := OmegaConf.select(tree, section), DictConfig) and name in parent:
            del parent[name]
    for key, value in overrides.items():
        try:
            OmegaConf.update(tree, key, value, merge=False)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{key} cannot be set: {str(error).splitlines()[0]}.") from None


def _displaced(tree: DictConfig, overrides: Mapping[str, Any]) -> Iterator[str]:
    """Yields the file's keys that the overrides contradict, or leave with nothing to do."""
    for keys in ALTERNATIVES:
        if any(overrides.get(key) is not None for key in keys):
            yield from keys
    if overrides.get("batch.step_batch_size_schedule") is not None:
        yield from ("batch.global_batch_size", "batch.rampup_batch_size")
    elif any(overrides.get(f"batch.{name}") is not None for name in ("global_batch_size", "rampup_batch_size")):
        yield from ("batch.step_batch_size_schedule", "batch.schedule_unit")
    for key in overrides:
        module, _, name = key.rpartition(".")
        if name == "from_pretrained" and overrides[key]:
            for section in ("model.language", "model.encoders.image") if module == "model" else (module,):
                yield from (f"{section}.{name}" for name in _FROM_THE_MODEL)
        if name == "frozen" and str(overrides[key]).lower() == "true":
            yield from (f"{module}.hidden_dropout", f"{module}.attention_dropout")
    if any(key.startswith("model.language.lora") and value is not None for key, value in overrides.items()):
        yield "model.language.frozen"
    if style := overrides.get("optimizer.lr_decay_style"):
        yield from (f"optimizer.{name}" for name in OptimizerSettings.unused_by(style))
    # A recipe's held-out part says nothing about a model trained on other data.
    own_data = "data.train" in overrides and not _is_builtin(overrides["data.train"])
    unrelated = own_data and _is_builtin(OmegaConf.select(tree, "data.valid"))
    if overrides.get("data.valid") is None and (unrelated or "data.valid" in overrides):
        yield from ("data.valid", "train.eval_interval")


def _is_builtin(source: object) -> bool:
    return isinstance(source, str) and source.startswith("builtin:")
