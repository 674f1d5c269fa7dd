"""The keys of a config. Each package declares its own section; the rest are here."""

import difflib
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from mimotrain.batchsize import BatchSettings
from mimotrain.data_collate.settings import DataSettings
from mimotrain.mimo_models.settings import ModelSettings
from mimotrain.pgroups.settings import ParallelSettings

UNITS = ("iters", "samples", "tokens")


def in_any_unit(stem: str) -> tuple[str, ...]:
    """The keys that give one length in different units, of which a config takes one."""
    return tuple(f"{stem}_{unit}" for unit in UNITS)


def _scientific(value: object) -> object:
    # Through Decimal, because a float would round a large count.
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        return Decimal(value)
    return value


def _fields(section: Any) -> dict[str, Any]:
    return dict(section) if isinstance(section, dict | BaseModel) else {}


Count = Annotated[int, Field(ge=0), BeforeValidator(_scientific)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(_scientific)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def length(self, stem: str) -> tuple[str, int] | None:
        """The unit and amount of `STEM_iters`, `STEM_samples` or `STEM_tokens`, whichever is set."""
        given = [(unit, amount) for unit in UNITS if (amount := getattr(self, f"{stem}_{unit}")) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(f'{stem}_{unit}' for unit, _ in given)} give the same length: keep one")
        return given[0] if given else None


class TrainSettings(_Settings):
    """How long to train, and how often to report."""

    train_iters: PositiveCount | None = None
    """Length of the run in steps. Give exactly one of train_iters, train_samples and train_tokens."""
    train_samples: PositiveCount | None = None
    """Length of the run in samples, rounded up to a whole step."""
    train_tokens: PositiveCount | None = None
    """Length of the run in tokens, counted as samples x data.seq_length and rounded up to a whole step."""
    eval_interval: PositiveCount | None = None
    """Steps between evaluations of data.valid. The final step is always evaluated."""
    log_interval: PositiveCount = 1
    """Steps between training lines. The last step is always logged."""
    exit_interval: PositiveCount | None = None
    """Save and stop at every multiple of this step."""
    exit_duration_in_mins: PositiveFloat | None = None
    """Save and stop after the first step that ends this long after the start."""
    loss_spike_factor: Annotated[float, Field(gt=1)] | None = None
    """A step is bad if its loss is over this many times the median of the last 20. NaN and Inf always are."""
    rerun_bad_steps: bool = False
    """Run a bad step again on the same data, and go on if it is then sound: the fault was transient."""
    skip_bad_steps: Count = 0
    """How many bad steps in a row may pass without an update. One more stops the run."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.length("train") is None:
            raise ValueError("give the run's length as train_iters, train_samples or train_tokens")
        return self


class CheckpointSettings(_Settings):
    """When to save, and which weights to start from."""

    save: bool = True
    """Write checkpoints: at every save_interval, and whenever the run stops cleanly."""
    save_interval: PositiveCount | None = None
    """Steps between checkpoints."""
    keep_last: PositiveCount | None = None
    """How many checkpoints to keep. Default: all."""
    pretrained_checkpoint: Annotated[str, Field(min_length=1)] | None = None
    """Another run's output_dir, or one of its checkpoints, whose weights a new run starts from."""
    pretrained_modules: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The modules to take from pretrained_checkpoint. Default: all, and it must have them."""

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if not self.save and (self.save_interval or self.keep_last):
            raise ValueError("save_interval and keep_last do nothing when save is false. Remove them")
        if self.pretrained_modules and not self.pretrained_checkpoint:
            raise ValueError("pretrained_modules does nothing without pretrained_checkpoint")
        return self


class PerformanceSettings(_Settings):
    """Speed settings that leave the results as they are."""

    feature_cache: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    """A folder in which frozen encoders keep their features, for later epochs and other runs."""
    transformer_engine: bool | None = None
    """Transformer Engine's linear layers, which need a GPU. Default: wherever they are installed and can be used."""
    compile: bool = False
    """Fuse the language model's norms and activations with torch.compile. On a CPU, this needs a C++ compiler."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak rate, against which `mfu` is logged. Default: the data sheet's, for common GPUs in bf16."""


class WandbSettings(_Settings):
    """Where in Weights & Biases to log."""

    project: Annotated[str, Field(min_length=1)]
    """The project that holds the run."""
    entity: str | None = None
    """The team or user. Default: your account's."""
    name: str | None = None
    """The run's name. Default: the last part of output_dir."""
    mode: Literal["online", "offline"] | None = None
    """offline keeps the logs in output_dir, for `wandb sync`. Default: as WANDB_MODE says, or else online."""


class ModuleRates(_Settings):
    """A module's own peak learning rates. They follow the same schedule, with min_lr in the same proportion."""

    lr: NonNegativeFloat | None = None
    """For the module, and for its projector unless projector_lr is set. Default: optimizer.lr."""
    projector_lr: NonNegativeFloat | None = None
    """For an encoder's projector."""


class OptimizerSettings(_Settings):
    """AdamW and its learning-rate schedule. Each length takes one unit: steps, samples or tokens."""

    lr: NonNegativeFloat
    """The peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    lr_warmup_iters: Count | None = None
    """Steps of linear warm-up from zero, which may outlast the run. Default: no warm-up."""
    lr_warmup_samples: Count | None = None
    """The warm-up in samples."""
    lr_warmup_tokens: Count | None = None
    """The warm-up in tokens."""
    lr_decay_iters: PositiveCount | None = None
    """The step at which the decay ends, counted from the start of the run. Default: the last."""
    lr_decay_samples: PositiveCount | None = None
    """The end of the decay in samples."""
    lr_decay_tokens: PositiveCount | None = None
    """The end of the decay in tokens."""
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "linear"
    """The curve after the warm-up. WSD holds the peak, then decays over a final stretch."""
    lr_wsd_decay_iters: PositiveCount | None = None
    """Steps in WSD's final stretch, counted back from the end of the decay."""
    lr_wsd_decay_samples: PositiveCount | None = None
    """WSD's final stretch in samples."""
    lr_wsd_decay_tokens: PositiveCount | None = None
    """WSD's final stretch in tokens."""
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    """The curve of WSD's final stretch."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm, over all modules. 0 turns clipping off."""
    adam_beta1: Beta = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: Beta = 0.999
    """Decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    modules: dict[str, ModuleRates] = {}
    """Rates of their own for some modules: language, or an encoder's name."""

    def lr_range(self, module: str | None, projector: bool = False) -> dict[str, float]:
        """The peak and final rates of a module or its projector."""
        own = self.modules.get(module or "", ModuleRates())
        peak = next(lr for lr in (own.projector_lr if projector else None, own.lr, self.lr) if lr is not None)
        return {"max_lr": peak, "min_lr": self.min_lr if peak == self.lr else self.min_lr * peak / (self.lr or 1)}

    @staticmethod
    def unused_by(style: object) -> tuple[str, ...]:
        """The keys that do nothing under an `lr_decay_style`."""
        wsd = () if style == "WSD" else (*in_any_unit("lr_wsd_decay"), "lr_wsd_decay_style")
        return (*wsd, "min_lr", *in_any_unit("lr_decay")) if style == "constant" else wsd

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        for stem in ("lr_warmup", "lr_decay", "lr_wsd_decay"):
            self.length(stem)
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr {self.min_lr:g} is above lr {self.lr:g}. Lower min_lr")
        if self.lr_decay_style == "WSD" and self.length("lr_wsd_decay") is None:
            raise ValueError(f"lr_decay_style WSD needs one of {', '.join(in_any_unit('lr_wsd_decay'))}")
        for name in self.unused_by(self.lr_decay_style):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does nothing with lr_decay_style {self.lr_decay_style}. Remove it")
        return self


class Config(_Settings):
    """Everything that describes a run."""

    output_dir: Annotated[Path, AfterValidator(Path.expanduser)]
    """The folder for the run's outputs, relative to the working directory."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the sample order and dropout."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto is fp32 on a CPU and bf16 on a GPU."""
    tokenizer: Annotated[str, Field(min_length=1)] = "bytes"
    """bytes, which is built in, or a Hugging Face name or folder. Default: a pretrained language model's own."""
    model: ModelSettings
    """The language model and its encoders."""
    data: DataSettings
    """What to train and evaluate on."""
    batch: BatchSettings
    """How many samples a step takes."""
    train: TrainSettings
    """How long to train, and how often to report."""
    optimizer: OptimizerSettings
    """AdamW and its learning-rate schedule."""
    parallel: ParallelSettings = ParallelSettings()
    """How the ranks share the work."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """When to save, and which weights to start from."""
    performance: PerformanceSettings = PerformanceSettings()
    """Speed settings that leave the results as they are."""
    wandb: WandbSettings | None = None
    """Also log to Weights & Biases, which needs the extra mimotrain[wandb]."""

    @model_validator(mode="before")
    @classmethod
    def _default_tokenizer(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("tokenizer") is not None:
            return values
        model = _fields(values.get("model"))
        source = _fields(model.get("language")).get("from_pretrained") or model.get("from_pretrained")
        return values | {"tokenizer": source or "bytes"}

    @model_validator(mode="after")
    def _check_module_names(self) -> Self:
        encoders = list(self.model.encoders)
        for key, names, known in [
            ("parallel.encoders", list(self.parallel.encoders), encoders),
            ("optimizer.modules", list(self.optimizer.modules), ["language", *encoders]),
            ("checkpoint.pretrained_modules", list(self.checkpoint.pretrained_modules or ()), ["language", *encoders]),
        ]:
            for name in sorted(set(names) - set(known)):
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known) or 'none'}."
                raise ValueError(f"{key}.{name} names no module of the model. {hint}")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.train.eval_interval and not self.data.valid:
            raise ValueError("train.eval_interval has nothing to evaluate. Set data.valid, or remove the interval")
        return self

    @model_validator(mode="after")
    def _check_performance(self) -> Self:
        settings, sharded = self.performance, "fsdp" in self.parallel.data_parallel
        if sharded and (settings.feature_cache or settings.transformer_engine):
            key = "feature_cache" if settings.feature_cache else "transformer_engine"
            raise ValueError(f"performance.{key} does not work with FSDP. Use distributed_optimizer")
        if settings.feature_cache:
            if not (frozen := [name for name, encoder in self.model.encoders.items() if encoder.frozen]):
                raise ValueError("performance.feature_cache does nothing without a frozen encoder. Remove it")
            for name in frozen:
                if name in self.parallel.encoders and self.parallel.encoders[name].pp > 1:
                    raise ValueError(f"performance.feature_cache needs parallel.encoders.{name}.pp=1")
        return self

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        for name, rates in self.optimizer.modules.items():
            encoder = self.model.encoders.get(name)
            projector_learns = bool(encoder and not encoder.projector.frozen)
            if rates.projector_lr is not None and not projector_learns:
                raise ValueError(f"optimizer.modules.{name}.projector_lr has no projector that learns. Remove it")
            frozen = (encoder or self.model.language).frozen
            if rates.lr is not None and frozen and (rates.projector_lr is not None or not projector_learns):
                raise ValueError(f"optimizer.modules.{name}.lr does nothing, because {name} is frozen. Remove it")
        return self
