"""The keys of a config. Each package declares its own section. A role on a section is that of all its keys."""

import difflib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, PositiveFloat, model_validator

from mimotrain.batchsize import BatchSettings
from mimotrain.data_collate import DataSettings
from mimotrain.mimo_models import ModelSettings
from mimotrain.pgroups import ParallelSettings
from mimotrain.pretrain.config.limits import check_limits
from mimotrain.pretrain.config.numerics import BitwiseSettings, VirtualLayout, check_bitwise
from mimotrain.pretrain.config.objective import ObjectiveSettings
from mimotrain.pretrain.config.optimizer import OptimizerSettings
from mimotrain.pretrain.config.roles import SetsUpRun, ShapesWeights, SteersTraining
from mimotrain.pretrain.config.section import Count, PositiveCount, Section
from mimotrain.pretrain.config.shapes import module_shapes
from mimotrain.pretrain.config.tier import check_tier


def _fields(section: object) -> dict[str, object]:
    return dict(section) if isinstance(section, dict | BaseModel) else {}


class TrainSettings(Section):
    """How long to train, and how often to report."""

    train_iters: PositiveCount | None = None
    """Length of the run in steps. Give exactly one of train_iters, train_samples, train_tokens and train_epochs."""
    train_samples: PositiveCount | None = None
    """Length of the run in samples, rounded up to a whole step."""
    train_tokens: PositiveCount | None = None
    """Length of the run in tokens, counted as samples x data.seq_length and rounded up to a whole step."""
    train_epochs: PositiveFloat | None = None
    """Length of the run as a multiple of the training samples, rounded up to a whole step."""
    eval_interval: PositiveCount | None = None
    """Steps between evaluations of the held-out data. The final step is always evaluated."""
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
        if not ((length := self.length("train")) or self.train_epochs):
            raise ValueError("give the run's length as train_iters, train_samples, train_tokens or train_epochs")
        if length and self.train_epochs:
            raise ValueError(f"train_{length[0]} and train_epochs give the same length: keep one")
        return self


class CheckpointSettings(Section):
    """When to save, and which weights to start from."""

    save: SteersTraining[bool] = True
    """Write checkpoints: at the intervals, and whenever the run stops."""
    save_interval: SteersTraining[PositiveCount | None] = None
    """Steps between checkpoints."""
    save_interval_in_mins: SteersTraining[PositiveFloat | None] = 30
    """The longest time without a checkpoint, or null for no limit. The next checkpoint replaces one saved for this
    reason, unless keep_last is set and save_interval is not."""
    save_optimizer: SteersTraining[bool] = True
    """Store the optimizer's state. Without it, a checkpoint serves for export, evaluation and new stages, but cannot be
    resumed."""
    async_save: SteersTraining[bool] = True
    """Write checkpoints while training goes on, from a copy in host memory."""
    keep_last: SteersTraining[PositiveCount | None] = None
    """How many checkpoints to keep. Default: all."""
    pretrained_checkpoint: SetsUpRun[Annotated[str, Field(min_length=1)] | None] = None
    """Another run's output_dir, or one of its checkpoints, whose weights a new run starts from."""
    pretrained_modules: SetsUpRun[Annotated[tuple[str, ...], Field(min_length=1)] | None] = None
    """The modules to take from pretrained_checkpoint. Default: all, and it must have them."""
    allow_other_data: SteersTraining[bool] = False
    """Resume even if data.train does not give the samples that the run was trained on."""
    allow_other_objective: SteersTraining[bool] = False
    """Resume without the forward step that the run was trained with, or with another teacher."""

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if not self.save and (self.save_interval or self.keep_last):
            raise ValueError("save_interval and keep_last do nothing when save is false. Remove them")
        if not self.save and (self.save_interval_in_mins not in (30, None) or not self.async_save):
            raise ValueError("save_interval_in_mins and async_save do nothing when save is false. Remove them")
        if not self.save and not self.save_optimizer:
            raise ValueError("save_optimizer does nothing when save is false. Remove it")
        if self.pretrained_modules and not self.pretrained_checkpoint:
            raise ValueError("pretrained_modules does nothing without pretrained_checkpoint")
        return self


class PerformanceSettings(Section):
    """Speed settings that leave the results as they are."""

    feature_cache: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    """A folder in which frozen encoders keep their features, for later epochs and other runs."""
    transformer_engine: bool | None = None
    """Transformer Engine's linear layers in the language model, in place of ours. They need a GPU. Default: off."""
    compile: bool | None = None
    """Fuse elementwise work with torch.compile. On a CPU, this needs a C++ compiler. Default: on a GPU,
    unless numerics is bitwise."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak rate, against which `mfu` is logged. Default: the data sheet's, for common GPUs in bf16."""
    profile_steps: tuple[PositiveCount, ...] = ()
    """Steps to run under torch.profiler, as in [5, 6]. Each gets a trace and a table of its top kernels, in
    output_dir/profile."""


class WandbSettings(Section):
    """Where in Weights & Biases to log."""

    project: Annotated[str, Field(min_length=1)]
    """The project that holds the run."""
    entity: str | None = None
    """The team or user. Default: your account's."""
    name: str | None = None
    """The run's name. Default: the last part of output_dir."""
    mode: Literal["online", "offline"] | None = None
    """offline keeps the logs in output_dir, for `wandb sync`. Default: as WANDB_MODE says, or else online."""


class Config(Section):
    """Everything that describes a run."""

    output_dir: SteersTraining[Annotated[Path, AfterValidator(Path.expanduser)]]
    """The folder for the run's outputs, relative to the working directory."""
    seed: SetsUpRun[Annotated[int, Field(ge=0, lt=2**32)]] = 0
    """Decides the initial weights, the sample order and dropout."""
    precision: SteersTraining[Literal["auto", "fp32", "bf16"]] = "auto"
    """auto is fp32 on a CPU and bf16 on a GPU."""
    numerics: SteersTraining[Literal["fast", "bitwise"]] = "fast"
    """bitwise gives the same weights, to the last bit, in every layout and with any micro-batch size."""
    bitwise: SteersTraining[BitwiseSettings] = BitwiseSettings()
    """What decides the last bits under numerics: bitwise."""
    tokenizer: ShapesWeights[Annotated[str, Field(min_length=1)]] = "bytes"
    """bytes, which is built in, or a Hugging Face name or folder. Default: a pretrained language model's own."""
    model: ModelSettings
    """The language model and its encoders."""
    data: DataSettings
    """What to train and evaluate on."""
    objective: SetsUpRun[ObjectiveSettings] = ObjectiveSettings()
    """What the model learns to do."""
    batch: SteersTraining[BatchSettings]
    """How many samples a step takes."""
    train: SteersTraining[TrainSettings]
    """How long to train, and how often to report."""
    optimizer: OptimizerSettings
    """The optimizer and its learning-rate schedule."""
    parallel: SteersTraining[ParallelSettings] = ParallelSettings()
    """How the ranks share the work."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """When to save, and which weights to start from."""
    performance: SteersTraining[PerformanceSettings] = PerformanceSettings()
    """Speed settings that leave the results as they are."""
    wandb: SteersTraining[WandbSettings | None] = None
    """Also log to Weights & Biases, which needs the extra mimotrain[wandb]."""

    @property
    def is_bitwise(self) -> bool:
        return self.numerics == "bitwise"

    @property
    def asked_virtual_layout(self) -> VirtualLayout:
        """What the `bitwise` keys ask for, whatever the layout needs."""
        return VirtualLayout.of(self.bitwise, module_shapes(self.model), self.data.seq_length)

    @property
    def virtual_layout(self) -> VirtualLayout:
        """What a bitwise run computes in this layout."""
        raised = self.bitwise.model_copy(update=self.asked_virtual_layout.needs(self.parallel))
        return VirtualLayout.of(raised, module_shapes(self.model), self.data.seq_length)

    @property
    def effective_batch(self) -> BatchSettings:
        """The batch section as it takes effect. Under bitwise numerics, a micro-batch is one unit."""
        if not self.is_bitwise:
            return self.batch
        tokens = self.asked_virtual_layout.unit_tokens
        return self.batch.model_copy(update={"micro_batch_size": None, "micro_batch_tokens": tokens})

    @model_validator(mode="before")
    @classmethod
    def _check_limits_and_fill_tokenizer(cls, values: object) -> object:
        check_limits(values)
        if not isinstance(values, dict) or values.get("tokenizer") is not None:
            return values
        model = _fields(values.get("model"))
        source = _fields(model.get("language")).get("from_pretrained") or model.get("from_pretrained")
        return values | {"tokenizer": source or "bytes"}

    @model_validator(mode="after")
    def _check_modules(self) -> Self:
        encoders = list(self.model.encoders)
        for key, names, known in [
            ("parallel.encoders", list(self.parallel.encoders), encoders),
            ("optimizer.modules", list(self.optimizer.modules), ["language", *encoders]),
            ("checkpoint.pretrained_modules", list(self.checkpoint.pretrained_modules or ()), ["language", *encoders]),
        ]:
            if unknown := sorted(set(names) - set(known)):
                close = difflib.get_close_matches(unknown[0], known, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known) or 'none'}."
                raise ValueError(f"{key}.{unknown[0]} names no module of the model. {hint}")
        for name, layout in self.parallel.encoders.items():
            if (layout.tp > 1 or layout.pp > 1) and not self.model.split_sizes(name):
                axis = "tp" if layout.tp > 1 else "pp"
                why = f"type {self.model.encoders[name].type}, which each rank holds whole"
                raise ValueError(f"parallel.encoders.{name}.{axis} does not work with {why}. Use dp")
        return self

    @model_validator(mode="after")
    def _check_tier(self) -> Self:
        check_tier(self.model, self.parallel, self.bitwise, self.performance.model_dump())
        return self

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.train.eval_interval and not self.data.held_out_from:
            raise ValueError("train.eval_interval has nothing to evaluate. Set data.valid or data.valid_fraction")
        if self.objective.type == "dpo" and self.parallel.data_parallel == "megatron_fsdp":
            raise ValueError("megatron_fsdp cannot run dpo's reference. Use parallel.data_parallel=torch_fsdp2")
        if self.objective.type == "distill" and (why := self.model.language.family.whole_because):
            raise ValueError(f"objective.type distill needs a student of a native family, and not {why}")
        if self.parallel.overlap_param_gather and self.model.language.frozen and not self.parallel.uses_fsdp:
            raise ValueError("parallel.overlap_param_gather does nothing, because language is frozen. Remove it")
        return self

    @model_validator(mode="after")
    def _check_performance_and_numerics(self) -> Self:
        settings = self.performance
        if self.parallel.uses_fsdp and (settings.feature_cache or settings.transformer_engine):
            key = "feature_cache" if settings.feature_cache else "transformer_engine"
            raise ValueError(f"performance.{key} does not work with FSDP. Use distributed_optimizer")
        if settings.feature_cache:
            if not (frozen := [name for name, encoder in self.model.encoders.items() if encoder.frozen]):
                raise ValueError("performance.feature_cache does nothing without a frozen encoder. Remove it")
            for name in frozen:
                if name in self.parallel.encoders and self.parallel.encoders[name].pp > 1:
                    raise ValueError(f"performance.feature_cache needs parallel.encoders.{name}.pp=1")
        if self.is_bitwise:
            check_bitwise(self.parallel, self.batch, self.performance.model_dump())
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
            if frozen and not projector_learns and (keys := rates.model_dump(exclude_none=True)):
                key = f"optimizer.modules.{name}.{min(keys)}"
                raise ValueError(f"{key} does nothing, because {name} is frozen. Remove it")
        return self
