"""Reads a config with the help of the run that it belongs to, which knows what its paths stood for."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.kept_files import module_copy, own_copies, source_key, with_sources
from mimotrain.pretrain.checkpoints.manifest import MANIFEST
from mimotrain.pretrain.checkpoints.places import Places
from mimotrain.pretrain.config import Config, ConfigError, load
from mimotrain.pretrain.config.overrides import parse_overrides
from mimotrain.pretrain.config.paths import exists, locate_paths, paths_in
from mimotrain.pretrain.config.tier import check_remote_code

type Values = dict[str, object]

_LANGUAGE_SOURCES = {"model.from_pretrained", "model.language.from_pretrained"}


def load_config(
    name_or_path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    *,
    resume: bool = True,
    trust_code: bool = False,
) -> Config:
    """Reads a built-in recipe or a YAML file, and applies overrides such as `optimizer.lr=1e-3`.

    A relative data path in a file is looked for beside the file and in the working directory, and refused if it is in
    both. One in an override is relative to the working directory. Any mistake raises `ConfigError`.

    The config.yaml in a run's folder stands for that run, wherever it lies. If `output_dir` has a checkpoint, its run's
    files are found again, and sizes come from its copy of a pretrained model's config. `resume=False` leaves that out.

    `trust_code` lets an export in `model.from_pretrained` name the user's classes that it carries, and a
    pretrained language model bring the code that its `auto_map` names.
    """
    path, changes = load.find_config(name_or_path), parse_overrides(overrides)
    values = load.read_values(path)
    if home := _run_around(path, values):
        values["output_dir"] = load.escaped(str(path.parent))
    values = load.resolved(values, path, changes)
    output_dir = paths_in(values).get("output_dir")
    resumed = _newest(Path(output_dir).expanduser()) if output_dir and resume else None
    if places := Places.of(resumed) if resumed else home:
        values = places.filled_in(places.preferred(values, path.parent, changes, is_stored(path)))
    values = locate_paths(values, path.parent, changes)
    if resumed:
        values = _with_own_export(resumed, values)
    values = load.with_export_spelt_out(values, trust_code)
    if checkpoint := resumed or _pretrained_checkpoint(values):
        if checkpoint.manifest.config.model.language.family.whole_because and changes.keys() & _LANGUAGE_SOURCES:
            _section(values, "model.language").pop("init_method_std", None)  # As when that source could be read.
        config = _completed_from(checkpoint, values, is_resumed=bool(resumed))
    else:
        config = load.validated(values)
    check_remote_code(config.model, trust_code)
    return config


def with_stored_files(config: Config) -> Config:
    """Returns the config with the copies that `train` would take from a checkpoint, without checking that it fits."""
    modules = ("language", *config.model.encoders)
    if not (checkpoint := _newest(config.output_dir)):
        checkpoint, modules = _pretrained_checkpoint(config), config.checkpoint.pretrained_modules or modules
    return with_sources(config, own_copies(checkpoint, config, modules)) if checkpoint else config


def is_stored(path: Path) -> bool:
    """Tells whether a file holds the settings that a run wrote into its folder, edited since or not."""
    return any(_is_in_place(each) for each in (path, path.resolve()))


def _is_in_place(path: Path) -> bool:
    folder = path.parent
    if path.name != "config.yaml":
        return path.name == load.RESOLVED_CONFIG
    if path.read_bytes().startswith(load.STORED_MARK.encode()):
        return any((folder / name).exists() for name in ("checkpoints", "metrics.jsonl", ".lock"))
    # Format 1 wrote no mark. Beside a config.yaml of the user's, a run keeps its settings under the other name.
    return any(folder.glob(f"checkpoints/*/{MANIFEST}")) and not (folder / load.RESOLVED_CONFIG).exists()


def _run_around(path: Path, values: Values) -> Places | None:
    """Returns the places of the run in the file's folder, if the file describes that run and not a new one."""
    if not (output_dir := paths_in(values).get("output_dir")):
        return None
    is_as_written = (path.parent / "metrics.jsonl").exists() and load.is_stamped(path)
    if checkpoint := _newest(path.parent):
        places = Places.of(checkpoint)
        return places if is_as_written or output_dir in places.stored["output_dir"].paths else None
    return Places.of_config(values, path.parent) if is_as_written else None


def _newest(folder: Path) -> store.Checkpoint | None:
    with contextlib.suppress(ConfigError):  # Whoever needs the checkpoint will say what is wrong with it.
        return store.newest(folder)
    return None


def _pretrained_checkpoint(values: Values | Config) -> store.Checkpoint | None:
    if path := paths_in(values).get(key := "checkpoint.pretrained_checkpoint"):
        with contextlib.suppress(ConfigError):
            return store.find_at(Path(path).expanduser(), key)
    return None


def _with_own_export(checkpoint: store.Checkpoint, values: Values) -> Values:
    """Spells out the export that the run started from, if `model.from_pretrained` names it and it has gone."""
    places, source = Places.of(checkpoint), paths_in(values).get("model.from_pretrained")
    if not source or checkpoint.manifest.config.model.from_pretrained or exists(source):
        return values
    for name in ("language", *checkpoint.manifest.config.model.encoders):
        key = source_key(name)
        if any(places.knows(key, each) for each in (source, f"{source}/{name}")):
            _section(values, key.removesuffix(".from_pretrained")).setdefault("from_pretrained", places.find(key))
            _section(values, "model")["from_pretrained"] = None
    if not (model := _section(values, "model"))["from_pretrained"]:
        # The export had put the encoders in order, and an item's tokens follow that.
        encoders, order = _section(model, "encoders"), checkpoint.manifest.config.model.encoders
        model["encoders"] = {name: encoders[name] for name in order if name in encoders} | encoders
    return values


def _completed_from(checkpoint: store.Checkpoint, values: Values, is_resumed: bool) -> Config:
    """Validates the values. A module that comes from the checkpoint gets what it leaves out from the copy there."""
    places, paths, named = Places.of(checkpoint), paths_in(values), dict[str, str]()
    taken = None if is_resumed else _section(values, "checkpoint").get("pretrained_modules")
    for name in ("language", *checkpoint.manifest.config.model.encoders):
        key, copy = source_key(name), module_copy(checkpoint, name)
        source = paths.get(key) or (paths.get("model.from_pretrained") if name in ("language", "image") else None)
        if copy and source and places.is_own(key, source) and (not isinstance(taken, list) or name in taken):
            named[key] = source
            _section(values, key.removesuffix(".from_pretrained"))["from_pretrained"] = copy
            if name == "language" and values.get("tokenizer") is None:
                values["tokenizer"] = source
    return with_sources(load.validated(values), named)


def _section(values: Values, key: str) -> Values:
    """Returns a section of `values`, which is added if it is absent. One that is no mapping is left to validation."""
    for name in key.split("."):
        if values.get(name) is None:
            values[name] = {}
        values = section if isinstance(section := values[name], dict) else {}
    return values
