"""What a user sets about data, and the error that bad data raises. Imports no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt


class DataError(ValueError):
    """A mistake in the data or its settings. The message is written for the user, and needs no traceback."""


class DataSettings(BaseModel):
    """Where the records are, and what happens to those that cannot be used."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    train: str
    """A file, folder or glob of LLaVA conversations (JSON or JSON Lines) or plain text."""

    valid: str | None = None
    """Held-out data, in the same forms as `train`."""

    media_root: str | None = None
    """The folder that media paths are relative to. By default, the folder of the file that names them."""

    chat_template: str | None = None
    """How turns become text: a Jinja template, or `plain` for LLaVA's caption format (the media, then the answer and
    a newline). By default, the tokenizer's own."""

    seq_length: PositiveInt = 2048
    """The most tokens in a conversation, placeholders included; and the length of a window of plain text."""

    truncate: bool = False
    """Cut the end off a conversation longer than `seq_length`, which is otherwise a bad record. Media are never cut."""

    on_bad_record: Literal["error", "skip"] = "error"
    """Stop at a record that cannot be used, or keep its place in the order and learn nothing from it."""

    max_bad_records: NonNegativeInt = 100
    """The most distinct records of one data set that may be skipped."""

    num_workers: NonNegativeInt = 0
    """Processes per rank that decode media ahead of training. With 0, the training process does it."""
