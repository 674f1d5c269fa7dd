"""What an export with a folder for each module records, so that `from_pretrained` gives the same model again.

Settings for which transformers' class has no place go in config.json, under a key that transformers ignores.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, JsonValue, PositiveInt, ValidationError

from ..errors import ModelError, UnsupportedOption
from ..lazy import PreTrainedConfig

CONFIG_KEY = "mimotrain"
PROJECTOR_FILE = "projector.safetensors"
PART_FILES = {"tower": "model.safetensors", "projector": PROJECTOR_FILE}
ENCODERS_KEY = "mimotrain_encoders"
"""In the config of the export as a whole: the names of the encoders' folders, in their order."""
JOINED = "joined"
"""The `model_type` of an export that carries its own class."""
OWN_CLASS = "own_class"
"""The `model_type` of the folder of an encoder that is a class of the user's."""

type TypeName = Annotated[str, Field(pattern=r"^\w+$")]
"""That of a family or of a kind of projector. A class of the user's would need a colon."""


class Recorded(BaseModel, extra="forbid"):
    """A config.json may be anyone's, so no setting that it gives can name code."""

    key: ClassVar[str] = CONFIG_KEY

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, Any]:
        try:
            return cls.model_validate(getattr(config, cls.key, {})).model_dump(exclude_none=True)
        except ValidationError as error:
            place = ".".join(map(str, (cls.key, *error.errors()[0]["loc"])))
            raise UnsupportedOption(f"a value for {place} in its config.json that no export writes.") from None


class RecordedLanguage(Recorded):
    """M-RoPE, which a model that is exported as a plain text model had beside its tower."""

    architecture: str | None = None
    mrope_section: tuple[int, int, int] | None = None


class RecordedProjector(Recorded):
    type: TypeName
    pool: PositiveInt
    bias: bool


class RecordedEncoder(Recorded):
    type: TypeName | None = None
    num_layers: PositiveInt | None = None
    """With the blocks after the feature layer, which the files lack. They decide whether a norm follows it."""
    feature_layer: int | None = None
    keep_class_token: bool | None = None
    projector: RecordedProjector | None = None
    processor: dict[str, JsonValue] | None = None
    video_processor: dict[str, JsonValue] | None = None
    """The saved processors lack what only the data loader heeds, such as the rate of a list of frames."""


class RecordedClass(BaseModel, extra="forbid"):
    """A tower or a projector of the user's own."""

    type: Annotated[str, Field(pattern=r"^[\w.]+:[\w.<>]+$")]
    """Its copy, by its name in the folder of the export as a whole. It is run only if the user asks."""
    options: dict[str, JsonValue]
    pool: PositiveInt
    buffers: dict[str, bool]
    """Whether each is persistent."""


class RecordedClasses(Recorded):
    key = "mimotrain_classes"
    tower: RecordedClass | None = None
    projector: RecordedClass | None = None


def recorded_classes(source: str, config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns each `RecordedClass` in the content of `source`'s config.json, by its part."""
    try:
        return RecordedClasses.read(SimpleNamespace(**config))
    except UnsupportedOption as error:
        raise ModelError(f"{source} has {error}") from None


def buffers_file(weights: str) -> str:
    """Returns the name of the file beside `weights` with the buffers that `load_state_dict` would refuse."""
    return weights.replace(".", "-buffers.")


def projector_width(config: PreTrainedConfig) -> int | None:
    """Returns the width of the language model that the projector of a whole model, or of a tower's folder, fits."""
    return (
        config.text_config.hidden_size if hasattr(config, "text_config") else getattr(config, "out_hidden_size", None)
    )
