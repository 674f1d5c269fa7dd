"""Conversations about images that differ in size, which show any kernel that is built or tuned for each shape."""

import json
from dataclasses import replace

import numpy as np
from benchmark.workload import Workload, conversation
from PIL import Image


def with_mixed_sizes(workload: Workload) -> Workload:
    """Writes the data, and returns the workload that trains on it. Qwen makes about 300 tokens of an image."""
    sides, lengths = ((64, 320), (20, 60)) if workload.tiny else ((224, 896), (400, 1050))
    rng, records = np.random.default_rng(0), []
    for number in range(workload.batch * (workload.warm_up + workload.steps)):
        name, (width, height) = f"mixed-{number}.jpg", rng.integers(*sides, size=2).tolist()
        Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((width, height)).save(
            workload.folder / name
        )
        records.append(conversation(rng, name, int(rng.integers(*lengths)))[0])
    file = workload.folder / "mixed.json"
    file.write_text(json.dumps(records))
    return replace(workload, overrides=(f"data.train={file}", f"tokenizer={workload.folder / 'text'}"))
