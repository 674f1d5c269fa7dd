"""Claims a run's folder."""

from mimotrain.pgroups import World
from mimotrain.pretrain.config import Config, ConfigError, dump_config


def prepare_output_dir(config: Config, world: World) -> None:
    """Creates the folder and writes the resolved config into it. A failure is raised on every rank."""
    problem = None
    if world.rank == 0:
        try:
            config.output_dir.mkdir(parents=True, exist_ok=True)
            (config.output_dir / "config.yaml").write_text(dump_config(config), encoding="utf-8")
        except OSError as error:
            problem = f"cannot write to output_dir {config.output_dir}: {error.strerror}."
    for message in world.share(problem).values():
        raise ConfigError(message)
