"""Runs stages, each in a process of its own, and adds their results to one JSON file."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def run_stages(
    commands: Mapping[str, Sequence[str]], results: Path, limit_s: float, environment: Mapping[str, str] | None = None
) -> bool:
    """Runs every command, whatever becomes of the others, and returns whether all passed.

    A command gets one more argument: a path in an empty folder, where it keeps its figures so far as a JSON object.
    """
    results.parent.mkdir(parents=True, exist_ok=True)
    passed = True
    for name, command in commands.items():
        log = results.with_suffix(f".{name}.log")
        print(f"{name}: running, with its output in {log}", flush=True)
        status = _run_stage(name, command, results, log, limit_s, environment)
        print(f"{name}: {status}", flush=True)
        if status != "passed":
            passed = False
            print(*log.read_text(errors="replace").splitlines()[-25:], sep="\n", flush=True)
    return passed


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so that a kill leaves a whole one."""
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(values, indent=1) + "\n")
    draft.replace(path)


def table(results: Path, names: Sequence[str]) -> str:
    """Returns a Markdown table with a row for each stage."""
    stages, lines = read_json(results), ["| Stage | Status | Seconds | Device | Result |", "|---|---|---|---|---|"]
    for name in names:
        stage = stages.get(name, {"status": "not run"})
        cells = [str(stage.get(key, "")) for key in ("status", "seconds", "device", "summary")]
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def _run_stage(
    name: str, command: Sequence[str], results: Path, log: Path, limit_s: float, environment: Mapping[str, str] | None
) -> str:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, log.open("w") as output:
        figures, started, status = Path(folder, "figures.json"), time.monotonic(), "unfinished"

        def save() -> None:
            stage = {"status": status, "seconds": round(time.monotonic() - started), **read_json(figures)}
            write_json(results, read_json(results) | {name: stage})

        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([*command, figures], env=environment, process_group=0, **streams)
        try:
            while status == "unfinished":
                save()  # Again and again, because this process may be killed too.
                try:
                    status = "failed" if process.wait(min(5, limit_s)) else "passed"
                except subprocess.TimeoutExpired:
                    status = "timed out" if time.monotonic() - started >= limit_s else status
        finally:
            # The whole group, or ranks and loader workers would keep the GPU's memory from the next stage.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            save()
    return status
