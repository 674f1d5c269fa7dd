"""What a checkpoint holds besides its tensors."""

import hashlib
import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from mimotrain.data_collate import Fingerprint
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.step_identity import ObjectiveIdentity

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
FROZEN = "frozen"
"""The subfolder with the files of the frozen weights."""


class DamagedCheckpoint(Exception):
    """A checkpoint's files are not the ones that were written."""


class StoredFile(BaseModel):
    """The size and checksum of one of a checkpoint's files."""

    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())

    def is_at(self, path: Path) -> bool:
        """Tells whether `path` has this content. A file that has gone, or that the disk cannot read, has not."""
        try:
            return self.of(path) == self
        except PermissionError:  # That is no damage, and would stop the work later on.
            raise
        except OSError:
            return False


class Place(BaseModel):
    """Where a file or folder that the config names has been."""

    paths: list[str]
    """Every path by which the run has known it. The last is where it was at this save."""
    sketch: str | None = None
    """A quick hash of its content, which is empty for what was not on the disk. Formats 1 and 2 have none."""


class StoredTeacher(BaseModel):
    """A frozen model from outside the run, whose weights a checkpoint does not hold."""

    origin: str
    digest: str


class Manifest(BaseModel):
    """The content of checkpoint.json: the config, the state of the loop, and each file's checksum."""

    format_version: int = FORMAT_VERSION
    config: Config
    progress: Progress
    """With the seed, this is also the state of the sample order, the schedules and every random generator."""
    updates: int
    """Adam's step: the steps that were not skipped."""
    batch_sizes: list[tuple[int, int, int]]
    """Each size so far, with its first step and the samples before it."""
    recent_losses: list[float]
    bad_steps_in_a_row: int = 0
    data_fingerprint: Fingerprint | str
    """Format 1 has a hash of the samples' sizes alone."""
    valid_fingerprint: Fingerprint | None = None
    places: dict[str, Place] = {}
    """By the config's dotted keys."""
    conversations: bool = True
    """Whether the data had any. If not, the model knows no chat template."""
    videos: bool = False
    """Whether the data had any. Formats 1 and 2 do not say."""
    skipped_records: list[int]
    files: dict[str, StoredFile]
    bitwise_conditions: dict[str, str] = {}
    """Under bitwise numerics, what the result depends on."""
    objective: ObjectiveIdentity | None = None
    """What the run minimises. Formats 1 and 2 do not say."""
    teachers: dict[str, StoredTeacher] = {}
    """By their names among the objective's frozen models."""
    temporary: bool = False
    """Whether the next checkpoint replaces this one."""
    new_tokens: tuple[int, ...] = ()
    """The ids of the tokens that the frozen embedding has no trained rows for. LoRA's own rows are theirs."""
    frozen_hashes: dict[str, str] = {}
    """A hash of each frozen logical parameter, the same in any layout. Formats 1 and 2 have none."""

    def write(self, folder: Path) -> None:
        content = self.model_dump(mode="json")
        (folder / MANIFEST).write_text(json.dumps(content | {"sha256": _digest(content)}, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads a manifest. Raises `DamagedCheckpoint` unless it is whole, and each file it needs has its size."""
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            version, digest = content["format_version"], content.pop("sha256", None)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"it has no {MANIFEST}") from None
        except (ValueError, KeyError, TypeError):
            raise DamagedCheckpoint(f"its {MANIFEST} cannot be parsed") from None
        # Neither of these is damage: falling back to an older checkpoint would throw work away.
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(
                f"{folder} has format {version}, and this mimotrain reads up to {FORMAT_VERSION}. Upgrade."
            )
        if digest != _digest(content):
            raise DamagedCheckpoint(f"its {MANIFEST} does not match its checksum")
        try:
            manifest = cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise ConfigError(f"{folder} may come from a newer mimotrain: {where}: {first['msg']}.") from None
        for name, stored in manifest.files.items():
            if manifest.is_replaceable(name):
                continue
            if not (folder / name).is_file():
                raise DamagedCheckpoint(f"{name} is missing")
            if (size := (folder / name).stat().st_size) != stored.size:
                raise DamagedCheckpoint(f"{name} has {size:,} bytes of {stored.size:,}")
        return manifest

    def is_replaceable(self, name: str) -> bool:
        """Tells whether a file has only frozen weights, which their hashes allow to be taken from elsewhere."""
        return bool(self.frozen_hashes) and name.startswith(f"{FROZEN}/")

    def altered_files(self, folder: Path, part: int = 0, parts: int = 1) -> list[str]:
        """Reads one of `parts` shares of the files, and names those that have changed or gone."""
        return [name for name in sorted(self.files)[part::parts] if not self.files[name].is_at(folder / name)]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
