"""Where a run starts: at its own newest checkpoint, from another run's weights, or from nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.changes import pretrained_modules, resumed_changes
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.config import Config, ConfigError, Plan


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that a run starts from, if there is one, and what the run takes from it."""

    checkpoint: store.Checkpoint | None = None
    modules: tuple[str, ...] = ()
    """The modules whose weights come from the checkpoint."""
    resumed: Manifest | None = None
    """The checkpoint's manifest if the run continues from it, and None if it only takes weights."""
    changes: tuple[str, ...] = ()
    """A line for each setting that differs from the resumed checkpoint's."""

    @classmethod
    def of(cls, config: Config, check_content: store.ContentCheck | None = None) -> Self:
        """Finds the config's starting point, and raises if its checkpoint does not fit the config.

        Without `check_content`, only the files' sizes are checked.
        """
        if checkpoint := store.newest(config.output_dir, check_content):
            changes = resumed_changes(checkpoint, config)
            return cls(checkpoint, ("language", *config.model.encoders), checkpoint.manifest, tuple(changes))
        if path := config.checkpoint.pretrained_checkpoint:
            checkpoint = store.find_at(Path(path).expanduser(), "checkpoint.pretrained_checkpoint", check_content)
            return cls(checkpoint, tuple(pretrained_modules(checkpoint, config)))
        return cls()

    def plan(self, config: Config, world_size: int) -> Plan:
        """Returns the plan from here on. Raises if the config ends before the step that was reached."""
        if not self.resumed:
            return Plan.of(config, world_size)
        progress = self.resumed.progress
        plan = Plan.of(config, world_size, progress.consumed_samples, self.resumed.batch_sizes)
        if plan.horizon.train_iters < progress.step:
            unit, amount = config.train.length("train") or ("", 0)
            raise ConfigError(
                f"train.train_{unit} {amount:,} ends at step {plan.horizon.train_iters:,}, but {config.output_dir} "
                f"has reached step {progress.step:,}.\nRaise it, or set another output_dir."
            )
        return plan
