"""The speech form: a row of a speech corpus, whose text has one of that field's own names."""

from .base import Conversation, RecordForm
from .caption import captioned
from .record import Record


class SpeechForm(RecordForm):
    """`{"audio": ..., "transcription": ...}`, read as a caption pair. NeMo's manifests say `text`, and are one."""

    columns = ("transcription", "transcript", "sentence")

    def matches(self, record: Record) -> bool:
        return bool(record.first_key(*self.columns) and record.media["audio"])

    def parse(self, record: Record) -> Conversation:
        return captioned(record, record.take_key(*self.columns))
