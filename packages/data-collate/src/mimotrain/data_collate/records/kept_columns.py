"""Takes the fields that `data.keep_columns` names from a record."""

import json
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from ..readers.base import column_key
from ..settings import DataError
from .record import Record

_LARGEST = float(np.finfo(np.float32).max)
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
        if _is_number(kept[name], from_cells) and not abs(as_number(kept[name])) <= _LARGEST:
            raise DataError(f"its {name!r}, which data.keep_columns names, is {value!r:.40}: not a finite float32.")
        record.take_key(key)
    return kept


def other_than_numbers(kept: Mapping[str, object], *, from_cells: bool) -> set[str]:
    """Returns the names of the values that are neither numbers nor booleans."""
    return {name for name, value in kept.items() if not _is_number(value, from_cells)}


def as_number(value: object) -> float:
    """Returns a number or a boolean, or the text of one, as a float. Raises ValueError for any other value."""
    text = str(value).lower()
    return _TRUTH[text] if text in _TRUTH else float(text)


def _is_number(value: object, from_cells: bool) -> bool:
    if not (from_cells and isinstance(value, str)):
        return isinstance(value, int | float)
    try:
        as_number(value)
    except ValueError:
        return False
    return True


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError(type(value).__name__)
