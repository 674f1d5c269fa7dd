"""Claims a run's folder."""

import contextlib
import errno
import fcntl
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mimotrain.pgroups import World
from mimotrain.pretrain.config import Config, ConfigError, dump_config

_PATIENCE_S = 3
"""A run that was just killed may hold the lock for a moment longer."""


@contextlib.contextmanager
def claimed(output_dir: Path, world: World) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. A failure is raised on every rank."""
    with contextlib.ExitStack() as held:
        problem = None
        if world.rank == 0:
            try:
                output_dir.mkdir(parents=True, exist_ok=True)
                if not _lock(held.enter_context((output_dir / ".lock").open("a"))):
                    problem = f"another run is writing to output_dir {output_dir}. Stop it, or choose another folder."
            except OSError as error:
                problem = f"cannot write to output_dir {output_dir}: {error.strerror}."
        for message in world.share(problem).values():
            raise ConfigError(message)
        if world.size > 1:
            _check_shared(output_dir, world)
        yield


def _check_shared(output_dir: Path, world: World) -> None:
    """Found out now, and not at the first save."""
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


def _lock(file: IO[str]) -> bool:
    """A POSIX lock ends with its process, however that ends, and loader workers do not inherit it."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return True  # Some network file systems have no locks.
            time.sleep(0.1)
    return False


def write_config(config: Config) -> None:
    draft = config.output_dir / ".config.yaml.partial"
    draft.write_text(dump_config(config), encoding="utf-8")
    draft.replace(config.output_dir / "config.yaml")
