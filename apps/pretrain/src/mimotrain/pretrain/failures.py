"""Makes a failed job end with one cause, however many ranks fail."""

import errno
import json
import os
import re
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

from mimotrain.batchsize import BatchSizeError
from mimotrain.data_collate.settings import DataError
from mimotrain.mimo_models.settings import ModelError
from mimotrain.pgroups.settings import LayoutError
from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.records import RunError
from mimotrain.pretrain.terminal import printable

MISTAKES = (ConfigError, BatchSizeError, LayoutError, ModelError, DataError)
_EXPLAINED = (*MISTAKES, RunError)

FOLDER_VARIABLE = "MIMOTRAIN_FAILURE_DIR"
"""Set by `--nproc`: ranks leave their failures there, and the launcher shows one after all of them have stopped."""

_LOST_PEER = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited")


@dataclass(frozen=True, order=True)
class Failure:
    """Sorts with the likeliest cause first."""

    lost_peer: bool
    """This rank only noticed that another one had gone."""
    time: float
    status: int
    text: str


def report(error: Exception) -> int:
    """Show an error, or hand it to the launcher, and return the exit status."""
    failure = _describe(error)
    if folder := os.environ.get(FOLDER_VARIABLE):
        # Renamed into place, because the launcher may stop this rank at any moment.
        draft = Path(folder, f"{os.getpid()}.tmp")
        draft.write_text(json.dumps(asdict(failure)))
        draft.rename(draft.with_suffix(".json"))
    elif not isinstance(error, _EXPLAINED):
        print(failure.text, file=sys.stderr, flush=True)
        _tell_torchrun(error)
    else:
        if _first_to_report():
            print(failure.text, file=sys.stderr, flush=True)
        _tell_torchrun(error.with_traceback(None))
    return failure.status


def collect(folder: Path) -> list[Failure]:
    """The failures that ranks have left in a folder."""
    return [Failure(**json.loads(path.read_text())) for path in folder.glob("*.json")]


def torchrun_folder() -> Path | None:
    """torchrun gives each rank a folder inside this one, which the machine's ranks share for this attempt."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parent.parent if error_file else None


def _describe(error: Exception) -> Failure:
    if isinstance(error, _EXPLAINED):
        text = "error: " + "\n       ".join(map(printable, str(error).split("\n")))
        return Failure(False, time.time(), 2 if isinstance(error, MISTAKES) else 1, text)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(False, time.time(), 1, f"error: cannot write {error.filename or 'the logs'}: {error.strerror}.")
    text = "".join(traceback.format_exception(error)).rstrip()
    if "RANK" in os.environ:
        text = f"Rank {os.environ['RANK']} failed:\n{text}"
    return Failure(bool(_LOST_PEER.search(str(error))), time.time(), 1, text)


def _first_to_report() -> bool:
    """Every rank meets the same mistake. Waiting for rank 0 would lose it when torchrun stops rank 0 first."""
    if not (folder := torchrun_folder()):
        return os.environ.get("RANK", "0") == "0"
    try:
        (folder / "mistake-reported").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _tell_torchrun(error: Exception) -> None:
    """torchrun ends its output with the first traceback that a rank recorded."""
    if torchrun_folder() and not _LOST_PEER.search(str(error)):
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        get_error_handler().record_exception(error)
