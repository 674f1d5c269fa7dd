"""The settings of the data, and the error that bad data raises. Imports neither torch nor transformers."""

from typing import Annotated, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

type Columns = dict[
    Literal["image", "audio", "video", "text", "messages", "prompt", "completion", "chosen", "rejected"], str
]
type Format = Literal["json", "jsonl", "csv", "tsv", "parquet", "webdataset", "coco", "pairs", "megatron", "text"]

# A setting's role, from which a trainer can tell whether it may change at a resume.
T = TypeVar("T")
ChoosesSamples = Annotated[T, "samples"]
PreparesInputs = Annotated[T, "input"]
SteersTraining = Annotated[T, "steering"]

BYTE_TOKENIZER_SIZE = 263
"""The tokens of the built-in tokenizer, for those who need not load it."""

RESERVED_TEMPLATE_NAMES = frozenset(
    {"messages", "conversations", "tools", "chat_template"}
    | {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"}
)
"""What `chat_template_kwargs` cannot set, because a record or the tokenizing of it does."""


class DataError(ValueError):
    """A mistake in the data or its settings. The message is written for the user, and needs no traceback."""


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class Synthetic(_Settings):
    """Random tokens and noise pictures, for benchmarks."""

    count: PositiveInt = 1024
    """The number of samples."""

    mean_length: PositiveInt | None = None
    """Tokens in a sample, placeholders included. Lengths spread evenly by up to half of it either way, within
    `seq_length`. By default, every sample is `seq_length` long."""

    images_per_sample: Annotated[float, Field(ge=0)] = 0
    """The mean: with 0.25, every fourth sample has an image."""

    target_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of each sample's text tokens that are targets."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class Source(_Settings):
    """One data set, named by `path`, `dataset` or `synthetic`."""

    path: str | None = None
    """A file, folder or glob; a folder written by `save_to_disk`; or the prefix of a .bin/.idx pair."""

    format: Format | None = None
    """How the files of `path` are read, whatever their extension and content. In a folder, it chooses the files."""

    dataset: str | None = None
    """What `datasets.load_dataset` takes: a Hugging Face name, a folder, or a format such as `parquet`."""

    subset: str | None = None
    """The configuration of `dataset`."""

    data_files: str | tuple[str, ...] | None = None
    """The files of `dataset`."""

    split: str | None = None
    """The split of `dataset` or of a saved folder. By default, `train`."""

    synthetic: Synthetic | None = None

    weight: Annotated[float, Field(gt=0)] | None = None
    """This source's share of the samples, relative to the other weights."""

    name: Annotated[str, Field(pattern=r"^\w[\w .+-]*$")] | None = None
    """Logs the source's own loss, as `loss/NAME` or `valid_loss/NAME`. Sources with the same name share one."""

    preprocess: str | None = None
    """`FILE.py:FUNCTION` or `MODULE:FUNCTION`, which takes a record and returns one or several, or None to drop it."""

    columns: Columns | None = None
    """Replaces `data.columns`."""

    media_root: str | None = None
    """Replaces `data.media_root`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.path, self.dataset, self.synthetic].count(None) != 2:
            raise ValueError("a source needs exactly one of path, dataset and synthetic")
        unused = [] if self.dataset else ["subset", "data_files"]
        unused += ["split", "preprocess", "columns", "media_root"] if self.synthetic else []
        if self.format and self.path is None:
            raise ValueError("format goes with path alone")
        if given := [key for key in unused if getattr(self, key) is not None]:
            raise ValueError(f"{given[0]} does not go with {'synthetic' if self.synthetic else 'path'}")
        return self

    def __str__(self) -> str:
        return self.path if self.path is not None else self.dataset or "synthetic data"

    def __repr__(self) -> str:
        return repr(self.model_dump(exclude_defaults=True))


Sources = str | Source | tuple[str | Source, ...]


def list_sources(sources: Sources) -> list[Source]:
    """Returns the entries of `data.train` or `data.valid` as a list, with each bare path made a `Source`."""
    entries = sources if isinstance(sources, tuple | list) else [sources]
    return [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]


class DataSettings(_Settings):
    """Where the records are, and what happens to those that cannot be used."""

    train: ChoosesSamples[Sources]
    """A file, folder or glob; a source with options; or a list of these, which is a blend if they have weights."""

    valid: SteersTraining[Sources | None] = None
    """Held-out data, in the same forms as `train`, without weights."""

    valid_fraction: ChoosesSamples[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """In place of `valid`: holds about this share of `train` out, by a hash of each record's media, prompt or text."""

    max_valid_samples: SteersTraining[PositiveInt | None] = None
    """Evaluates at most this many of the held-out samples, chosen by a hash. The others are not trained on either."""

    media_root: ChoosesSamples[str | None] = None
    """The folder that media paths are relative to. By default, the folder of the file that names them."""

    columns: ChoosesSamples[Columns] = {}
    """The data's own names for image, audio, video, text, messages, prompt, completion, chosen or rejected:
    `{image: photo}`."""

    keep_columns: ChoosesSamples[tuple[Annotated[str, Field(min_length=1)], ...]] = ()
    """Fields that every record has, and that an objective of your own finds in `batch["columns"]`: `[reward]`."""

    caption_prompt: ChoosesSamples[str] = ""
    """The question that goes with the media of a caption pair."""

    chat_template: ChoosesSamples[str | None] = None
    """How turns become text: a Jinja template, or `plain` for LLaVA's caption format (the media, then the answer and
    a newline). By default, the tokenizer's own."""

    chat_template_kwargs: ChoosesSamples[dict[str, JsonValue]] = {}
    """Variables for the chat template, as `apply_chat_template` takes them: `{enable_thinking: false}`."""

    trust_special_tokens: ChoosesSamples[bool] = False
    """Read the name of a special token in a record as that token, for data that is already formatted. By default it
    stays text."""

    seq_length: PreparesInputs[PositiveInt] = 2048
    """The most tokens in a conversation, or in a pair's prompt and one answer, placeholders included; and the length
    of a window of plain text."""

    truncate: ChoosesSamples[bool] = False
    """Cut the end off a conversation longer than `seq_length`, which is otherwise a bad record. Media are never cut."""

    on_bad_record: SteersTraining[Literal["error", "skip"]] = "error"
    """Stop at a record that cannot be used, or keep its place in the order and learn nothing from it."""

    max_bad_records: SteersTraining[NonNegativeInt] = 100
    """The most distinct records of one data set that may be skipped."""

    max_image_pixels: SteersTraining[PositiveInt] = 250_000_000
    """A larger image is a bad record, refused from its header."""

    max_video_pixels: SteersTraining[PositiveInt] = 2_000_000_000
    """A video whose chosen frames have more pixels in all, before any resizing, is a bad record."""
    max_audio_seconds: SteersTraining[Annotated[float, Field(gt=0)]] = 3600
    """A longer clip is a bad record, refused from its header."""

    max_record_characters: SteersTraining[PositiveInt] = 50_000_000
    """A record with more text is refused before it is tokenized. Plain text files may have any size."""

    cache_dir: SteersTraining[str | None] = None
    """Where indexes are kept. By default, mimotrain/index under $XDG_CACHE_HOME or ~/.cache."""

    index_workers: SteersTraining[PositiveInt | None] = None
    """Processes that build an index, which is the same for any number. By default, one for each core."""

    num_workers: SteersTraining[NonNegativeInt | None] = None
    """Processes per rank that decode media ahead of training. Each holds one step of them in shared memory. With 0,
    training does it. Default: 4 on a GPU, else 0."""

    @field_validator("train", "valid", mode="before")
    @classmethod
    def _parse_sources(cls, value: object) -> object:
        # Left to the union, pydantic would report a misspelt option as "not a string".
        if not isinstance(value, list | tuple):
            return _parse_source(value, "") if isinstance(value, dict) else value
        entries = tuple(_parse_source(entry, f"entry {number}: ") for number, entry in enumerate(value, start=1))
        if not entries:
            raise ValueError("the list is empty")
        if len({source.weight is None for source in list_sources(entries)}) > 1:
            raise ValueError("some entries have a weight and some have none. Give one to each, as {path: P, weight: W}")
        return entries

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_reserved(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(RESERVED_TEMPLATE_NAMES.intersection(value)):
            raise ValueError(f"{reserved[0]} is set for each record, and cannot be given here")
        return value

    @field_validator("valid")
    @classmethod
    def _refuse_weights(cls, value: Sources | None) -> Sources | None:
        if value and any(source.weight for source in list_sources(value)):
            raise ValueError("weights have no effect here, because evaluation reads every sample once. Remove them")
        return value

    @model_validator(mode="after")
    def _check_held_out(self) -> Self:
        if self.valid and self.valid_fraction:
            raise ValueError("data.valid and data.valid_fraction each say what is held out. Remove one of them")
        if self.max_valid_samples and not self.held_out_from:
            raise ValueError("max_valid_samples has nothing to limit. Set data.valid or data.valid_fraction")
        return self

    @property
    def held_out_from(self) -> Sources | None:
        """The sources that the held-out samples come from, if there are any."""
        return self.train if self.valid_fraction else self.valid


def _parse_source(entry: object, where: str) -> str | Source:
    """Validates one entry of a list of sources. `where` opens the message of an error."""
    if isinstance(entry, str | Source):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"{where}{entry!r} is neither a path nor a mapping such as {{path: P, weight: W}}")
    try:
        return Source.model_validate(entry)
    except ValidationError as error:
        problem = error.errors()[0]
        key, cause = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            keys = (Synthetic if len(problem["loc"]) > 1 else Source).model_fields
            cause = f"not a setting. The keys here are {', '.join(keys)}"
        raise ValueError(f"{where}{key}: {cause}" if key else where + cause) from None
