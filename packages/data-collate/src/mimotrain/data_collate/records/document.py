"""The document form: text without media."""

from ..modalities.registry import MODALITIES
from ..readers.text_stream import too_large
from ..settings import DataError
from .base import Document, RecordForm
from .record import COLUMNS_HINT, Record, as_text


class DocumentForm(RecordForm):
    """`{"text": ...}`."""

    def matches(self, record: Record) -> bool:
        return record.get("text") is not None

    def parse(self, record: Record) -> Document:
        options, values = record.options, record.values
        # A caption whose picture is not found must not pass for a document.
        for modality in MODALITIES:
            key = options.keys[modality][0]
            if record.get(modality) == "" or (modality in options.columns and key not in values):
                raise DataError(f"it has text, but no {modality} under {key!r}.")
        record.refuse_stray_media(record.get("text"))
        if "text" not in options.columns and values.get("text") is None:
            raise DataError(
                f"it has a caption, but no 'image' or 'audio' among its keys, {list(values)!r:.200}. {COLUMNS_HINT}"
            )
        text = as_text(record.get("text") if "text" in options.columns else values["text"], "its text")
        if len(text) > options.max_characters:
            raise DataError(too_large(options.max_characters))
        return Document(text)
