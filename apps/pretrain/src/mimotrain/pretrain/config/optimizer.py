"""The `optimizer` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from mimotrain.pretrain.config.roles import SetsUpRun, SteersTraining
from mimotrain.pretrain.config.section import Count, PositiveCount, Section, in_any_unit

Beta = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DecayStyle = Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
FinalStyle = Literal["exponential", "linear", "cosine", "minus_sqrt"]

LENGTHS = ((*in_any_unit("lr_warmup"), "lr_warmup_fraction"), in_any_unit("lr_decay"), in_any_unit("lr_wsd_decay"))
"""For each length of a schedule, the keys of which it takes one."""


class ModuleRates(Section):
    """A module's own rates, schedule and weight decay. What it leaves out is as in `optimizer`."""

    lr: NonNegativeFloat | None = None
    """The peak rate of the module, and of its projector unless projector_lr is set."""
    projector_lr: NonNegativeFloat | None = None
    """The peak rate of an encoder's projector, which follows the encoder's schedule."""
    min_lr: NonNegativeFloat | None = None
    """The final rate of the module and its projector. Default: optimizer.min_lr, in proportion to each peak."""
    lr_warmup_iters: Count | None = None
    """Its warm-up in steps. 0 gives it none."""
    lr_warmup_samples: Count | None = None
    """Its warm-up in samples."""
    lr_warmup_tokens: Count | None = None
    """Its warm-up in tokens."""
    lr_warmup_fraction: Fraction | None = None
    """Its warm-up as a share of the run's steps."""
    lr_decay_iters: PositiveCount | None = None
    """The step at which its decay ends."""
    lr_decay_samples: PositiveCount | None = None
    """The end of its decay in samples."""
    lr_decay_tokens: PositiveCount | None = None
    """The end of its decay in tokens."""
    lr_decay_style: DecayStyle | None = None
    """Its curve after the warm-up."""
    lr_wsd_decay_iters: PositiveCount | None = None
    """Steps in its final stretch under WSD."""
    lr_wsd_decay_samples: PositiveCount | None = None
    """That stretch in samples."""
    lr_wsd_decay_tokens: PositiveCount | None = None
    """That stretch in tokens."""
    lr_wsd_decay_style: FinalStyle | None = None
    """The curve of that stretch."""
    weight_decay: NonNegativeFloat | None = None
    """For the module and its projector."""


class OptimizerSettings(Section):
    """The optimizer and its learning-rate schedule. Each length takes one unit: steps, samples or tokens."""

    type: SetsUpRun[Literal["adamw", "muon"]] = "adamw"
    """muon updates the matrices of hidden linear layers, and leaves the other weights to AdamW. It takes AdamW's rate
    and weight decay."""
    lr: SteersTraining[NonNegativeFloat]
    """The peak learning rate."""
    min_lr: SteersTraining[NonNegativeFloat] = 0.0
    """The learning rate at the end of the decay."""
    lr_warmup_iters: SteersTraining[Count | None] = None
    """Steps of linear warm-up from zero, which may outlast the run. Default: no warm-up."""
    lr_warmup_samples: SteersTraining[Count | None] = None
    """The warm-up in samples."""
    lr_warmup_tokens: SteersTraining[Count | None] = None
    """The warm-up in tokens."""
    lr_warmup_fraction: SteersTraining[Fraction | None] = None
    """The warm-up as a share of the run's steps, rounded up."""
    lr_decay_iters: SteersTraining[PositiveCount | None] = None
    """The step at which the decay ends, counted from the start of the run. Default: the last."""
    lr_decay_samples: SteersTraining[PositiveCount | None] = None
    """The end of the decay in samples."""
    lr_decay_tokens: SteersTraining[PositiveCount | None] = None
    """The end of the decay in tokens."""
    lr_decay_style: SteersTraining[DecayStyle] = "linear"
    """The curve after the warm-up. WSD holds the peak, then decays over a final stretch. Past the decay's end, every
    curve but constant gives min_lr."""
    lr_wsd_decay_iters: SteersTraining[PositiveCount | None] = None
    """Steps in WSD's final stretch, counted back from the end of the decay."""
    lr_wsd_decay_samples: SteersTraining[PositiveCount | None] = None
    """WSD's final stretch in samples."""
    lr_wsd_decay_tokens: SteersTraining[PositiveCount | None] = None
    """WSD's final stretch in tokens."""
    lr_wsd_decay_style: SteersTraining[FinalStyle] = "exponential"
    """The curve of WSD's final stretch."""
    weight_decay: SteersTraining[NonNegativeFloat] = 0.01
    """Decoupled weight decay."""
    clip_grad: SteersTraining[NonNegativeFloat] = 1.0
    """The largest gradient norm, over all modules. 0 turns clipping off."""
    adam_beta1: SteersTraining[Beta] = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: SteersTraining[Beta] = 0.999
    """Decay of Adam's second moment."""
    adam_eps: SteersTraining[PositiveFloat] = 1e-8
    """Added to Adam's denominator."""
    muon_momentum: SteersTraining[Beta] = 0.95
    """Decay of Muon's momentum."""
    modules: SteersTraining[dict[str, ModuleRates]] = Field(default={})
    """Rates, schedules and weight decay of their own for some modules: language, or an encoder's name."""

    def lr_range(self, module: str | None, projector: bool = False) -> dict[str, float]:
        """Returns the peak and final rates of a module or its projector, as `max_lr` and `min_lr`."""
        own = self.modules.get(module or "", ModuleRates())
        peak = next(lr for lr in (own.projector_lr if projector else None, own.lr, self.lr) if lr is not None)
        # Where min_lr is lr, rounding alone could put the final rate above the peak.
        final = self.min_lr if peak == self.lr else min(peak, self.min_lr * peak / (self.lr or 1))
        return {"max_lr": peak, "min_lr": final if own.min_lr is None else own.min_lr}

    def of_module(self, module: str | None, projector: bool = False) -> Self:
        """Returns the settings that a module or its projector follows, as if the model had no other."""
        own = self.modules.get(module or "", ModuleRates()).model_dump(exclude_none=True, exclude={"projector_lr"})
        rates, fields = self.lr_range(module, projector), type(self).model_fields
        replaced = [key for keys in LENGTHS if own.keys() & keys for key in keys]
        replaced += self.unused_by(own.get("lr_decay_style", self.lr_decay_style))
        inherited = {"min_lr": rates["min_lr"]} | {key: fields[key].default for key in replaced}
        return self.model_copy(update=inherited | own | {"lr": rates["max_lr"], "modules": {}})

    @staticmethod
    def unused_by(style: object) -> tuple[str, ...]:
        """Returns the keys that do nothing under an `lr_decay_style`."""
        wsd = () if style == "WSD" else (*in_any_unit("lr_wsd_decay"), "lr_wsd_decay_style")
        return (*wsd, "min_lr", *in_any_unit("lr_decay")) if style == "constant" else wsd

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type != "muon" and self.muon_momentum != type(self).model_fields["muon_momentum"].default:
            raise ValueError(f"muon_momentum does nothing for type {self.type}. Remove it, or set type to muon")
        self._check_schedule()
        for name in self.modules:
            try:
                self.of_module(name)._check_schedule()
                self.of_module(name, projector=True)._check_schedule()
            except ValueError as error:
                raise ValueError(f"for modules.{name}, {error}") from None
        return self

    def _check_schedule(self) -> None:
        for stem in ("lr_warmup", "lr_decay", "lr_wsd_decay"):
            self.length(stem)
        if self.lr_warmup_fraction is not None and (length := self.length("lr_warmup")):
            raise ValueError(f"lr_warmup_{length[0]} and lr_warmup_fraction give the same length: keep one")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr {self.min_lr:g} is above lr {self.lr:g}. Lower min_lr")
        if self.lr_decay_style == "WSD" and self.length("lr_wsd_decay") is None:
            raise ValueError(f"lr_decay_style WSD needs one of {', '.join(in_any_unit('lr_wsd_decay'))}")
        for name in self.unused_by(self.lr_decay_style):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does nothing with lr_decay_style {self.lr_decay_style}. Remove it")
