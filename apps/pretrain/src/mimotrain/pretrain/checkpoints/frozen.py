"""Finds a run's frozen weights outside its checkpoint, so that a damaged file of them costs no trained weight."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from mimotrain.mimo_models import ModelDescription, ModelError, ModelSettings, Piece, StoredWeights, starting_weights
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.kept_files import source_key
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.checkpoints.state import tensor_hash
from mimotrain.pretrain.checkpoints.tensors import TensorReader, place_of
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.config.roles import Role, role_of
from mimotrain.pretrain.terminal import is_first_rank, warn

type Read = Callable[[str, torch.Size], Iterable[Tensor]]
"""Returns the values that a whole logical parameter may have started from, given its name and shape."""

UNREADABLE = (ModelError, ConfigError, OSError)


@dataclass
class Source:
    """A place that may have a module's frozen weights. It is opened at its first use."""

    name: str
    opener: Callable[[], Read]

    @functools.cached_property
    def _read(self) -> Read | Exception:
        try:
            return self.opener()
        except UNREADABLE as error:  # Kept, or it would be tried again for every weight.
            return error

    def versions(self, name: str, shape: torch.Size) -> Iterator[Tensor]:
        """Yields a parameter as a run in fp32 holds it, and then as one in bf16 does."""
        if isinstance(self._read, Exception):
            raise self._read.with_traceback(None)
        for values in self._read(name, shape):
            yield values.float()
            yield values.bfloat16().float()


class WeightReader(TensorReader):
    """Reads a checkpoint's tensors. A frozen weight in a damaged file comes from any source with the same hash."""

    def __init__(self, checkpoint: store.Checkpoint, config: Config, asking: tuple[Path, ...] = ()) -> None:
        """`config` is the one that the command runs with. It may name other pretrained models than the checkpoint's.

        `asking` are the damaged checkpoints for which this one is a source.
        """
        super().__init__(checkpoint.path)
        self._checkpoint, self._config, self._asking = checkpoint, config, asking
        self._lost = self.names_in(checkpoint.damaged_frozen)
        self._sources: dict[str, list[Source]] = {}
        self._used: set[tuple[str, str]] = set()

    @property
    def frozen_names(self) -> list[str]:
        """The names of the logical parameters that were not trained."""
        manifest = self._checkpoint.manifest
        if manifest.format_version < 3:  # It has no hashes of them, but has Adam's moments for all the others.
            return sorted(set(self.names) - self.names_of("exp_avg"))
        return [name for name in self.names if name in manifest.frozen_hashes]

    def fill(self, targets: Iterable[ShardedTensor], progress: Callable[[int, int], None] | None = None) -> None:
        stored, lost = [], dict[str, list[ShardedTensor]]()
        for target in targets:
            if (name := target.key.removeprefix("weight/")) in self._lost:
                lost.setdefault(name, []).append(target)
            else:
                stored.append(target)
        for name, boxes in lost.items():
            self.check_shape(boxes[0])
            values = self._recovered(name)
            for box in boxes:
                box.data.copy_(values[place_of(box)])
        if stored:
            super().fill(stored, progress)

    def _recovered(self, name: str) -> Tensor:
        checkpoint, module, causes = self._checkpoint, name.partition(".")[0], []
        if module not in self._sources:
            self._sources[module] = list(_sources(checkpoint, self._config, module, self._asking))
        for source in self._sources[module]:
            try:
                for values in source.versions(name, self.shape(name)):
                    if tensor_hash(name, values) == checkpoint.manifest.frozen_hashes[name]:
                        if (module, source.name) not in self._used and is_first_rank():
                            self._used.add((module, source.name))
                            warn(f"frozen weights of {module} are taken from {source.name}, which has the same ones.")
                        return values
                causes.append(f"{source.name} has other values.")
            except UNREADABLE as error:
                causes.append(f"{source.name} cannot be used: {str(error).partition('\n')[0]}")
        way_out = "Restore the file from a copy"
        if checkpoint.manifest.config.model.module(module).from_pretrained:
            way_out += f", or name the model that the run started from in {source_key(module)}"
        raise ConfigError(
            f"{checkpoint.path} is damaged in {checkpoint.damaged_frozen[0]}, and no source has its frozen weight "
            f"{name}.\n" + "".join(f"{cause}\n" for cause in causes) + f"Its trained weights are whole. {way_out}."
        )


def pretrained_names(checkpoint: store.Checkpoint, config: Config, module: str) -> list[str]:
    """Returns the pretrained models that the command and the run name for a module, but not the checkpoint's copy."""
    names = (each.model.module(module).from_pretrained for each in (config, _stored_config(checkpoint)))
    return [name for name in dict.fromkeys(names) if name and not Path(name).is_relative_to(checkpoint.path)]


def _sources(checkpoint: store.Checkpoint, config: Config, module: str, asking: tuple[Path, ...]) -> Iterator[Source]:
    """Yields all that the module may have started from, and then the run's other checkpoints."""
    stored = _stored_config(checkpoint)
    model = _with_own_classes(stored.model, config, module)
    for source in pretrained_names(checkpoint, config, module):
        yield starting_source(model, module, source, stored.seed)
    if not stored.model.module(module).from_pretrained:
        yield starting_source(model, module, None, stored.seed)
    folders, chain = list[Path](), (*asking, checkpoint.path)
    if earlier := stored.checkpoint.pretrained_checkpoint:
        path, runs = Path(earlier).expanduser(), {folder.parent.resolve() for folder in chain}
        folders += [each for each in store.folders_at(path) or [path] if each.parent.resolve() not in runs]
    if not asking:
        folders += [each for each in store.folders_at(checkpoint.path.parent) if each != checkpoint.path]
    for folder in folders:
        yield _checkpoint_source(folder, config, chain)


def _stored_config(checkpoint: store.Checkpoint) -> Config:
    return Places.of(checkpoint).found(checkpoint.manifest.config)


def _with_own_classes(stored: ModelSettings, config: Config, module: str) -> ModelSettings:
    """Returns a checkpoint's settings with the classes of `config`, which are the only ones that may be run."""
    if module == "language":
        return stored
    own = config.model.encoders[module]
    classes = {"type": own.type, "options": own.options, "projector": own.projector}
    return stored.model_copy(update={"encoders": {module: stored.encoders[module].model_copy(update=classes)}})


def starting_source(model: ModelSettings, module: str, source: str | None, seed: int) -> Source:
    """Returns the weights that a new run would give the module, from the pretrained model `source` or else the seed."""

    def opener() -> Read:
        own = model.module(module).model_copy(update={"from_pretrained": source})
        if source:  # A stage may compute something else with the same weights.
            theirs = own.stated_by(source)
            own = own.model_copy(
                update={key: theirs[key] for key in theirs if role_of(key, type(own)) is Role.FUNCTION}
            )
        update = {"language": own} if module == "language" else {"encoders": {module: own}}
        # Each piece brings its own shape, so the sizes do not matter.
        description = ModelDescription(model.model_copy(update=update), vocab_size=0, seq_length=0)
        weights = starting_weights(description, module, seed)
        return lambda name, shape: [weights(Piece(name, tuple(shape), _all_of(shape), slice(0, shape[0])))]

    return Source(source or "the seed", opener)


def _checkpoint_source(folder: Path, config: Config, asking: tuple[Path, ...]) -> Source:
    def opener() -> Read:
        checkpoint = store.find_at(folder, "the checkpoint", Manifest.altered_files)
        reader, manifest = WeightReader(checkpoint, config, asking), checkpoint.manifest
        if manifest.config.model.remote_code != config.model.remote_code:
            raise ConfigError("its language model has other code.")
        weights = StoredWeights(manifest.config.model, manifest.new_tokens, set(reader.names), reader.whole)

        def read(name: str, shape: torch.Size) -> Iterator[Tensor]:
            if name not in weights.names:
                raise ConfigError("it has no such weight.")
            yield reader.whole(name)
            if weights.model.module(name.partition(".")[0]).lora:  # A new stage may have merged its adapters.
                yield weights.merged(name)

        return read

    return Source(str(folder), opener)


def _all_of(shape: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)
