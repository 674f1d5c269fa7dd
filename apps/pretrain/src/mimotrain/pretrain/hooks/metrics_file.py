"""Writes metrics.jsonl."""

import json
import math
from pathlib import Path

from mimotrain.pretrain.hooks.lines import Line, LineHook
from mimotrain.pretrain.records import RunInfo


class MetricsFileHook(LineHook):
    """Appends one JSON object per line. JSON has no NaN or infinity, so those are written as null."""

    def __init__(self, path: Path, interval: int) -> None:
        super().__init__(interval)
        self.path = path

    def before_run(self, info: RunInfo) -> None:
        """Drops the steps that this run will take again, so that the file holds each step once."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        with self.path.open("r+b") as file:
            end = 0
            for line in file:
                # A run that was killed leaves half a line. Damage further up must not cost the lines after it.
                if not line.endswith(b"\n") or _is_after(line, info.progress.step):
                    break
                end += len(line)
            file.truncate(end)

    def write(self, line: Line) -> None:
        finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in line.items()}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")


def _is_after(line: bytes, step: int) -> bool:
    try:
        return bool(json.loads(line)["step"] > step)
    except (ValueError, TypeError, KeyError):
        return False
