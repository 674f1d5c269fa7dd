"""Keeps text from files and data from acting on a terminal."""

import re

# Control characters, the marks that reorder a line, and surrogates, which no stream can encode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns `text` as one line, with control characters spelt out as in Python."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
