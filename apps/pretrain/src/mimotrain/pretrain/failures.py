"""Decides which errors are the user's mistakes, and words them."""

import errno

from mimotrain.batchsize import BatchSizeError
from mimotrain.data_collate import DataError
from mimotrain.mimo_models import ModelError
from mimotrain.pgroups import LayoutError, report_failure
from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.records import RunError
from mimotrain.pretrain.terminal import printable

_MISTAKES = (ConfigError, BatchSizeError, LayoutError, ModelError, DataError)


def report(error: Exception) -> int:
    """Reports the error that ends a command, and returns the exit status. Only an unexpected one has a traceback."""
    if isinstance(error, (*_MISTAKES, RunError)):
        message = "error: " + "\n       ".join(map(printable, str(error).split("\n")))
        return report_failure(error, message, status=2 if isinstance(error, _MISTAKES) else 1, on_every_rank=True)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return report_failure(error, f"error: cannot write {error.filename or 'the logs'}: {error.strerror}.")
    return report_failure(error)
