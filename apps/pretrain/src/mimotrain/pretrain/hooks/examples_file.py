"""Writes the held-out examples of the latest evaluation, which `report` shows."""

import base64
import json
from pathlib import Path

from mimotrain.pretrain.records import EXAMPLES_FILE, EvalRecord, Hook, RunInfo


class ExamplesFileHook(Hook):
    """Keeps one JSON file: the step, and each example with its picture in base64."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / EXAMPLES_FILE

    def before_run(self, info: RunInfo) -> None:
        if not info.progress.step:  # They would be another run's.
            self.path.unlink(missing_ok=True)

    def after_evaluation(self, record: EvalRecord) -> None:
        examples = [
            vars(each) | {"picture": base64.b64encode(each.picture or b"").decode()} for each in record.examples
        ]
        if examples:
            draft = self.path.with_name(f".{self.path.name}.partial")
            draft.write_text(json.dumps({"step": record.step, "examples": examples}), encoding="utf-8")
            draft.replace(self.path)
