"""Takes the fields that `data.keep_columns` names from a record."""

import json
import math
import re
from decimal import Decimal

import numpy as np

from ..readers.base import column_key
from ..settings import DataError
from .record import Record

_LARGEST_EXACT = 2**53
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,\d+")
_TRUTH = {"true": 1.0, "false": 0.0}


def take_kept(record: Record, *, from_cells: bool) -> dict[str, object]:
    """Returns the kept fields as JSON, and counts them as read. `from_cells` says that the file has only text."""
    kept = {}
    for name in record.options.keep_columns:
        value = record.values.get(key := column_key(name))
        if value is None or (from_cells and isinstance(value, str) and not value):
            raise DataError(f"it has no {name!r}, which data.keep_columns names.")
        try:
            kept[name] = json.loads(json.dumps(value, default=_plain))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"its {name!r} is {value!r:.80}, but data.keep_columns takes what JSON can hold."
            ) from error
        if is_number(kept[name], from_cells=from_cells) and not math.isfinite(as_number(kept[name])):
            raise DataError(f"its {name!r}, which data.keep_columns names, is {value!r:.40}: not a finite number.")
        record.take_key(key)
    return kept


def is_number(value: object, *, from_cells: bool) -> bool:
    """Tells whether a float64 can stand for a value. It cannot for a long id, whose last digits it would lose."""
    if isinstance(value, str) and not from_cells:
        return False
    try:
        number = as_number(value)
    except ValueError:
        return False
    return abs(number) < _LARGEST_EXACT or not str(value).removeprefix("-").isdigit()


def has_decimal_comma(value: object) -> bool:
    """Tells a text such as `0,5` or `1,250`. It is meant as a number, but does not say as which."""
    return isinstance(value, str) and bool(_DECIMAL_COMMA.fullmatch(value))


def as_number(value: object) -> float:
    """Returns a number or a boolean, or the text of one, as a float. Raises ValueError for any other value."""
    text = str(value).lower()
    return _TRUTH[text] if text in _TRUTH else float(text)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError(type(value).__name__)
