"""Chooses a run's objective."""

from collections.abc import Mapping

from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.runtime.distill import Distill
from mimotrain.pretrain.runtime.dpo import DPO
from mimotrain.pretrain.runtime.objective import ForwardStep, NextToken, Objective, UsersStep, default_forward_step


def objective_of(
    config: Config,
    forward_step: ForwardStep = default_forward_step,
    frozen_models: Mapping[str, str | None] | None = None,
) -> Objective:
    """Returns the config's objective, unless a forward step of the user's takes its place."""
    if forward_step is not default_forward_step:
        if config.objective.teacher:
            raise ConfigError(
                "objective.teacher does nothing for a forward step of your own. Set objective=null, and name the "
                "model in pretrain()'s frozen_models."
            )
        return UsersStep(forward_step, frozen_models)
    if frozen_models:
        raise TypeError("frozen_models are for a forward step of your own, which reads them from state.frozen")
    if config.objective.type == "dpo":
        return DPO(config.objective)
    if config.objective.type == "distill":
        return Distill(config.objective)
    return NextToken()
