"""Finds a pretrained model's files, in a folder or on the hub, and reports how far a download has come."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..lazy import PreTrainedConfig, huggingface_hub, transformers
from .adapter_config import WAY_OUT, AdapterConfig
from .module_folders import JOINED, OWN_CLASS
from .remote_code import code_files, remote_classes

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
ENCODER_ADAPTERS = "encoders"
"""In the adapter of a joined model: the folder that has each encoder's part again, as an adapter of that tower."""
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")

NO_CLASS_FILE = "no_class.txt"
"""In an export's folder that has no config.json, it says why, and what to do."""

MODEL_TYPE_ALIASES: dict[str, str] = {}
"""Families enter here any `model_type` that transformers lacks, with the one whose class computes the same."""

type Report = Callable[[str, int, int], None]

# Files are fetched when they are first read, which is anywhere in this package, so no argument could reach them all.
_report: ContextVar[Report | None] = ContextVar("report", default=None)


@contextlib.contextmanager
def reporting_downloads(report: Report) -> Iterator[None]:
    """In the block, a download draws no bar. It calls `report` with a description, its megabytes so far, and in all."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def _reporting_bar(what: str, report: Report) -> type:
    from huggingface_hub.utils.tqdm import tqdm

    furthest = 0  # A download may have two bars: for the bytes received, and for those written.

    class Bar(tqdm):
        def __init__(self, *args: object, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self._megabytes = (options.get("total") or 0) // 10**6

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            report(what, furthest // 10**6, self._megabytes)

    return Bar


def find_file(source: str, name: str) -> Path | None:
    """Returns the model's file called `name`, downloaded if need be, or None if it has none."""
    if not _cached(source, name):  # For a file that is in the cache, the hub's client falls back by itself.
        source = readable(source)
        if _is_known_to_lack(source, name) and must_use_cache(source, "config.json"):
            return None
    if Path(source).is_dir():
        path = Path(source, name)
        return path if path.is_file() else None
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    report = _report.get()
    bar = _reporting_bar(f"Downloading {source}/{name}, MB", report) if report else None
    try:
        return Path(huggingface_hub.hf_hub_download(source, name, tqdm_class=bar))
    except (EntryNotFoundError, HfHubHTTPError, OSError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        # Without a connection, a model whose config is in the cache is taken to be there in full.
        unreachable = status is None and isinstance(error, LocalEntryNotFoundError)
        if name != "config.json" and (status == 404 or unreachable):
            return None
        raise _unreadable(source, cause) from None


def is_at_hand(source: str) -> bool:
    """Tells whether the model's config can be read without a download."""
    if Path(source).is_dir():
        with contextlib.suppress(ModelError):  # Reading the config raises it again.
            source = _named_base(source) or source
    return Path(source).is_dir() or bool(_cached(source, "config.json"))


def readable(source: str) -> str:
    """Returns `source` or, while the hub is down, its folder in the cache, provided that has all of the weights.

    The hub's client would retry for half a minute and then fail, for each file that the model merely might have.
    """
    for name in _WEIGHT_FILES:
        if found := _cached(source, name) or _whole_index(source, name):
            return str(found.parent) if must_use_cache(source, found.name) else source
    return source


def must_use_cache(source: str, name: str) -> bool:
    """Tells whether a file of a model on the hub is in the cache, while the hub is busy, down or out of reach."""
    if not _cached(source, name):
        return False
    from huggingface_hub.errors import HfHubHTTPError

    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(source, name))
    except HfHubHTTPError as error:
        return error.response.status_code == 429 or error.response.status_code >= 500
    except Exception:  # Its transport raises types of its own.
        return True
    return False


def _cached(source: str, name: str) -> Path | None:
    if Path(source).is_dir():
        return None
    try:
        found = huggingface_hub.try_to_load_from_cache(source, name)
    except ValueError:  # It is no name on the hub either.
        return None
    return Path(found) if isinstance(found, str) else None


def _is_known_to_lack(source: str, name: str) -> bool:
    """Tells whether the cache has noted that the hub's model has no such file."""
    if not _cached(source, "config.json"):
        return False
    return not isinstance(huggingface_hub.try_to_load_from_cache(source, name), str | None)


def _whole_index(source: str, name: str) -> Path | None:
    """Returns the cached index of the shards of `name`, if they are all beside it."""
    if not (index := _cached(source, f"{name}.index.json")):
        return None
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return index if all((index.parent / shard).is_file() for shard in shards) else None


def adapter_config(source: str) -> AdapterConfig | None:
    """Returns the config of the peft adapter that `source` holds, if it holds one. Raises unless it can be merged."""
    path = find_file(source, "adapter_config.json")
    return AdapterConfig.read(path, source) if path else None


def base_of(source: str) -> str:
    """Returns where a model's config and weights are: in `source`, or in the base of the adapter that it is."""
    if (base := _named_base(source)) is None:
        return source
    try:
        has_config = find_file(base, "config.json") is not None
    except ModelError as error:
        raise ModelError(f"{source} is a peft adapter, and its base_model_name_or_path is not there: {error}") from None
    if adapter_config(base):
        raise ModelError(f"{source} is a peft adapter, and so is its base {base}. {WAY_OUT}")
    if not has_config:
        raise ModelError(f"{source} is a peft adapter, and its base {base} has no config.json.")
    return base


def _named_base(source: str) -> str | None:
    """As in transformers, an adapter in a folder with a model goes with that one, whichever it names."""
    if not (config := adapter_config(source)):
        return None
    if Path(source, "config.json").is_file() and any(any(Path(source).glob(each)) for each in _WEIGHTS):
        return None
    if (own := encoder_folder(source)) != source:
        return own
    if not (base := config.base_model_name_or_path):
        raise ModelError(f"{source} is a peft adapter that names no base. Set its base_model_name_or_path.")
    for inner in ("base", "base/language"):  # An export that holds its base may have moved since.
        if base.endswith(f"/{inner}") and Path(source, inner, "config.json").is_file():
            base = str(Path(source, inner))
            break
    # The language model's keys are the same in its own folder. Those of encoders have `ENCODER_ADAPTERS`.
    has_own_folder = Path(base, "language/config.json").is_file() and is_joined(base)
    return str(Path(base, "language")) if has_own_folder else base


def encoder_folder(source: str) -> str:
    """Returns `source`, unless it is one of an export's `ENCODER_ADAPTERS`: then that encoder's folder in the base."""
    path = Path(source)
    base = path.parent.parent / "base" / path.name
    is_adapter = path.parent.name == ENCODER_ADAPTERS and (path / "adapter_config.json").is_file()
    return str(base) if is_adapter and (base / "config.json").is_file() else source


def raw_config(source: str) -> dict[str, Any]:
    """Returns what a model's config.json holds. Nothing if it is absent or damaged, which `read_config` reports."""
    try:
        path = find_file(source, "config.json")
    except ModelError:
        return {}
    return _json_object(path) if path else {}


def _json_object(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return {}


def is_joined(source: str) -> bool:
    """Tells whether the model is an export that carries its own class."""
    return raw_config(source).get("model_type") == JOINED


def tokenizer_source(source: str) -> str | None:
    """Returns where a model's tokenizer is, if it has one. An adapter without one has its base's."""
    return _holder(source, ("tokenizer_config.json", "tokenizer.json"))


def processor_source(source: str) -> str | None:
    """Returns where a model's processors are, if it has any. An adapter without any has its base's."""
    read_config(source)  # A model that has moved must not pass for one without a processor.
    holder = _holder(source, _PROCESSORS)
    return readable(holder) if holder else None


def _holder(source: str, names: Sequence[str]) -> str | None:
    if any(find_file(source, name) for name in names):
        return source
    return None if (base := base_of(source)) == source else _holder(base, names)


def read_config(source: str) -> PreTrainedConfig:
    """Returns the model's config as transformers reads it: a config.json leaves out its class's defaults."""
    source = base_of(source)
    if not (path := find_file(source, "config.json")):
        if Path(source, NO_CLASS_FILE).is_file():
            cause = Path(source, NO_CLASS_FILE).read_text(errors="replace").strip()
            raise ModelError(f"from_pretrained {source} is an export that cannot be read as one model: {cause:.600}")
        raise ModelError(f"from_pretrained {source} has no config.json. Give a model's folder, or its name on the hub.")
    if (values := _json_object(path)).get("model_type") == OWN_CLASS:
        return transformers.PreTrainedConfig(**values)
    if values.get("model_type") == JOINED:
        raise ModelError(f"{source} is an export of several modules. Name it in model.from_pretrained, without sizes.")
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns about parts that we do not use, such as a text tower.
    try:
        if alias := MODEL_TYPE_ALIASES.get(str(values.get("model_type"))):
            return transformers.AutoConfig.for_model(**values | {"model_type": alias})
        if remote_classes(values):  # Its own class is code, which is not run here.
            return transformers.PreTrainedConfig(**values)
        return transformers.AutoConfig.from_pretrained(readable(source), trust_remote_code=False)
    except Exception as error:  # Its validators raise types of their own.
        raise _unreadable(source, error) from None
    finally:
        transformers.logging.set_verbosity(level)


def _unreadable(source: str, error: BaseException) -> ModelError:
    if source.startswith(("/", ".")) and not Path(source).is_dir():  # No name on the hub starts so.
        return ModelError(f"from_pretrained {source} is not a folder.")
    cause = " ".join(str(error).strip().split("\n")[:3]).strip()[:400]
    return ModelError(f"from_pretrained {source} cannot be read, as a folder or from the hub: {cause}")


def config_files(source: str) -> list[Path]:
    """Returns a model's files that describe it and its processors. A copy of them serves where no weights are read."""
    base = base_of(source)
    places = dict.fromkeys(("", "generation_"), base)
    places |= dict.fromkeys(
        ("processor_", "preprocessor_", "video_preprocessor_"), _holder(source, _PROCESSORS) or base
    )
    configs = [path for kind, place in places.items() if (path := find_file(place, f"{kind}config.json"))]
    return configs + code_files(raw_config(base), lambda name: find_file(base, name))
