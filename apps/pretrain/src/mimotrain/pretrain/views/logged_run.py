"""What a run's folder says of it, without its checkpoints, data or models."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mimotrain.pretrain.config import ConfigError, flattened, yaml_text
from mimotrain.pretrain.terminal import printable


@dataclass(frozen=True)
class LoggedRun:
    """A run's settings and curves, as read from its config.yaml and metrics.jsonl."""

    name: str
    settings: dict[str, Any]
    curves: dict[str, dict[float, float]]
    """By metric, its values by step."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "metrics.jsonl"
        try:
            lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}. RUN is a run's output_dir.") from None
        curves: dict[str, dict[float, float]] = {}
        for number, line in enumerate(lines, 1):
            try:
                values = json.loads(line) if line.strip() else {"step": 0}
                step = float(values.pop("step"))
            except (ValueError, TypeError, KeyError, AttributeError):
                print(printable(f"warning: passed over line {number} of {path}, which is damaged."), file=sys.stderr)
                continue
            for name, value in values.items():
                if isinstance(value, int | float):
                    curves.setdefault(name, {})[step] = value
        if not curves:
            raise ConfigError(f"{path} has no steps yet.")
        config = folder / "config.yaml"
        return cls(printable(str(folder)), flattened(yaml_text.read(config)) if config.exists() else {}, curves)
