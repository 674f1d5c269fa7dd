"""The hooks that log a run."""

from mimotrain.pretrain.config import Config
from mimotrain.pretrain.hooks.console import ConsoleHook
from mimotrain.pretrain.hooks.dashboards import TensorBoardHook, WandbHook
from mimotrain.pretrain.hooks.files import ExamplesFileHook, MetricsFileHook
from mimotrain.pretrain.records import Hook

__all__ = ["ConsoleHook", "MetricsFileHook", "TensorBoardHook", "logging_hooks"]


def logging_hooks(config: Config) -> list[Hook]:
    """Returns the hooks for metrics.jsonl, the examples, TensorBoard, W&B and the console.

    They are for one rank only, and write nothing before `before_run`.
    """
    interval = config.train.log_interval
    hooks = [
        MetricsFileHook(config.output_dir / "metrics.jsonl", interval),
        ExamplesFileHook(config.output_dir),
        TensorBoardHook(config.output_dir / "tensorboard", interval),
    ]
    if config.wandb:
        hooks.append(WandbHook(config))
    saves, resumable = config.checkpoint.save, config.checkpoint.save_optimizer
    return [*hooks, ConsoleHook(config.output_dir, interval, saves=saves, resumable=resumable)]
