"""Locks a run's output folder, checks that all ranks see it, and writes the config into it."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from mimotrain.pgroups import World
from mimotrain.pretrain.config import Config, ConfigError, dump_config

_LOCK_TIMEOUT_S = 3
"""A run that was just killed may hold the lock for a moment longer."""


@contextlib.contextmanager
def lock_output_dir(output_dir: Path, world: World) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. A failure is raised on every rank."""
    with contextlib.ExitStack() as stack:
        problem = None
        if world.rank == 0:
            try:
                output_dir.mkdir(parents=True, exist_ok=True)
                if not _acquire(output_dir / ".lock", stack):
                    problem = f"another run is writing to output_dir {output_dir}. Stop it, or choose another folder."
            except OSError as error:
                problem = f"cannot write to output_dir {output_dir}: {error.strerror}."
        for message in world.share(problem).values():
            raise ConfigError(message)
        if world.size > 1:
            _check_shared(output_dir, world)
        yield


def _check_shared(output_dir: Path, world: World) -> None:
    """Raises unless every rank sees the folder, which would otherwise come out only at the first save."""
    probe = output_dir / world.share(f".probe-{uuid.uuid4().hex}")[0]
    if world.rank == 0:
        probe.touch()
    world.share(None)
    blind = world.share(None if probe.exists() else True)
    if world.rank == 0:
        probe.unlink()
    if blind:
        raise ConfigError(
            f"rank {min(blind)} cannot see output_dir {output_dir}. Put it on storage that all ranks share."
        )


def _acquire(path: Path, stack: contextlib.ExitStack) -> bool:
    """Locks `path` until `stack` closes, and returns False if another process holds it.

    The lock ends with its process, however that ends: filelock closes it in forked loader workers.
    """
    path.open("a").close()  # Raises here if the folder cannot be written.
    try:
        # The soft fallback is a marker file, which a killed run would leave behind.
        stack.enter_context(filelock.FileLock(path, timeout=_LOCK_TIMEOUT_S, fallback_to_soft=False))
    except filelock.Timeout:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True


def write_config(config: Config) -> None:
    draft = config.output_dir / ".config.yaml.partial"
    draft.write_text(dump_config(config), encoding="utf-8")
    draft.replace(config.output_dir / "config.yaml")
