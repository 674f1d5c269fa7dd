"""The state of a training run, and how it is set up from a config and any checkpoint."""

import importlib.util
from collections import deque
from dataclasses import dataclass, field

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain import pgroups
from mimotrain.mimo_models import ModelDescription
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.buffers import starting_buffers
from mimotrain.pretrain.checkpoints.frozen_models import frozen_models_of
from mimotrain.pretrain.checkpoints.kept_files import with_sources
from mimotrain.pretrain.checkpoints.loading import load_model, shared_content_check
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.checkpoints.same_data import (
    check_found,
    held_out_changes,
    held_out_name,
    resume_data,
    with_trained_variables,
)
from mimotrain.pretrain.checkpoints.same_objective import resume_objective
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.config import Config, ConfigError, Plan
from mimotrain.pretrain.data.inputs import flops_of, media_encoders, tokenizer_of
from mimotrain.pretrain.data.loader import StepLoader, open_held_out, open_source
from mimotrain.pretrain.records import Progress, RunError
from mimotrain.pretrain.runtime.objective import Objective
from mimotrain.pretrain.runtime.optimizer import Optimizer
from mimotrain.pretrain.runtime.rank_context import RankContext, encoder_of
from mimotrain.pretrain.runtime.session import Session


@dataclass(kw_only=True)
class Run(Session):
    """A session that trains: it also has data, an optimizer and a plan."""

    starting_point: StartingPoint
    description: ModelDescription
    plan: Plan
    train_loader: StepLoader
    valid_loader: StepLoader | None
    optimizer: Optimizer = field(init=False)
    data_notes: tuple[str, ...] = ()
    """How the data differs from what a resumed run was trained on."""
    has_other_data: bool = False
    """Whether `checkpoint.allow_other_data` was needed."""
    has_same_valid: bool = False
    """Whether a resumed run has the held-out samples that it had, as far as its checkpoint can tell."""
    objective_notes: tuple[str, ...] = ()
    """How the objective differs from a resumed run's."""
    can_be_saved: bool = True
    """Whether the weights and the optimizer are those of `progress`. They are not within an update."""
    recent_losses: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    """The losses of the latest updates, against whose median a spike is measured."""
    bad_steps_in_a_row: int = 0


def set_up(config: Config, world: pgroups.World, objective: Objective, groups: ProcessGroupCollection | None) -> Run:
    """Opens the data, builds the model and the optimizer, and loads any checkpoint. Every rank must call this."""
    if config.wandb and not importlib.util.find_spec("wandb"):
        raise ConfigError("wandb is set, but its package is not installed. Install the extra mimotrain[wandb].")
    if groups is not None:
        groups, parallel = pgroups.adopt_groups(world, groups, config.parallel, gloo_groups=False)
        config = config.model_copy(update={"parallel": parallel})
        members = [dist.get_process_group_ranks(group) for group in (groups.tp, groups.expt_tp)]
        if config.is_bitwise and any(world.all_gather(members[0] != members[1]).values()):
            raise ConfigError("numerics: bitwise needs the expt_tp group passed in to have the ranks of the tp group.")

    newest = store.newest(config.output_dir)
    if len(seen := set(world.all_gather(str(newest.path) if newest else "none").values())) > 1:
        raise RunError(f"the ranks see different newest checkpoints: {', '.join(sorted(seen))}. Check their storage.")
    data_notes: list[str] = []
    if newest:
        config = Places.of(newest).filled_in(config)
        check_found(newest, config, "data.train", "data.valid", "data.media_root")
        config, data_notes = with_trained_variables(config, newest.manifest.config)
    starting_point = StartingPoint.of(config, shared_content_check(world))
    resumed = starting_point.resumed
    objective_notes = resume_objective(resumed, config, objective.identity) if resumed else []
    rank_map = starting_point.rank_map(config, world.size)
    if not starting_point.checkpoint:  # Now, or the data would be blamed for what a wrong size does to it.
        config.model.check_pretrained()
    with activity("Forming process groups") as work:
        context = RankContext(config, world, rank_map, groups)
        work.report("Loading the tokenizer and the processors")
        with_copies = with_sources(config, starting_point.copies)
        tokenizer = tokenizer_of(with_copies)
        encoders = media_encoders(with_copies, tokenizer, starting_buffers(starting_point))

    share, flops = context.share(objective), flops_of(with_copies, tokenizer)
    train, valid = StepLoader(open_source(config.data.train, config, tokenizer, encoders), share, world, flops), None
    if config.data.held_out_from:
        valid = StepLoader(open_held_out(config, tokenizer, encoders, train.corpus), share, world, flops)
    plan = starting_point.plan(config, world.size, len(train.corpus))
    has_other_data = has_same_valid = False
    if resumed and starting_point.checkpoint:
        has_other_data, warnings = resume_data(starting_point.checkpoint, config, train)
        data_notes += warnings
        if valid and (causes := held_out_changes(starting_point.checkpoint, valid.corpus)):
            data_notes.append(
                f"warning: {held_out_name(config)} is not what the run was evaluated on so far: {causes}."
            )
        elif valid and resumed.config.data.held_out_from:
            has_same_valid = True

    model = load_model(context, tokenizer, starting_point, training=True)
    for name in model.modules.keys() & config.model.encoders.keys():
        if config.model.encoders[name].from_pretrained or starting_point.copies:
            encoder_of(model.modules[name]).blank_inputs()  # Now, while the processor's files are still there.
    run = Run(
        context=context,
        tokenizer=tokenizer,
        objective=objective,
        modules=model.modules,
        progress=resumed.progress if resumed else Progress(),
        starting_point=starting_point,
        description=model.description,
        plan=plan,
        train_loader=train,
        valid_loader=valid,
        data_notes=tuple(data_notes),
        has_other_data=has_other_data,
        has_same_valid=has_same_valid,
        objective_notes=tuple(objective_notes),
    )
    run.frozen_models = frozen_models_of(run, starting_point, training=True)
    with activity("Building the optimizer"):
        optimizer = run.optimizer = Optimizer(context, plan, model.modules)
    if resumed:
        optimizer.updates = resumed.updates  # First, because Adam's state is created with it.
        optimizer.advance(resumed.progress.consumed_samples)
        if resumed.config.checkpoint.save_optimizer:  # Otherwise the plan has no step left.
            model.load_optimizer_state(optimizer)
        run.bad_steps_in_a_row = resumed.bad_steps_in_a_row
        run.recent_losses.extend(resumed.recent_losses)
    return run
