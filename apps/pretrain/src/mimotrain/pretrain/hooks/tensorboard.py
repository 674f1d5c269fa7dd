"""Writes TensorBoard's event files."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from mimotrain.pretrain.hooks.lines import Line, LineHook, numbers_of
from mimotrain.pretrain.records import RunInfo


class TensorBoardHook(LineHook):
    """Writes each value of a line as a scalar, under the name that it has in metrics.jsonl."""

    def __init__(self, folder: Path, interval: int) -> None:
        super().__init__(interval)
        self.folder = folder
        self._writer: SummaryWriter | None = None

    def before_run(self, info: RunInfo) -> None:
        self._writer = SummaryWriter(str(self.folder), purge_step=info.progress.step + 1, flush_secs=10)

    def write(self, line: Line) -> None:
        assert self._writer, "before_run comes first"
        for name, value in numbers_of(line).items():
            if name != "step":
                self._writer.add_scalar(name, value, line["step"])

    def after_run(self) -> None:
        if self._writer:
            self._writer.close()
