"""One megatron-core optimizer per module, updated as one: a single norm, clip factor and schedule."""

import math
from collections.abc import Mapping
from types import SimpleNamespace

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mimotrain.pretrain.config import Config, Horizon, OptimizerSettings
from mimotrain.schedules import ParallelModule, norms, scale_gradients, shards_of


class Optimizer:
    def __init__(
        self, config: Config, horizon: Horizon, modules: Mapping[str, ParallelModule], device: torch.device
    ) -> None:
        settings = self._settings = config.optimizer
        self._device = device
        optimizers = {name: _megatron_optimizer(settings, m) for name, m in modules.items() if m.trainable}
        self._optimizers = list(optimizers.values())
        self.shards = {
            name: shards_of(modules[name], optimizers.get(name)) if name in modules else []
            for name in ("language", *config.model.encoders)
        }
        """Every module is listed on every rank."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._scheduler = OptimizerParamScheduler(
            SimpleNamespace(param_groups=groups),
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

    @property
    def lr(self) -> float:
        """The rate that the next update applies."""
        return self._scheduler.get_lr({})

    def parameter_norm(self) -> float:
        return math.hypot(*norms(self.shards, "weight", self._device).values())

    def advance(self, samples: int) -> None:
        self._scheduler.step(samples)

    def zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def update(self, targets: float) -> float:
        """Divides the summed gradients by `targets`, clips them and updates. Returns their norm before clipping."""
        for optimizer in self._optimizers:
            optimizer.prepare_grads()
        norm = math.hypot(*norms(self.shards, "grad", self._device).values()) / targets
        clip = min(1.0, self._settings.clip_grad / (norm + 1e-6)) if self._settings.clip_grad else 1.0
        scale_gradients((shard for held in self.shards.values() for shard in held), clip / targets)
        for optimizer in self._optimizers:
            optimizer.step_with_ready_grads()
        return norm


def _megatron_optimizer(settings: OptimizerSettings, module: ParallelModule) -> MegatronOptimizer:
    model_config = module.unwrapped[0].config
    config = OptimizerConfig(
        lr=settings.lr,
        min_lr=settings.min_lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_eps=settings.adam_eps,
        bf16=model_config.bf16,
        params_dtype=model_config.params_dtype,
        use_distributed_optimizer=module.chunks[0].ddp_config.use_distributed_optimizer,
    )
    return get_megatron_optimizer(
        config,
        module.chunks,
        use_gloo_process_groups=config.use_distributed_optimizer,
        pg_collection=module.groups,
        param_group_process_group=module.groups.tp,
    )
