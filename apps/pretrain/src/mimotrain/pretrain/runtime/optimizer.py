"""One megatron-core optimizer per module, updated as one: with a single norm and clip factor."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from unittest.mock import patch

import torch
from megatron.core.optimizer import (
    MegatronOptimizer,
    OptimizerConfig,
    ParamKey,
    get_megatron_optimizer,
    get_standard_config_overrides,
)
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from mimotrain.pretrain.config import Horizon, OptimizerSettings, Plan
from mimotrain.pretrain.runtime.muon import Muon
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.schedules import ParallelModule, Pending, Reduction, Shard, flat, scale_gradients, shards_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """AdamW or Muon, and the learning-rate schedules, over all the modules that this rank holds a part of."""

    def __init__(self, context: RankContext, plan: Plan, modules: Mapping[str, ParallelModule]) -> None:
        config = context.config
        settings = self._settings = config.optimizer
        self._device, self._numerics = context.world.device, context.numerics
        self._optimizers = {
            name: _megatron_optimizer(settings, name, module) for name, module in modules.items() if module.trainable
        }
        self.shards = {
            name: shards_of(modules[name], self._optimizers.get(name)) if name in modules else []
            for name in ("language", *config.model.encoders)
        }
        """This rank's shards, by module. Every module is listed on every rank."""
        self.updates = 0
        self._adams = {
            parameter: part.optimizer
            for optimizer in self._optimizers.values()
            for part in getattr(optimizer, "chained_optimizers", [optimizer])
            for parameter in part.get_parameters()
        }
        groups = [group for optimizer in self._optimizers.values() for group in optimizer.param_groups]
        self.fused = not config.parallel.uses_fsdp  # torch's fused Adam takes plain tensors.
        if self.fused:
            for group in (group for adam in self._adams.values() for group in adam.param_groups):
                group["fused"] = True
        for adam in dict.fromkeys(self._adams.values()):
            self._numerics.prepare_optimizer(adam)
        self._schedulers = {
            name: _scheduler(settings.of_module(name), plan.horizon_of(name), self._optimizers.get(name or ""))
            for name in (None, *self.shards)
        }
        self._groups = {parameter: group for group in groups for parameter in group["params"]}
        self._muons = []
        for name in self._optimizers if settings.type == "muon" else ():
            like = torch.empty(0, dtype=modules[name].unwrapped[0].config.params_dtype, device=self._device)
            self._muons.append(Muon(modules[name], self.shards[name], settings.muon_momentum, like))
        self._momenta = {main: buffer for muon in self._muons for main, buffer in muon.buffers.items()}

    def lr(self, module: str | None = None, projector: bool = False) -> float:
        """Returns the rate of the next update for a module, or else for those without settings of their own."""
        return self._schedulers[module].get_lr(self._settings.lr_range(module, projector))

    def parameter_norm(self, reduction: Reduction) -> Pending[float]:
        """Adds the L2 norm of all modules' weights to `reduction`, and returns it as a pending value."""
        norms = self._numerics.norms(self.shards, "weight", reduction)
        return lambda: math.hypot(*norms().values())

    def advance(self, samples: int) -> None:
        """Moves the learning-rate schedules on by `samples`."""
        for scheduler in self._schedulers.values():
            scheduler.step(samples)

    def moments(self, shard: Shard) -> dict[str, Tensor]:
        """Returns flat views of Adam's two moments for a shard, or of Muon's one. A frozen shard has none."""
        if not shard.trainable:
            return {}
        if shard.main in self._momenta:
            return {"momentum": self._momenta[shard.main]}
        state = self._adams[shard.main].state[shard.main]
        if not state:  # Adam would create these in its first update.
            state.update({kind: torch.zeros_like(shard.main) for kind in _MOMENTS})
            # One each: Adam adds to it once per parameter.
            state["step"] = torch.tensor(float(self.updates), device=self._device if self.fused else "cpu")
        return {kind: flat(state[kind]) for kind in _MOMENTS}

    def zero_grad(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.zero_grad()

    def gradient_norms(self, reduction: Reduction) -> Pending[dict[str, float]]:
        """Returns the pending norm of each module's summed gradients, not yet divided by the number of targets."""
        for optimizer in self._optimizers.values():
            optimizer.prepare_grads()
        for shard in (shard for shards in self.shards.values() for shard in shards):
            if shard.trainable and shard.main.grad is None:  # FSDP2 gives none to a weight that the step did not use.
                shard.main.grad = torch.zeros_like(shard.main)
        return self._numerics.norms(self.shards, "grad", reduction)

    def update(self, targets: float, grad_norm: float) -> None:
        """Divides and clips the gradients, in one pass, and updates. Call `gradient_norms` first."""
        clip = min(1.0, self._settings.clip_grad / (grad_norm + 1e-6)) if self._settings.clip_grad else 1.0
        scale_gradients((shard for shards in self.shards.values() for shard in shards), clip / targets)
        for muon in self._muons:
            muon.step(self._groups)
        # Adam passes over weights without a gradient, and megatron-core then hands all of them to the model.
        with _without_gradients(self._momenta):
            for optimizer in self._optimizers.values():
                optimizer.step_with_ready_grads()
        self.updates += 1


@contextlib.contextmanager
def _without_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    gradients = {parameter: parameter.grad for parameter in parameters}
    for parameter in gradients:
        parameter.grad = None
    yield
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


def _scheduler(
    settings: OptimizerSettings, horizon: Horizon, optimizer: MegatronOptimizer | None
) -> OptimizerParamScheduler:
    return OptimizerParamScheduler(
        optimizer or SimpleNamespace(param_groups=[]),
        init_lr=0.0,
        max_lr=settings.lr,
        min_lr=settings.min_lr,
        lr_warmup_steps=horizon.warmup_samples,
        lr_decay_steps=horizon.decay_samples,
        lr_decay_style=settings.lr_decay_style,
        wsd_decay_steps=horizon.wsd_decay_samples,
        lr_wsd_decay_style=settings.lr_wsd_decay_style,
        start_wd=settings.weight_decay,
        end_wd=settings.weight_decay,
        wd_incr_steps=horizon.train_samples,
        wd_incr_style="constant",
    )


# megatron-core would take Transformer Engine's or Apex's Adam if installed. Before version 2.18, the former skips
# updates or writes out of bounds when a rank's shard of a parameter is empty, as it can be under the FSDPs.
@patch("megatron.core.optimizer.USING_PYTORCH_OPTIMIZER", True)
def _megatron_optimizer(settings: OptimizerSettings, name: str, module: ParallelModule) -> MegatronOptimizer:
    model_config, rates = module.unwrapped[0].config, settings.lr_range(name)
    config = OptimizerConfig(
        lr=rates["max_lr"],
        min_lr=rates["min_lr"],
        weight_decay=settings.of_module(name).weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_eps=settings.adam_eps,
        bf16=model_config.bf16,
        params_dtype=model_config.params_dtype,
        use_distributed_optimizer=module.chunks[0].ddp_config.use_distributed_optimizer,
    )
    projector = {ParamKey(name="*projector.*"): settings.lr_range(name, projector=True)}
    return get_megatron_optimizer(
        config,
        module.chunks,
        get_standard_config_overrides(config) | projector,
        use_gloo_process_groups=False,
        pg_collection=module.groups,
        param_group_process_group=module.groups.tp,
    )
