"""Turns one rank's error into one that every rank raises at the same point, so that they can still save."""

import traceback
from collections.abc import Callable
from typing import Any

from mimotrain.data_collate import DataError
from mimotrain.pretrain.records import RunError

_MARK = "raised_on_every_rank"


def raise_together(share: Callable[[Any], dict[int, Any]], error: Exception | None) -> None:
    """Raises on every rank if any has an `error`. Every rank must call this, with its world's `share`."""
    plain = isinstance(error, DataError | OSError)
    account = error and (
        isinstance(error, DataError),
        str(error) if plain else "".join(traceback.format_exception(error)),
    )
    accounts = share(account)
    if error:
        setattr(error, _MARK, True)
        raise error
    for rank, (in_the_data, text) in accounts.items():
        raise DataError(text) if in_the_data else RunError(f"rank {rank} failed: {text.rstrip()}")


def is_on_every_rank(error: Exception) -> bool:
    return isinstance(error, DataError | RunError) or hasattr(error, _MARK)
