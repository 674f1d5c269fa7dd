"""Counts what a user should know about a source's records, though it does not make them bad."""

import reprlib
from typing import Literal

type Kind = Literal[
    "ignored",
    "no targets",
    "empty answer",
    "blank",
    "spelt token",
    "lone marker",
    "markup",
    "unscaled box",
    "turned boxes",
    "truncated",
    "no rate",
    "no number",
]

_MOST_NOTES = 200
_OTHER_KEYS = "(and others)"
_MESSAGES: dict[Kind, str] = {
    "ignored": "the key {subject} is ignored in {count:,} record(s), such as {example}.",
    "no targets": "{count:,} sample(s) have no targets, and teach nothing, such as {example}.",
    "empty answer": "{count:,} conversation(s) have an empty answer, which teaches the model to stop at once, such as "
    "{example}.",
    "blank": "{count:,} blank document(s) are left out, such as {example}.",
    "spelt token": "{count:,} record(s) or text(s) spell out a special token, which is trained as plain text, such as "
    "{example}. If the data is already formatted with such tokens, set data.trust_special_tokens=true.",
    "lone marker": "{count:,} conversation(s) have a marker but no such file for it, so it is trained as plain text, "
    "such as {example}.",
    "markup": "{count:,} record(s) hold the media markup of another trainer or model, which stands for no media here "
    "and is trained as it is written, such as {example}. With the source's preprocess, remove it, or write <image>, "
    "<video> or <audio> in its place and list the file.",
    "unscaled box": "{count:,} conversation(s) spell out a box on an image that is resized, such as {example}. The "
    "model counts in the pixels of the resized image, and such numbers are not scaled. Unless they are for that size, "
    "write <bbox> and give them in 'objects'.",
    "turned boxes": "{count:,} conversation(s) have boxes on an image that its EXIF tag turns or mirrors, such as "
    "{example}. They are taken to be on the upright image, as a viewer shows it.",
    "no rate": "{count:,} list(s) of frames have no rate, and the model is told a guess, such as {example}. Give the "
    "record an 'fps', or set the encoder's video_processor.fps.",
    "no number": "the kept column {subject} has numbers, but batches get it as a list, because {count:,} sample(s) "
    "have another value, such as {example}. For a tensor, make those numbers with the source's preprocess.",
    "truncated": "cut {count:,} of {conversations:,} conversations to {seq_length} tokens, such as {example}.",
}
_SHORT = reprlib.Repr(maxlevel=2, maxstring=60, maxother=60)


class Notes:
    """Holds a count and the first example of each note, in bounded memory."""

    def __init__(self) -> None:
        self._notes: dict[tuple[Kind, str], tuple[int, str]] = {}
        self.conversations = self.videos = 0
        self.list_columns: set[str] = set()
        """The kept columns with a value that is no number."""
        self.number_columns: set[str] = set()
        """Those with a value that is one, or is meant as one."""

    def add(self, kind: Kind, name: str, value: object = None, subject: str = "") -> None:
        """Counts the record called `name`. The `subject` of an ignored key is the key."""
        is_first = (kind, subject) not in self._notes
        self._count(kind, subject, 1, f"{name}: {_SHORT.repr(value):.120}" if is_first and value is not None else name)

    def merge(self, later: "Notes") -> None:
        self.conversations += later.conversations
        self.videos += later.videos
        self.list_columns |= later.list_columns
        self.number_columns |= later.number_columns
        for (kind, subject), (count, example) in later._notes.items():
            self._count(kind, subject, count, example)

    def warnings(self, source: str, seq_length: int) -> list[str]:
        """Returns a sentence for each note."""
        facts = {"conversations": self.conversations, "seq_length": seq_length}
        return [
            f"{source}: " + message.format(subject=f"{subject!r:.80}", count=count, example=example, **facts)
            for wanted, message in _MESSAGES.items()
            for (kind, subject), (count, example) in self._notes.items()
            if kind == wanted and (kind != "no number" or subject in self.number_columns)
        ]

    def _count(self, kind: Kind, subject: str, count: int, example: str) -> None:
        if subject and len(self._notes) >= _MOST_NOTES and (kind, subject) not in self._notes:
            subject = _OTHER_KEYS
        before, first = self._notes.get((kind, subject), (0, example))
        self._notes[kind, subject] = before + count, first
