"""Lists the record forms, and parses a record by the first that it matches."""

from ..settings import DataError
from .base import Conversation, Document, RecordForm
from .caption import CaptionForm
from .document import DocumentForm
from .media_finder import MediaFinder
from .messages import MessagesForm
from .record import COLUMNS_HINT, ParseOptions, Record

FORMS: tuple[RecordForm, ...] = (MessagesForm(), CaptionForm(), DocumentForm())
"""In the order in which they are tried."""


def parse_record(raw: object, options: ParseOptions, finder: MediaFinder) -> Conversation | Document:
    """Returns what a reader's record holds. Raises DataError with the cause; the caller knows the record's name."""
    if isinstance(raw, DataError):
        raise raw
    if not isinstance(raw, dict):
        raise DataError(f"the record is {raw!r:.80}, not a JSON object.")
    record = Record(raw, options, finder)
    if record.values.get("video") or record.values.get("videos"):
        raise DataError("it has 'video', but images and audio are the only media that can be read.")
    for form in FORMS:
        if form.matches(record):
            return form.parse(record)
    keys = options.keys["messages"] + options.keys["text"]
    if empty := [key for key in keys if key in record.values]:
        raise DataError(f"its {empty[0]!r} has no value.")
    wanted = ", ".join(map(repr, keys))
    raise DataError(f"it has none of {wanted} among its keys, {list(record.values)!r:.200}. {COLUMNS_HINT}")
